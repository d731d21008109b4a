"""Decides which values are stored, and builds the graph of launches that computes them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import (
    Fallback,
    arguments,
    family,
    inputs,
    is_tensor,
    is_view,
    operator_name,
    quotient,
    size,
    sizes,
    value,
)
from rowforge.core.ops import checked
from rowforge.gpu import contractions, kernels, ops
from rowforge.gpu.attention import Attention
from rowforge.gpu.expressions import MustStore
from rowforge.gpu.faults import Faults
from rowforge.gpu.formulas import MOVES, VIEWS, addressable, fusible, operands
from rowforge.gpu.lookups import Bags, Check, Embeddings
from rowforge.gpu.rewrites import origin
from rowforge.runtime.plan import Line
from rowforge.torch_compat import tree_leaves

aten = torch.ops.aten

_PRODUCTS = (aten.linear, aten._addmm_activation, aten.bmm, ops.mix, ops.scaled_linear)
_MANY_PARTS = 8


class Fusion:
    """`launches` takes a context, the `constants` and the inputs. A value is computed when it is first needed."""

    def __init__(self, graph: fx.Graph, constant: set[fx.Node], device: torch.device) -> None:
        self.launches = fx.Graph()
        self.constants: list[fx.Node] = []
        self.kernels: list[kernels.Kernel] = []
        self.faults = Faults()
        self.steps: list[Line] = []
        self.fallbacks: list[Fallback] = []
        self._constant, self._device, self._inputs = constant, device, inputs(graph)
        self._context, self._table = self.launches.placeholder("context"), self.launches.placeholder("constants")
        self._stored = {node: self.launches.placeholder(f"input{at}") for at, node in enumerate(self._inputs)}
        for node, placeholder in self._stored.items():
            placeholder.meta["val"] = value(node)
        self._views: dict[fx.Node, fx.Node] = {}
        self._extents: dict[Any, Any] = {}
        rest = [node for node in graph.nodes if node not in constant and node.op != "placeholder"]
        self._fused = {node for node in rest if fusible(node, device) and self._is_measurable(node)}
        self._wanted = dict.fromkeys(
            self._beneath(x, VIEWS) for node in rest if node not in self._fused for x in self._read_from_memory(node)
        )
        self._wanted |= dict.fromkeys(self._beneath(n.args[0], VIEWS) for n in rest if n.target is ops.take)
        # Lookups go first where they can: they take long enough for Python to queue the rest meanwhile.
        first = [node for node in rest if node.target in ops.MERGED and all(map(self._is_given, node.all_input_nodes))]
        for node in [*first, *rest]:
            if node not in self._fused and node not in self._stored and not _is_free(node):
                self._stored[node] = self._launch(node)

    def _is_given(self, node: fx.Node) -> bool:
        derived = _is_free(node) and all(map(self._is_given, node.all_input_nodes))
        return node.op == "placeholder" or node in self._constant or derived

    def _is_measurable(self, node: fx.Node) -> bool:
        return value(node).ndim > 0 and (
            isinstance(sizes(node)[0], int) or origin(self._inputs, sizes(node)[0]) is not None
        )

    def _extent(self, extent: Any) -> Any:
        if not isinstance(extent, int) and extent not in self._extents and (found := origin(self._inputs, extent)):
            x, axis, times = found
            read = self.launches.call_method("size", (self._stored[x], axis))
            read.meta["val"] = value(x).shape[axis]
            self._extents[extent] = read if times == 1 else self.launches.call_function(operator.mul, (read, times))
        return extent if isinstance(extent, int) else self._extents.get(extent)

    def _is_stored(self, node: fx.Node) -> bool:
        return node in self._stored or node not in self._fused

    def _beneath(self, node: Any, kinds: tuple[Any, ...]) -> fx.Node:
        while family(node) in kinds and not self._is_stored(node):
            node = node.args[0]
        return node

    def _contraction(self, node: fx.Node) -> Callable[..., kernels.Generated] | None:
        """What writes the kernel for this product, if it is to have one of ours."""
        small = node.target is ops.gram or (contractions.is_small_mix(node) and node.args[1] in self._fused)
        if not small or not all(addressable(x, self._device) for x in (node, *operands(node))):
            return None
        return (
            (contractions.gram if node.target is ops.gram else contractions.mix) if self._is_measurable(node) else None
        )

    def _read_from_memory(self, node: fx.Node) -> list[fx.Node]:
        if not self._contraction(node):
            return node.all_input_nodes
        return self._moved(node.args[1]) if node.target is ops.gram else []

    def _moved(self, x: Any) -> list[fx.Node]:
        """The values that `x` is a rearrangement of."""
        if self._is_stored(x) or family(x) not in MOVES:
            return [x]
        return [source for operand in operands(x) for source in self._moved(operand)]

    def _need(self, node: fx.Node) -> Any:
        """The launch graph's node for this value, in memory."""
        if node in self._stored:
            return self._stored[node]
        if node in self._constant:
            self.constants.append(node)
            self._stored[node] = self.launches.call_function(operator.getitem, (self._table, len(self.constants) - 1))
            self._stored[node].meta["val"] = value(node)
        elif node.target is aten.sym_size.int:
            self._stored[node] = self._extent(size(value(node))) or self._copy(node)
            if isinstance(self._stored[node], fx.Node):
                self._stored[node].meta["val"] = value(node)
        elif family(node) in VIEWS:
            if node not in self._views:
                self._views[node] = self._copy(node)
            return self._views[node]
        else:
            self._store(node)
        return self._stored[node]

    def _copy(self, node: fx.Node) -> fx.Node:
        needed = {x: self._need(x) for x in node.all_input_nodes}
        return self.launches.node_copy(node, needed.__getitem__)

    def _launch(self, node: fx.Node) -> fx.Node:
        if write := self._contraction(node):
            for source in self._read_from_memory(node):
                self._need(source)
            self._store_sources(*operands(node))
            self._generate([node], lambda: write(node, self._is_stored))
            return self._stored[node]
        if node.target is checked and value(node).device == self._device:
            ids, limit, wraps, name = arguments(node).values()
            check = Check(ids, wraps, name, self.faults)
            return self._run(check, node, "bounds check", *fx.map_arg((ids, limit), self._need))
        if node.target is ops.nearest and value(node).device == self._device:
            return self._run(kernels.Nearest(node), node, "linear argmin", *fx.map_arg(node.args[:3], self._need))
        if node.target is ops.attend and value(node).device == self._device:
            return self._run(Attention(node), node, "", *fx.map_arg(node.args[:3], self._need))
        if node.target is ops.embeddings:
            embeddings = Embeddings(node, self.faults)
            return self._run(embeddings, node, "lookups", *map(self._need, embeddings.operands))
        if node.target is ops.bags:
            bags, (_, ids, offsets, *_, closed) = Bags(node, self.faults), node.args[0][0]  # type: ignore[index,misc]
            count = self.launches.call_method("size", (self._need(offsets or ids), 0))  # type: ignore[arg-type]
            count = self.launches.call_function(operator.sub, (count, 1)) if offsets and closed else count
            return self._run(bags, node, "pooled lookups", count, *map(self._need, bags.operands))
        launch = self._copy(node)
        if family(node) in _PRODUCTS or "scaled_dot_product" in str(node.target):
            self.steps.append(Line("library", operator_name(node), _row_size(node), ""))
        elif launches(node):
            self.fallbacks.append(Fallback(operator_name(node), node.name, "no GPU kernel takes it in this form"))
        return launch

    def _run(self, kernel: Any, node: fx.Node, detail: str, *given: Any) -> fx.Node:
        self.kernels.append(kernel)
        self.steps.append(Line("Triton", kernel.source.name, _row_size(node), detail))
        launch = self.launches.call_function(kernel.run, (self._context, *given))
        launch.meta |= {"kernel": kernel, "val": value(node)}
        return launch

    def _store_sources(self, *roots: fx.Node) -> None:
        for node in sorted(set().union(*map(self._cone, roots))):
            if node not in roots and _is_shared_heap(node):
                self._need(node)
            if node.target is ops.take:  # Or its source would be computed again for every id.
                self._need(self._beneath(node.args[0], VIEWS))

    def _store(self, root: fx.Node, *, alone: bool = False) -> None:
        self._store_sources(root)
        results = [root] if alone else self._with_companions(root)
        self._generate(results, lambda: kernels.rowwise(results, self._is_stored))

    def _with_companions(self, root: fx.Node) -> list[fx.Node]:
        """Whatever else is wanted of the same work is stored by the same kernel."""
        cone, results = self._cone(root), [root]
        for other in self._wanted:
            if other is not root and not self._is_stored(other) and sizes(other) == sizes(root):
                theirs = self._cone(other)
                if any(family(x) not in VIEWS for x in cone & theirs) and self._is_ready(theirs - cone):
                    results.append(other)
                    cone |= theirs
        per_row = (*sizes(root)[:-1], 1)
        results += [
            x for x in self._wanted if x in cone and x not in results and sizes(x) == per_row and len(per_row) > 1
        ]
        for node in sorted(cone):
            again = node not in results and sizes(node) == sizes(root) and not node.users.keys() <= cone
            if again and self._traffic(node) >= 2 * _bytes(node):  # Storing costs a write and a read.
                results.append(node)
        return results

    def _generate(self, results: list[fx.Node], build: Callable[[], kernels.Generated]) -> None:
        while results[0] not in self._stored:
            try:
                kernel = build()
            except MustStore as first:
                if len(results) > 1:
                    del results[1:]
                else:
                    self._store(first.node, alone=True)
                continue
            names = dict.fromkeys(family(x).__name__ for x in sorted(kernel.computed) if family(x) not in VIEWS)
            extent, needed = self._extent(sizes(results[0])[0]), [self._need(x) for x in kernel.operands]
            launch = self._run(kernel, results[0], " ".join(names).replace("_to_copy", "cast"), extent, *needed)
            for index, result in enumerate(results):
                self._stored[result] = self.launches.call_function(operator.getitem, (launch, index))
                self._stored[result].meta["val"] = value(result)

    def _cone(self, root: fx.Node) -> set[fx.Node]:
        """What a kernel has to compute to get `root`."""
        cone, waiting = set(), [root]
        while waiting:
            if (node := waiting.pop()) not in cone and not self._is_stored(node):
                cone.add(node)
                waiting += operands(node)
        return cone

    def _leaves(self, cone: set[fx.Node]) -> set[fx.Node]:
        return {x for node in cone for x in operands(node) if self._is_stored(x) and x not in self._constant}

    def _is_ready(self, cone: set[fx.Node]) -> bool:
        return self._leaves(cone) <= self._stored.keys() and all(node.target is not ops.take for node in cone)

    def _traffic(self, node: fx.Node) -> int:
        """About how many bytes computing `node` reads, for each index of its first axis."""
        count = math.prod(sizes(node)[1:])
        leaves = self._leaves(self._cone(node))
        return sum(value(x).itemsize * min(count, _per_index(x, sizes(node)[0])) for x in leaves)


def _is_free(node: fx.Node) -> bool:
    """Such a node is made when it is first needed."""
    return node.target is aten.sym_size.int or family(node) in VIEWS


def _is_shared_heap(node: fx.Node) -> bool:
    """A concatenation of so many parts that each of its users had better not gather them again."""
    return family(node) is aten.cat and len(node.all_input_nodes) > _MANY_PARTS and len(node.users) > 1


def is_alias(node: fx.Node) -> bool:
    return is_view(node) or node.target is operator.getitem


def launches(node: fx.Node) -> bool:
    return not is_alias(node) and any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value(node)))


def _per_index(x: fx.Node, extent: Any) -> int:
    shape = sizes(x)
    return int(math.prod(shape[1:]) * ((quotient(shape[0], extent) or 1) if shape else 1))


def _bytes(node: fx.Node) -> int:
    return int(value(node).itemsize * math.prod(sizes(node)[1:]))


def _row_size(node: fx.Node) -> str:
    return " x ".join(map(str, sizes(node)[1:])) if is_tensor(node) else ""
