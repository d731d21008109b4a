"""Which operators a generated kernel can compute, and the Triton for the pointwise ones."""

import math
import operator
from typing import Any

import torch
from torch import fx

from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, family, is_static, is_tensor, sizes, value
from rowforge.gpu import ops

aten = torch.ops.aten

WIDEST = 1 << 16  # One program takes a whole row, so a few wider ones would leave the GPU idle.
_MOST_PARTS = 64
_SHORT_ROW, _MOST_LONG_PARTS = 4096, 16  # A program tests or waits for each part in turn.
FLOATS = {torch.float32: "tl.float32", torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}
HALVES = (torch.bfloat16, torch.float16)
TYPES = (*FLOATS, ops.FP8, torch.int8, torch.bool, torch.int64, torch.int32)
IDS = (torch.int64, torch.int32)
_NAN = "propagate_nan=tl.PropagateNan.ALL"

# Over float32 operands, by their names in the operator's schema.
FORMULAS = {
    aten.add: "{self} + {other} * {alpha}",
    aten.sub: "{self} - {other} * {alpha}",
    aten.rsub: "{other} - {self} * {alpha}",
    aten.mul: "{self} * {other}",
    aten.div: "{self} / {other}",
    ops.quantized: "{0} * (1.0 / {1})",
    ops.bound_scale: f"tl.maximum({{1}} / {ops.FP8_LARGEST}, {ops.SMALLEST_SCALE})",
    aten.neg: "{self} * -1.0",
    aten.abs: "tl.abs({self})",
    aten.reciprocal: "1.0 / {self}",
    aten.sqrt: "tl.sqrt_rn({self})",
    aten.rsqrt: "tl.rsqrt({self})",
    aten.exp: "tl.exp({self})",
    aten.log: "tl.log({self})",
    aten.sin: "wave({self}, False)",
    aten.cos: "wave({self}, True)",
    aten.erf: "tl.erf({self})",
    aten.sigmoid: "sigmoid({self})",
    aten.tanh: "tanh({self})",
    aten.silu: "{self} * sigmoid({self})",
    aten.relu: "tl.where({self} < 0.0, 0.0, {self})",
    aten.leaky_relu: "tl.where({self} > 0.0, {self}, {self} * {negative_slope})",
    aten._prelu_kernel: "tl.where({self} > 0.0, {self}, {self} * {weight})",
    aten.maximum: f"tl.maximum({{self}}, {{other}}, {_NAN})",
    aten.minimum: f"tl.minimum({{self}}, {{other}}, {_NAN})",
    aten.clamp_min: f"tl.maximum({{self}}, {{min}}, {_NAN})",
    aten.clamp_max: f"tl.minimum({{self}}, {{max}}, {_NAN})",
    aten.where: "tl.where({condition} != 0.0, {self}, {other})",
    aten.masked_fill: "tl.where({mask} != 0.0, {value}, {self})",
}
_GELUS = {
    "none": "gelu({self})",
    "tanh": "{self} * sigmoid({self} * (1.5957691216057308 + 0.07135481627260025 * {self} * {self}))",
}
# Adding 2**23 rounds to even, and from there on every float32 is whole.
_ROUND = (
    "tl.where(tl.abs({self}) < 8388608.0, "
    "(tl.abs({self}) + 8388608.0 - 8388608.0) * tl.where({self} < 0.0, -1.0, 1.0), {self})"
)
_POWERS = {2: "{self} * {self}", 3: "{self} * {self} * {self}", -0.5: "tl.rsqrt({self})", 0.5: "tl.sqrt_rn({self})"}
VIEWS = (aten.reshape, aten.permute, aten.slice, aten.select, aten.expand)
MOVES = (*VIEWS, aten.cat, aten.clone, ops.take)
FOLDS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)


def formula(node: fx.Node) -> str | None:
    given, kind = arguments(node), family(node)
    if kind is aten.gelu:
        return _GELUS[given["approximate"]]
    if node.target is aten.pow.Tensor_Scalar:
        return _POWERS.get(given["exponent"])
    if kind is aten._to_copy:
        return "{self}"
    if node.target is aten.div.Tensor and is_tensor(given["other"]):
        return "tl.div_rn({self}, {other})"  # With `/`, a whole quotient may fall just short.
    if node.target is aten.round.default:
        return _ROUND
    if kind is aten.clamp:
        low = "{self}" if given["min"] is None else FORMULAS[aten.clamp_min]
        return low if given["max"] is None else FORMULAS[aten.clamp_max].replace("{self}", low)
    return None if given.get("rounding_mode") else FORMULAS.get(kind)


def rough_formula(node: fx.Node) -> str:
    """In fewer instructions, for a kernel that rounds to FP8."""
    text = _GELUS["tanh"] if family(node) is aten.gelu else formula(node) or ""
    return text.replace("sigmoid(", "rough_sigmoid(").replace("wave(", "rough_wave(")


def literal(number: Any) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'


def operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if is_tensor(x)]


def addressable(node: fx.Node, device: torch.device) -> bool:
    """Only the first axis may vary, so that all strides are known when a kernel is compiled."""
    if not is_tensor(node) or value(node).device != device or value(node).layout != torch.strided:
        return False
    shape = sizes(node)
    return value(node).dtype in TYPES and is_static(shape[1:]) and 0 not in shape and math.prod(shape[1:]) < 2**31


def fusible(node: fx.Node, device: torch.device) -> bool:
    if node.op != "call_function" or not all(addressable(x, device) for x in (node, *operands(node))):
        return False
    if value(node).ndim > 1 and sizes(node)[-1] > WIDEST:
        return False
    kind, given = family(node), arguments(node)
    if any(value(x).dtype is ops.FP8 for x in operands(node)):
        return False
    if kind is aten.permute and given["self"].target is operator.getitem:
        return False  # Attention's result is dense only once it is permuted.
    if kind in (ops.row_scale, ops.quantized):
        return bool(sizes(operands(node)[0])[-1] <= WIDEST)
    if kind in (aten.reshape, aten.expand, aten.permute, aten.clone, ops.take):
        return True
    if kind is aten.full:
        return value(node).dtype in FLOATS and isinstance(given["fill_value"], int | float)
    if len(operands(node)) < len(node.all_input_nodes):  # A size is used as a number.
        return False
    if kind in (aten.slice, aten.select):
        return isinstance(sizes(given["self"])[given["dim"]], int)
    if value(node).dtype not in FLOATS:
        return kind is aten._to_copy and value(node).dtype is torch.int8 and value(given["self"]).dtype in FLOATS
    if kind is aten.cat:
        parts = given["tensors"]
        alike = all(value(part).ndim == value(node).ndim and value(part).dtype in FLOATS for part in parts)
        most = _MOST_PARTS if math.prod(sizes(node)[1:]) <= _SHORT_ROW else _MOST_LONG_PARTS
        return alike and isinstance(sizes(node)[given["dim"]], int) and len(parts) <= most
    if node.target in FOLDS:
        x = given["self"]
        last = value(x).ndim > 1 and given["keepdim"] and reduced_axes(x, given["dim"]) == [value(x).ndim - 1]
        return last and sizes(x)[-1] <= WIDEST and value(x).dtype in FLOATS
    return formula(node) is not None
