"""Gives a saved model the precision that is asked for, or the nearest that its device has."""

from dataclasses import replace

from torch import Tensor

from rowforge.core.graph import is_tensor, value, weights
from rowforge.rewrites.precision import scales_of
from rowforge.runtime.captured import Captured


def at_precision(captured: Captured, precision: str | None, *, has_fp8: bool) -> Captured:
    layers, on_gpu = captured.layers or {}, any(isinstance(x, Tensor) and x.is_cuda for x in captured.weights.values())
    if precision is None and captured.precision == "fp8" and not has_fp8:
        note = "The model was saved for fp8, which this device lacks. It runs in its own arithmetic."
        return replace(captured, precision="exact", notes=(*captured.notes, note))
    if precision is None and captured.precision == "int8" and on_gpu:
        note = "A GPU has no int8 products, so they run in the model's own arithmetic. Its tables stay rounded."
        tables = {name: kind for name, kind in layers.items() if name in captured.weights}
        return replace(captured, layers=tables, notes=(*captured.notes, note))
    if (precision == captured.precision and not (precision == "int8" and on_gpu)) or precision is None:
        return captured
    nodes = [node for variant in captured.variants for node in weights(variant.graph) if is_tensor(node)]
    dtypes, stored = {node.meta["weight"]: value(node).dtype for node in nodes}, dict(captured.weights)
    for name in layers:
        steps = stored.pop(scales_of(name), 1)
        if name in stored:
            stored[name] = (stored[name] * steps).to(dtypes[name])
    rounded = [f"The file has its tables in {captured.precision}, and they stay rounded."]
    notes = (*captured.notes, *(rounded if layers.keys() & stored.keys() else ()))
    return replace(captured, weights=stored, precision=precision, layers=None, notes=notes)
