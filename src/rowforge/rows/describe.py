"""A step in a few words, for `explain()`."""

import math

import torch

from rowforge.rows.ir import Apply, Attention, Lookup, Map, Pick, Product, Put, Step, Top, View, is_copy, walk

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int8: "int8", torch.uint8: "uint8"}


def describe(step: Step) -> tuple[str, str, str]:
    """Its kind, its size for one row, and a detail."""
    operations = ", ".join(dict.fromkeys(part.op for part in list(walk(step))[::-1] if isinstance(part, Apply)))
    match step:
        case Product():
            repeats = math.prod(step.out.shape[:-1])
            size = f"{step.weight.shape[1]} to {step.weight.shape[0]}" + (f", {repeats} times" if repeats > 1 else "")
            return "product", size, _in(step.weight, "7-bit inputs" * (step.bits == 7), operations)
        case Lookup():
            kind = "lookup" if step.ids.shape[-1:] == (1,) else f"{step.mode} of a bag"
            rows = f"from {step.table.shape[0]:,} rows" * step.table.buffer.fixed
            return kind, _size(step), _in(step.table, rows, operations)
        case Attention():
            return "attention", _size(step), f"over {step.length:,} keys"
        case Put():
            return "scatter", _size(step), f"into {step.old.size:,} values"
        case Top():
            return (
                "ranking",
                _size(step),
                f"the {'largest' if step.largest else 'smallest'} of {step.source.shape[-1]:,}",
            )
        case Map(reduce=None):
            picks = isinstance(step.value, Pick)
            return (
                "copy" if is_copy(step) else "gather" if picks else "pointwise",
                _size(step),
                operations * (not picks),
            )
    return "reduction", _size(step), f"{step.reduce} over {operations or 'values'}"


def _in(weight: View, *details: str) -> str:
    return ", ".join(filter(None, (_PRECISIONS[weight.buffer.dtype], *details)))


def _size(step: Step) -> str:
    return " x ".join(str(extent) for extent in step.out.shape if extent > 1) or "1"
