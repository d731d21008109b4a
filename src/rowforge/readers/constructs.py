"""The calls in a graph that are no single operator: nested graphs, autocast, layers and literal tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rowforge.core.trees import leaves
from rowforge.readers import operators
from rowforge.readers.autocast import Autocast
from rowforge.readers.listing import BadLine, Listing, TensorType
from rowforge.readers.recorder import DataDependent
from rowforge.readers.slots import Slots, literal
from rowforge.readers.values import META, Lost, first_lost
from rowforge.torch_compat import unrecorded


class Constructs:
    def __init__(self, slots: Slots, notes: dict[str, None], run: Callable[[Listing, dict[str, Any]], Any]) -> None:
        self.slots, self.notes, self.run = slots, notes, run
        self.listing, self.recorder = slots.listing, slots.recorder
        self.table: dict[str, Callable[..., Any]] = {
            "call": self._layer,
            "torch.tensor": self._tensor,
            "torch.as_tensor": self._tensor,
            "Tensor.new_tensor": lambda x, values, dtype=None, **_: self._tensor(values, dtype or x.dtype),
            "torch.amp.autocast_mode._enter_autocast": self.enter_autocast,
            "torch.amp.autocast_mode._exit_autocast": self._exit_autocast,
            "higher_order.cond": self._cond,
            "higher_order.wrap": self._inline,
            "higher_order.tag_activation_checkpoint": self._inline,
            "higher_order.invoke_subgraph": lambda body, _name, *args: self._inline(body, *args),
            "higher_order.wrap_with_set_grad_enabled": lambda _enabled, *args: self._inline(*args),
            "higher_order.wrap_with_autocast": self._with_autocast,
        }

    def _tensor(self, values: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(dtype or values.dtype, copy=True)
        return self.recorder.literal(literal(values, dtype)).clone()

    def enter_autocast(self, device: Any, dtype: Any = None, enabled: bool = True, *_: Any) -> Any:
        outer, kind = self.recorder.autocast, str(device).partition(":")[0]
        default = torch.bfloat16 if kind == "cpu" else torch.float16
        self.recorder.autocast = Autocast(kind, dtype or default) if enabled else None
        return outer

    def _exit_autocast(self, outer: Any) -> None:
        self.recorder.autocast = outer if isinstance(outer, Autocast) else None

    def _with_autocast(self, device: Any, dtype: Any, enabled: bool, _cache: Any, *call: Any) -> Any:
        outer = self.enter_autocast(device, dtype, enabled)
        result = self._inline(*call)
        self._exit_autocast(outer)
        return result

    def _inline(self, body: Any, *args: Any, **_: Any) -> Any:
        if not isinstance(body, Listing):
            return Lost(f"the body of `{body.name}`, which was never printed")
        if len(args) != len(body.arguments):
            raise TypeError(f"its graph takes {len(body.arguments)} arguments, not {len(args)}")
        return self.run(body, {argument.name: x for argument, x in zip(body.arguments, args, strict=True)})

    def _cond(self, condition: Any, yes: Any, no: Any, operands: Any) -> Any:
        if not isinstance(condition, Tensor):
            return self._inline(yes if condition else no, *operands)
        results = [self._inline(body, *operands) for body in (yes, no)]
        if lost := first_lost(results):
            return lost
        self.notes["Both branches of a cond are computed, and one result is kept."] = None
        pairs = list(zip(*map(leaves, results), strict=True))
        if any(a.shape != b.shape for a, b in pairs):
            raise DataDependent
        return tuple(torch.where(condition.reshape(()).bool(), a, b) for a, b in pairs)

    def _layer(self, called: Any, *args: Any) -> Any:
        if isinstance(called, Listing):
            return self._inline(called, *args)
        if called.name not in self.listing.layers:
            advice = "print traced.inlined_graph" if self.listing.form == "TorchScript" else "print an exported program"
            return Lost(f"the submodule `{called.name}`, which was never printed ({advice} instead)")
        made = self.listing.layers[called.name]
        kind = made.op.removeprefix("torch.nn.")
        if not operators.LAYERS.fullmatch(kind):
            raise BadLine(made.line, f"`{made.op[:100]}` isn't one of the layers of torch.nn that a repro may build.")
        options = {name: value for name, value in made.kwargs.items() if name != "device"}
        with unrecorded(), META:
            layer = getattr(torch.nn, kind)(*made.args, **options).eval()
        state = {
            name: self.slots.constant(f"{called.name}.{name}", made.line, TensorType(x.dtype, tuple(x.shape))).example
            for name, x in layer.state_dict(keep_vars=True).items()
        }
        self.notes["The repro's layers run in eval mode."] = None
        return torch.func.functional_call(layer, state, args)
