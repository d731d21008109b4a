"""The tokenizer, with a user's weights."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from rowforge.core.errors import BadInput
from rowforge.models.shape_tokenizer import Tokenizer


def load_weights(tokenizer: Tokenizer, path: Path) -> None:
    """Every weight must be in the file, or a random one would stay. Others, such as a decoder's, are left unread."""
    try:
        with safe_open(path, "pt") as file:
            # The state of the whole model, with its adapter, has the prefix.
            stored = {name.removeprefix("tokenizer."): name for name in file.keys()}  # noqa: SIM118
            weights = tokenizer.state_dict()
            if missing := [name for name in weights if name not in stored]:
                raise BadInput(f"{path} lacks {len(missing)} of the {len(weights)} weights, first `{missing[0]}`.")
            for name, weight in weights.items():
                value = file.get_tensor(stored[name])
                if value.shape != weight.shape:
                    raise BadInput(
                        f"{path}: `{name}` is {list(value.shape)}, and this --preset needs {list(weight.shape)}."
                    )
                if not value.is_floating_point() or not weight.copy_(value).isfinite().all():
                    raise BadInput(f"{path}: `{name}` must hold finite floating-point numbers.")
    except SafetensorError as error:
        raise BadInput(f"{path} is not a whole safetensors file: {error}") from None
