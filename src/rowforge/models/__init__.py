"""The reference models, in plain PyTorch.

Each module has a frozen `Config`, `PRESETS`, `build(config, seed)` and `example_inputs(config, batch, seed)`.
"""

from types import ModuleType

from rowforge.models import dlrm

__all__ = ["MODELS", "NAMES", "dlrm"]

MODELS: dict[str, ModuleType] = {"dlrm": dlrm}
NAMES = tuple(MODELS)
