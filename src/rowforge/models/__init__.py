"""The reference models, in plain PyTorch.

Each module has a frozen `Config`, `PRESETS`, `build(config, seed)` and `example_inputs(config, batch, seed)`.
"""

from types import ModuleType

from rowforge.models import dcn, dlrm, shape_tokenizer, wukong

__all__ = ["MODELS", "NAMES", "dcn", "dlrm", "shape_tokenizer", "wukong"]

MODELS: dict[str, ModuleType] = {"dlrm": dlrm, "dcn": dcn, "wukong": wukong, "shape_tokenizer": shape_tokenizer}
NAMES = tuple(MODELS)
