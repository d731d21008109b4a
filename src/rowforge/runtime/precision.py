"""What a precision makes of a model's layers and weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from rowforge.core.errors import BadInput, Unsupported
from rowforge.rewrites.precision import FLOATS, Choice, products
from rowforge.runtime.calibration import BUDGET, Calibration, Call
from rowforge.runtime.tables import narrow_table

_DRIFT = 2  # How far past the budget new weights may go with the old choice.


class Narrowing(NamedTuple):
    layers: Choice
    weights: dict[str, Tensor]  # Those that are added or replaced.
    notes: Sequence[str] = ()


def check_calibration(precision: str, calibration: Any) -> None:
    if precision != "int8" and calibration is not None:
        raise BadInput(f'calibration= is for precision="int8", not {precision!r}.')
    if precision == "int8" and (not isinstance(calibration, Iterable) or isinstance(calibration, Tensor | Mapping)):
        raise BadInput('precision="int8" needs calibration=: batches of real inputs, each a tuple of arguments.')


def choose(
    precision: str, graphs: Sequence[fx.Graph], weights: Mapping[str, Any], tables: set[str], calls: Iterable[Call]
) -> Narrowing:
    """Only `tables` may be replaced by narrow ones."""
    if precision not in ("int8", "bf16"):
        return Narrowing({}, {})
    if precision == "int8" and any(isinstance(x, Tensor) and not x.is_cpu for x in weights.values()):
        raise Unsupported('precision="int8" needs the model on the CPU. On a GPU there are "bf16" and "fp8".')
    own = [name for name in tables if weights[name].dtype in FLOATS and weights[name].numel()]
    if precision == "bf16":
        layers = dict.fromkeys([*sorted(own), *(name for graph in graphs for name in products(graph).values())], "bf16")
        return Narrowing(layers, renew(precision, layers, weights, calls))
    calibration = Calibration(calls, weights)
    layers, notes = calibration.choose(own)
    return Narrowing(layers, calibration.tensors(layers), notes)


def renew(precision: str, layers: Choice, weights: Mapping[str, Any], calls: Iterable[Call]) -> dict[str, Tensor]:
    """Narrows other weights for layers that are already chosen."""
    if precision != "int8":
        narrow = (narrow_table(name, weights[name], layers[name]) for name in layers.keys() & weights.keys())
        return {name: x for tensors in narrow for name, x in tensors.items()}
    calibration = Calibration(calls, weights)
    if (effect := calibration.effect(layers)) > _DRIFT * BUDGET:
        raise BadInput(
            f"With these weights, the layers that are in int8 move the results by {effect:.0%} of their spread. "
            "Compile the model again, so that they are chosen anew. The weights are as they were."
        )
    return calibration.tensors(layers)
