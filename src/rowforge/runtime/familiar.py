"""Recognizes a call that is like one already checked. With dozens of tensors, checking takes longer than one row."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rowforge.runtime.structure import Slot, Structure
from rowforge.torch_compat import likeness

_FEWEST_TENSORS = 6
_MOST_SIZES = 256


class Familiar(Structure):
    """Its `flatten` checks all but the tensors."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure.args, structure.kwargs, ordered=structure.ordered)
        self._routes: dict[Any, tuple[Callable[..., bool], Any]] = {}

    @classmethod
    def where_it_pays(cls, structure: Structure) -> "Familiar | None":
        return cls(structure) if len(structure.slots) >= _FEWEST_TENSORS else None

    def route(self, tensors: list[Any]) -> Any:
        """What was noted for tensors just like these, or None."""
        known = self._routes.get(tensors[0].shape) if type(tensors[0]) is Tensor else None
        return known[1] if known and known[0](*tensors) else None

    def note(self, tensors: list[Tensor], route: Any) -> None:
        if len(self._routes) < _MOST_SIZES and tensors[0].shape not in self._routes:
            self._routes[tensors[0].shape] = likeness(tensors), route

    def _take(self, expression: str, part: Any, label: str) -> None:
        if isinstance(part, Slot):
            self._tensors.append(expression)
        else:
            super()._take(expression, part, label)
