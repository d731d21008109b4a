"""`rowforge.compile` and `rowforge.load`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rowforge.capture.variants import capture
from rowforge.core.accuracy import Inputs, Reference
from rowforge.core.errors import BadInput, CheckFailed, RowforgeError, Unsupported
from rowforge.devices import Compiler, device_named, has_fp8
from rowforge.rewrites.precision import DTYPES
from rowforge.runtime import saved
from rowforge.runtime.memory import Snapshots
from rowforge.runtime.model import CompiledModel, by_position
from rowforge.runtime.precision import check_calibration
from rowforge.runtime.reloading import at_precision
from rowforge.runtime.requests_option import sharing
from rowforge.runtime.structure import has_dict, reverse_dicts


def compile(
    model: nn.Module,
    example_inputs: tuple[Any, ...],
    *,
    example_kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    shared: Any = None,
    precision: str = "exact",
    calibration: Iterable[Inputs] | None = None,
    threads: int | None = None,
    strict: bool = False,
    copy_tables: bool = True,
) -> CompiledModel:
    """Compiles `model` for every batch size, from a snapshot of its weights, and checks the result on the example.

    Args:
        example_inputs: The positional arguments of one call. Tuples, lists and dicts may nest in them.
        example_kwargs: Its keyword arguments.
        dynamic_shapes: As in `torch.export`, where the batch axes that are inferred aren't enough.
        shared: The inputs that belong to the request, each a position, a name, a dict key, or (position, columns) of
            a packed matrix. The example has them repeated on every row.
        precision: "exact", "bf16", on a CPU "int8", or on a GPU "fp8". docs/precision.md states their bounds.
        calibration: For "int8": batches of real inputs, each a tuple of arguments, with keyword arguments' values last.
        threads: The most that a call may use. By default, `torch.get_num_threads()` at the time of the call.
        strict: Makes it an error if any operator is left to ATen.
        copy_tables: If False, embedding tables are read where they are, and later writes to them show.
    """
    if not isinstance(model, nn.Module):
        raise BadInput(f"The model has to be an nn.Module, not a {type(model).__name__}.")
    if training := _in_training(model):
        raise BadInput(f"{training[0] or 'The model'} is in training mode. Call model.eval() first.")
    if not isinstance(example_inputs, tuple):
        hint = "(x,)" if isinstance(example_inputs, Tensor | dict) else "(dense, ids)"
        raise BadInput(f"example_inputs has to be a tuple of the model's arguments, such as {hint}.")
    compiler, kwargs = Compiler(precision, threads), dict(example_kwargs or {})
    check_calibration(precision, calibration)
    example, batches = (*example_inputs, *kwargs.values()), iter(calibration or ())
    first = list(islice(batches, 1))
    reference = Reference(by_position(model, list(kwargs)), [example], precision)
    ordered = has_dict(example) and not reference.gives_the_same(reverse_dicts(example))
    copies_as_they_are = copy_tables and precision not in DTYPES
    with Snapshots(model.state_dict(keep_vars=True).values() if copies_as_they_are else ()) as snapshots:
        captured = capture(model, example_inputs, kwargs, reference.eager[0], dynamic_shapes, ordered=ordered)
        captured = sharing(shared, captured, captured.structure.flatten(example_inputs, kwargs))
        captured, batches = replace(captured, precision=precision), chain(first, batches)
        fast = CompiledModel(captured, compiler.stage, snapshots.take, copy_tables=copy_tables, calibration=batches)
    if strict and (fallbacks := fast.explain().fallback_ops):
        reasons = "\n".join(f"  {fallback.op} ({fallback.node}): {fallback.reason}" for fallback in fallbacks)
        raise Unsupported(f"strict=True, but ATen would run these operators:\n{reasons}")
    if first:  # The bound is a share of the largest value, and a made-up example may give only small ones.
        reference = fast.reference(model, [example, *first])
    verdict = reference.screen(by_position(fast, list(kwargs)))
    if verdict.wrong:
        raise CheckFailed(f"The compiled model disagrees with PyTorch on the example: {verdict.reason}.", fast)
    if not verdict.passed:
        fast.note(f"The check on the example shows nothing, because {verdict.reason}. Run check() on real data.")
    return fast


def _in_training(model: nn.Module) -> list[str]:
    """What torch.export or PT2E gives has its mode fixed in its graph, and an `eval` of its own that refuses."""
    exported = {part for module in model.modules() if "eval" in vars(module) for part in module.modules()}
    return [name for name, module in model.named_modules() if module.training and module not in exported]


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
    calibration: Iterable[Inputs] | None = None,
    threads: int | None = None,
) -> CompiledModel:
    """Opens a file that `save` wrote, and compiles it for this machine. No code from the file is run.

    Args:
        device: By default the one that it was saved from. If that was a GPU and there is none here, the CPU.
        precision: By default the file's, or the nearest that the device has.
        calibration: As for `compile`, if "int8" is asked of a file that has another precision.
    """
    Compiler(precision or "exact", threads)  # Refuses bad options before the file is read.
    captured, features = saved.read(Path(path), device_named(device))
    captured = at_precision(captured, precision, has_fp8=has_fp8(captured.structure.slots[0].device))
    if captured.layers is None or captured.precision != "int8":
        check_calibration(captured.precision, calibration)
    try:
        stage = Compiler(captured.precision, threads).stage
        return CompiledModel(captured, stage, lambda weight: weight, features=features, calibration=calibration or ())
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    except (RowforgeError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError, StopIteration) as error:
        raise BadInput(f"{path} can't be compiled, and may be damaged: {error}") from error
