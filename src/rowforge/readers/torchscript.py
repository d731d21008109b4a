"""Reads TorchScript IR. Fusion groups are inlined, and quantized tensors become integers with explicit scales."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rowforge.readers import torchscript_text as syntax
from rowforge.readers.listing import (
    MAX_STEPS,
    Argument,
    Attribute,
    BadLine,
    Listing,
    NumberType,
    Ref,
    Step,
    TensorType,
    check_extent,
)
from rowforge.readers.text import MAX_NESTING, Line
from rowforge.readers.torchscript_text import NOT_PRINTED, Block, Node

_QUANTIZED = "torch.ops.quantized_decomposed."
_INTEGER_TYPES = {12: torch.int8, 13: torch.uint8, 14: torch.int32}  # By the code of the quantized type.
_SAME_VALUE = ("prim::NumToTensor", "aten::Int", "aten::Float", "aten::Bool", "aten::ScalarImplicit", "prim::profile")


def read(lines: list[Line]) -> list[Listing]:
    return [_Reader(groups, Listing(block.line, "TorchScript")).read(block) for block, groups in syntax.graphs(lines)]


def _branch(node: Node, args: list[Any]) -> Block:
    """The optimizer puts each fusion group behind a guard, whose outcome is known."""
    if node.op == "prim::If" and len(node.blocks) == 2 and args in ([True], [False]):
        return node.blocks[not args[0]]
    raise BadLine(node.line, f"{node.op} is control flow. Print the graph of torch.jit.trace or torch.export instead.")


@dataclass
class _Reader:
    groups: dict[str, Block]
    listing: Listing
    scales: dict[Ref, tuple[Any, Any]] = field(
        default_factory=dict
    )  # The scale and zero point of each quantized value.
    declared: dict[Ref, Argument] = field(default_factory=dict)
    made_by: dict[Ref, int] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)  # Each fusion group names its constants afresh.
    nodes: int = 0

    def read(self, block: Block) -> Listing:
        inputs = [self._argument(name, kind, block.line) for name, kind in block.inputs]
        results = self._block(block, inputs, depth=0)
        self.listing.result = results[0] if len(results) == 1 else tuple(results)
        self.listing.last_line = block.last_line
        self.listing.signature = {argument.name: None for argument in self.listing.arguments}
        return self.listing

    def _argument(self, name: str, kind: str, line: int) -> Any:
        if kind.startswith("__torch__"):
            return Attribute("")
        name = name.removesuffix(".1")
        while Ref(name) in self.declared:
            name += "_"
        if members := syntax.tuple_members(Line(line, kind)):
            return [self._argument(f"{name}_{index}", member, line) for index, member in enumerate(members)]
        annotation = NumberType(name) if kind in ("int", "float") else syntax.tensor_type(Line(line, kind))
        self.declared[Ref(name)] = Argument(name, line, annotation)
        self.listing.arguments.append(self.declared[Ref(name)])
        return Ref(name)

    def _block(self, block: Block, inputs: list[Any], depth: int) -> list[Any]:
        if depth > MAX_NESTING or len(inputs) != len(block.inputs):
            raise BadLine(block.line, "this group calls itself, or is called with the wrong number of values.")
        values = {name: value for (name, _), value in zip(block.inputs, inputs, strict=True)}
        for (_, kind), value in zip(block.inputs, inputs, strict=True):
            self._annotate(value, kind, block.line)
        return self._nodes(block, values, depth)

    def _nodes(self, block: Block, values: dict[str, Any], depth: int) -> list[Any]:
        def look_up(names: list[str], line: int) -> list[Any]:
            if unknown := [name for name in names if name not in values]:
                raise BadLine(line, f"`%{unknown[0]}` is used, but never defined.")
            return [values[name] for name in names]

        for node in block.nodes:
            self.nodes += 1
            if self.nodes > MAX_STEPS:
                raise BadLine(node.line, f"a graph may have at most {MAX_STEPS:,} nodes.")
            args = look_up(node.inputs, node.line)
            if "Construct" in node.op:
                check_extent(args, node.line)
            if node.blocks:
                results = self._nodes(_branch(node, args), values, depth + 1)
            else:
                results = self._node(node, args, depth)
            if len(results) != len(node.outputs):
                raise BadLine(node.line, f"{node.op} gives {len(results)} values, not {len(node.outputs)}.")
            for (name, kind), result in zip(node.outputs, results, strict=True):
                values[name] = result
                if node.op not in _SAME_VALUE:
                    self._annotate(result, kind, node.line)
        return look_up(block.results, block.last_line)

    def _annotate(self, value: Any, kind: str, line: int) -> None:
        """A value often has its shape printed only where a fusion group takes it."""
        printed = syntax.tensor_type(Line(line, kind))
        if printed is None or not isinstance(value, Ref):
            return
        steps = self.listing.steps
        if value in self.made_by and steps[self.made_by[value]].annotation is None:
            steps[self.made_by[value]] = replace(steps[self.made_by[value]], annotation=printed)
        elif value in self.declared and self.declared[value].annotation is None:
            self.declared[value].annotation = printed
        else:
            self._emit(line, "alias", value, annotation=printed)

    def _emit(self, line: int, op: str, *args: Any, annotation: TensorType | None = None) -> Ref:
        result = Ref(f"#{len(self.listing.steps)}")
        self.made_by[result] = len(self.listing.steps)
        self.listing.steps.append(Step(line, result.name, op, args, annotation=annotation))
        return result

    def _constant(self, name: str, line: int, printed: TensorType | None, values: Any = None) -> Attribute:
        name = name.removeprefix("self.") if name[:1].isalpha() else "constant"
        unique, self.uses[name] = f"{name}_{self.uses[name]}" if self.uses[name] else name, self.uses[name] + 1
        self.listing.constants[unique] = Argument(unique, line, printed, values)
        return Attribute(unique)

    def _node(self, node: Node, args: list[Any], depth: int) -> list[Any]:
        line, count = node.line, len(node.outputs)
        match node.op, args:
            case op, _ if op in self.groups:
                return self._block(self.groups[op], args, depth + 1)
            case "prim::Constant", [] if count == 1:
                return [self._literal(node)]
            case "prim::GetAttr", [Attribute(name=owner)]:
                return [Attribute(f"{owner}.{node.attributes.get('name', '').strip(chr(34))}".lstrip("."))]
            case "prim::CallMethod", _:
                args = [self._emit(line, "call", *args)]
            case op, _ if op.endswith(("Check", "Guard")):  # The shapes that it checks for are the ones used here.
                return [*args, True][-count:]
            case "prim::ListConstruct", _:
                return [args]
            case "prim::TupleConstruct", _:
                return [tuple(args)]
            case "prim::TupleUnpack" | "prim::ListUnpack", [list() | tuple() as items]:
                return list(items)
            case "prim::TupleUnpack" | "prim::ListUnpack", [whole]:
                return [self._emit(line, "operator.getitem", whole, index) for index in range(count)]
            case op, [_] if op in _SAME_VALUE:
                return args
            case "aten::quantize_per_tensor", [x, scale, zero, int() as code] if code in _INTEGER_TYPES:
                limits = torch.iinfo(dtype := _INTEGER_TYPES[code])
                result = self._emit(
                    line, _QUANTIZED + "quantize_per_tensor", x, scale, zero, limits.min, limits.max, dtype
                )
                self.scales[result] = scale, zero
                return [result]
            case "aten::dequantize", [Ref() | Attribute() as x]:
                return [self._dequantize(node, x)]
            case "ipex::qmerged_embeddingbag_cat", [
                _,
                list() as ids,
                list() as offsets,
                Ref() as dense,
                scale,
                zero,
                _,
            ]:
                return [self._merged_bags(node, ids, offsets, self._dequantize(node, dense), scale, zero)]
            case op, _:
                args = [self._emit(line, op, *args)]
        return args if count == 1 else [self._emit(line, "operator.getitem", args[0], index) for index in range(count)]

    def _literal(self, node: Node) -> Any:
        ((name, kind),) = node.outputs
        value = syntax.constant(Line(node.line, node.attributes.get("value", "None")), kind)
        printed = syntax.tensor_type(Line(node.line, kind))
        if printed is None and kind != "Tensor":
            return value
        if isinstance(value, int | float) and (printed is None or printed.dtype in (torch.int64, torch.float64)):
            return value  # Tracing wraps Python's numbers in tensors.
        if isinstance(value, list) and any(isinstance(number, float) for number in value):
            self._note("Small constants are printed to about five digits, and are used as printed.")
        return self._constant(name, node.line, printed, None if value is NOT_PRINTED else value)

    def _dequantize(self, node: Node, x: Any) -> Ref:
        scales, zeros, axis = (
            syntax.constant(Line(node.line, node.attributes.get(name, "<>")), "") for name in ("scales", "zps", "axis")
        )
        if x in self.scales:
            scale, zero = self.scales[x]
        elif isinstance(scales, list) and isinstance(zeros, list) and len(scales) == len(zeros) == 1:
            scale, zero = scales[0], zeros[0]
        elif isinstance(x, Attribute):
            self._note("Weight scales and zero points weren't printed: the weights are taken to be symmetric.")
            printed = TensorType(torch.float32, None if isinstance(axis, int) else ())
            scale, zero = self._constant(f"{x.name}.scale", node.line, printed), 0
            if isinstance(axis, int):
                return self._emit(node.line, _QUANTIZED + "dequantize_per_channel", x, scale, None, axis)
        else:
            raise BadLine(node.line, "the scale of this quantized tensor isn't printed anywhere.")
        return self._emit(node.line, _QUANTIZED + "dequantize_per_tensor", x, scale, zero)

    def _merged_bags(self, node: Node, ids: list[Any], offsets: list[Any], dense: Ref, scale: Any, zero: Any) -> Ref:
        self._note(f"{node.op} is read as summed bags over int8 tables, one scale each, joined after the dense block.")
        tables, scales = (
            [self._constant(f"tables.{index}{suffix}", node.line, printed) for index in range(len(ids))]
            for suffix, printed in (("", TensorType(torch.int8, None)), (".scale", TensorType(torch.float32, ())))
        )
        result = self._emit(node.line, "torch.ops.ipex.merged_bags", tables, scales, ids, offsets, dense, scale, zero)
        self.scales[result] = scale, zero
        return result

    def _note(self, note: str) -> None:
        if note not in self.listing.notes:
            self.listing.notes.append(note)
