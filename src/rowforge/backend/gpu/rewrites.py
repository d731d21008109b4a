"""Rewrites a GPU's training graph before autograd sees it, so that each rewrite holds for the backward pass too."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from rowforge.backend.dynamo import changes, example, is_free, shape, trained
from rowforge.backend.gpu import functions
from rowforge.core.graph import family, is_static, size
from rowforge.gpu.formulas import FLOATS, HALVES
from rowforge.torch_compat import is_module_state

aten = torch.ops.aten

_LINEARS = F.linear, aten.linear
_MATMULS = operator.matmul, torch.matmul, torch.bmm, aten.matmul, aten.bmm, "matmul", "bmm"
_GATHERS = torch.index_select, aten.index_select, "index_select"
_CATS = torch.cat, torch.concat, aten.cat
_SHORTEST_GATHERED = 256  # Values in a row. Narrow rows are ids' vectors, whose segments can be very uneven.
_MOST_PARTS = 4


def rewrite(module: fx.GraphModule) -> None:
    graph = _Graph(module.graph)
    graph.chains_as_grams()
    graph.merge_products()
    graph.gathers_by_segments()
    module.recompile()


class _Graph:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.trained = graph, trained(graph)

    def chains_as_grams(self) -> None:
        for node in list(self.graph.nodes):
            inner, right = self._operands(node, _MATMULS)
            v, x = self._operands(inner, _MATMULS)
            if x is None or len(inner.users) > 1 or self._transposed(right) != x or changes(inner):
                continue
            dtype = example(node).dtype
            if len(shape(v)) != 3 or shape(v)[0] != shape(x)[0] or not is_static(shape(v)[1:]):
                continue
            if dtype is example(inner).dtype and _suits_tensor_cores(x, dtype):
                parts = self._parts(x)
                narrow = [self._gathered_or_aligned(node, part, dtype) for part in parts]
                self._replace(node, self._add(node, functions.gram, v, narrow, [shape(part)[1] for part in parts]))

    def merge_products(self) -> None:
        """Products of one input become one. Each is padded, whether it has siblings or not."""
        groups: dict[Any, list[tuple[fx.Node, fx.Node, Any]]] = defaultdict(list)
        for node in self.graph.nodes:
            if not (found := self._product(node)):
                continue
            x, weight, bias, mixes = found
            kinds = [(example(y).dtype, example(y).requires_grad) for y in (weight, None if mixes else bias) if y]
            own = node if any(y and y.op != "placeholder" for y in (weight, bias)) else None  # Not yet known earlier.
            groups[x, mixes, example(node).dtype, own, *kinds].append((node, weight, bias))
        for (_, mixes, dtype, *_), group in groups.items():
            first, (x, weight, bias, _) = group[0][0], self._product(group[0][0])  # Its input may have been replaced.
            weights, biases = ([self._product(node)[at] for node, *_ in group] for at in (1, 2))
            if mixes:
                results = self._add(first, functions.mixes, self._align(first, x, dtype, 1), weights)
            elif len(group) > 1 or _gains_alone(weight):
                narrow = self._align(first, x, dtype, -1)
                results = self._add(first, functions.linears, narrow, weights, biases if bias else [])
            else:
                continue
            for at, ((node, *_), bias) in enumerate(zip(group, biases, strict=True)):
                result = self._add(node, operator.getitem, results, at)
                transposed = mixes and family(node) in _LINEARS
                self._replace(node, self._add(node, functions.from_mix, result, bias) if transposed else result)

    def gathers_by_segments(self) -> None:
        for node in list(self.graph.nodes):
            if found := self._gather(node):
                self._replace(node, self._add(node, functions.gather, *found))

    def _operands(self, node: Any, targets: tuple[Any, ...], count: int = 2) -> Any:
        """The leading arguments of such a call, if it is trained and they never change. Otherwise Nones."""
        fits = node in self.trained and family(node) in targets and len(node.args) >= count and not node.kwargs
        return list(node.args[:count]) if fits and not any(map(changes, node.all_input_nodes)) else [None] * count

    def _product(self, node: fx.Node) -> Any:
        """Its input, weight and bias, and whether it mixes the middle axis of the input."""
        x, weight = self._operands(node, _LINEARS)
        bias: Any = node.args[2] if x and len(node.args) > 2 else None
        mixes = False
        if x is None:
            (weight, x), mixes = self._operands(node, _MATMULS), True
        if x is None or (dtype := example(node).dtype) not in HALVES or len(shape(weight)) != 2:
            return None
        if not is_static(shape(weight)) or 0 in shape(weight) or (bias and shape(bias) != shape(weight)[:1]):
            return None
        if mixes:
            return (x, weight, None, True) if _suits_tensor_cores(x, dtype) else None
        if (source := self._transposed(x)) and example(source).is_contiguous() and _suits_tensor_cores(source, dtype):
            return source, weight, bias, True
        return (x, weight, bias, False) if is_static(shape(x)[-1:]) else None

    def _gather(self, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
        x, axis, ids = self._operands(node, _GATHERS, 3)
        if x is None:
            (x, ids), axis = self._operands(node, (operator.getitem,)), 0
        if axis != 0 or not all(isinstance(example(y), torch.Tensor) for y in (x, ids)) or is_module_state(x):
            return None
        listed = example(ids).dtype in (torch.int64, torch.int32) and len(shape(ids)) == 1
        long = example(x).dtype in FLOATS and is_static(row := shape(x)[1:]) and math.prod(row) >= _SHORTEST_GATHERED
        usual = example(ids).device == example(x).device and example(node).is_contiguous()
        return (x, ids) if listed and long and usual else None

    def _transposed(self, node: Any) -> fx.Node | None:
        """What `node` is the batched transpose of, however that was written."""
        if not isinstance(node, fx.Node) or not is_free(node) or not isinstance(example(node), torch.Tensor):
            return None
        x = node.all_input_nodes[0]
        if not isinstance(example(x), torch.Tensor) or (len(shape(x)), len(shape(node))) != (3, 3):
            return None
        before, after = _geometry(x), _geometry(node)
        same = example(x).dtype is example(node).dtype and (node in self.trained) == example(x).requires_grad
        return x if same and after == [before[0], before[2], before[1], before[3]] else None

    def _parts(self, x: fx.Node) -> list[fx.Node]:
        if x in self.trained and family(x) in _CATS and x.args and not any(map(changes, x.all_input_nodes)):
            parts: Any = x.args[0]
            axis: Any = x.args[1] if len(x.args) > 1 else x.kwargs.get("dim")
            listed = isinstance(parts, list | tuple) and len(parts) <= _MOST_PARTS
            if listed and axis in (1, -2) and all(_suits_tensor_cores(part, HALVES[0]) for part in parts):
                return list(parts)
        return [x]

    def _gathered_or_aligned(self, before: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        """A narrow copy of the source usually exists already, and is half as much to gather."""
        if found := self._gather(x):
            return self._add(before, functions.gather, self._align(before, found[0], dtype, 1), found[1])
        return self._align(before, x, dtype, 1)

    def _align(self, before: fx.Node, x: fx.Node, dtype: torch.dtype, axis: int) -> fx.Node:
        """One copy serves all the products of `x`, forward and backward."""
        for user in x.users:
            if user.target is functions.aligned and user.args[1:] == (dtype, axis):
                if before < user:
                    before.prepend(user)
                return user
        return self._add(before, functions.aligned, x, dtype, axis)

    def _add(self, before: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            return self.graph.call_function(function, args)

    def _replace(self, node: fx.Node, replacement: fx.Node) -> None:
        replacement.meta.update(node.meta)
        node.replace_all_uses_with(replacement)
        self._erase(node)

    def _erase(self, node: fx.Node) -> None:
        """With the products, concatenations and views that only it used."""
        operands = node.all_input_nodes
        self.graph.erase_node(node)
        for x in operands:
            pure = family(x) in (*_MATMULS, *_CATS, *_GATHERS, operator.getitem) or is_free(x)
            if x in self.trained and not x.users and pure and not changes(x):
                self.trained.remove(x)
                self._erase(x)


def _geometry(node: fx.Node) -> list[Any]:
    x = example(node)
    return [*zip(shape(node), map(size, x.stride()), strict=True), size(x.storage_offset())]


def _suits_tensor_cores(x: fx.Node, dtype: torch.dtype) -> bool:
    """As a stack of matrices that is multiplied where it lies."""
    _, *matrix = shape(x) or (0,)
    fixed = len(matrix) == 2 and is_static(matrix) and 0 not in matrix
    return dtype in HALVES and fixed and not matrix[1] % functions.ALIGNED


def _gains_alone(weight: fx.Node) -> bool:
    unaligned = any(extent % functions.ALIGNED for extent in shape(weight)) and min(shape(weight)) > functions.ALIGNED
    return unaligned or math.prod(shape(weight)) >= functions.LARGE_WEIGHT
