"""A model as graphs and weights: what capture produces, what a file holds, and what the compiler starts from."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from rowforge.core.graph import inputs, is_tensor, outputs, sizes
from rowforge.rewrites.precision import Choice
from rowforge.rewrites.requests import Shared
from rowforge.runtime.sizes import Sizes
from rowforge.runtime.structure import Structure
from rowforge.torch_compat import TreeSpec


@dataclass(frozen=True)
class Variant:
    """A model that branches on a size has a graph for each branch."""

    sizes: Sizes
    graph: fx.Graph
    returns: TreeSpec

    @property
    def empty(self) -> bool:
        """Whether it is for an empty batch."""
        return any(0 in sizes(x) for x in (*inputs(self.graph), *outputs(self.graph)) if is_tensor(x))


@dataclass(frozen=True)
class Captured:
    structure: Structure
    variants: tuple[Variant, ...]
    weights: dict[str, Any]
    state: tuple[str, ...]  # The weights that a state_dict has.
    notes: tuple[str, ...] = ()
    shared: Shared | None = None
    precision: str = "exact"
    layers: Choice | None = None  # None until they are chosen. From then on, `weights` has the chosen tables narrow.
    ties: dict[str, str] = field(default_factory=dict)  # From a weight's other keys to the one in `weights`.
