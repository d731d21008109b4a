"""Runs a row program slowly, in PyTorch. This is the specification that native code is tested against."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rowforge.core import ops
from rowforge.rows.faults import Fault, ignores_trailing_ids, out_of_range
from rowforge.rows.ir import (
    Apply,
    Attention,
    Buffer,
    Checked,
    Expr,
    Literal,
    Lookup,
    Map,
    Pick,
    Product,
    Program,
    Put,
    Role,
    Step,
    Sum,
    Top,
    View,
    views,
)

_FOLDS: dict[str, Any] = {"add": Tensor.sum, "maximum": Tensor.amax, "minimum": Tensor.amin}
_FOLDS["mul"] = lambda x, axes, keep: reduce(lambda part, axis: part.prod(axis, keep), axes, x)


class Interpreter:
    """A kernel, as `runtime.regions` defines one."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def bind(self, *fixed: Tensor) -> Any:
        return fixed

    def run(self, bound: Any, rows: int, *varying: Tensor) -> list[Tensor]:
        run = _Run(rows, dict(zip(self.program.operands, (x.contiguous() for x in (*bound, *varying)), strict=True)))
        for buffer in {step.out.buffer for step in self.program.steps}:
            # Filled, so that reading what was never written shows.
            run.memory[buffer] = torch.full((rows, buffer.size), 77).to(buffer.dtype)
        for step in self.program.steps if rows else ():
            run.step(step)
        return [run.memory[out].reshape(out.batch_shape(rows)) for out in self.program.outputs]


def _multiply(source: Tensor, weight: Tensor, bits: int | None) -> Tensor:
    if weight.dtype is torch.int8:
        return ops.quantized_linear(source, weight, bits) if bits else ops.integer_linear(source, weight)
    return source.to(weight.dtype).float() @ weight.float().T


class _Run:
    def __init__(self, rows: int, memory: dict[Buffer, Tensor]) -> None:
        self.rows = rows
        self.memory = memory

    def step(self, step: Step) -> None:
        self.current = step
        assert all(self._is_inside(view) for view in views(step)), f"{step} leaves its buffers"
        out = self.strided(step.out)
        match step:
            case Map(reduce=None):
                out.copy_(self.evaluate(step.value))
            case Map():
                axes = [axis for axis in range(1, out.ndim) if out.stride(axis) == 0]
                folded = _FOLDS[str(step.reduce)](self.evaluate(step.value).expand(out.shape), axes, True)
                out.as_strided(folded.shape, out.stride()).copy_(folded)
            case Product():
                weight = self.memory[step.weight.buffer]
                source = self.evaluate(step.source).expand(*out.shape[:-1], weight.shape[1])
                self.sum = _multiply(source, weight, step.bits)
                out.copy_(self.evaluate(step.epilogue))
            case Lookup():
                self.sum = self.look_up(step).view(out.shape)
                out.copy_(self.evaluate(step.epilogue))
            case Put():
                flat = self.memory[step.out.buffer].view(-1)
                places = self.strided(step.out, torch.arange(len(flat))) + self.evaluate(step.offset)
                flat.scatter_(0, places.flatten(), self.evaluate(step.value).expand(out.shape).flatten().to(flat.dtype))
            case Top():
                out.copy_(ops.best(self.evaluate(step.source), -1, out.shape[-1], step.largest, step.stable))
            case Attention():
                entries, heads = self.rows // step.queries * step.length, out.shape[1]
                keys, values = (self.memory[x.buffer].view(entries, heads, -1) for x in (step.keys, step.values))
                biases = self.memory[step.biases.buffer].view(entries, heads) if step.biases else None
                query, lengths = self.evaluate(step.query)[:, None], (step.queries, step.length)
                out.copy_(ops.attend(query, keys, values, biases, lengths, step.scale)[:, 0])

    def evaluate(self, expr: Expr) -> Tensor:
        match expr:
            case View():
                return self.strided(expr).to(expr.dtype)
            case Literal():
                return torch.tensor(expr.value, dtype=expr.dtype)
            case Sum():
                return self.sum
            case Apply(op="cast"):
                return self.evaluate(expr.args[0]).to(expr.dtype)
            case Apply():
                return getattr(torch, expr.op.removesuffix("_of_negative"))(*map(self.evaluate, expr.args))
            case Checked():
                index = self.evaluate(expr.index)
                self.refuse(Fault.INDEX, index[(index < 0) | (index >= expr.extent)], expr.extent)
                return index
            case Pick():
                flat = self.memory[expr.base.buffer].flatten().to(expr.dtype)
                return flat[self.strided(expr.base, torch.arange(len(flat))) + self.evaluate(expr.offset)]

    def look_up(self, step: Lookup) -> Tensor:
        table = self.memory[step.table.buffer].view(-1, step.out.shape[-1]).float()
        ids = self.strided(step.ids)
        offsets, weights = (self.strided(view) if view else None for view in (step.offsets, step.weights))
        if offsets is not None:
            if step.closed != ops.WITHIN:
                self.refuse(Fault.FIRST_OFFSET, offsets[:1][offsets[:1] != 0], 0)
            self.refuse(Fault.OFFSET, offsets[(offsets > len(ids)) | (offsets < offsets.cummax(0).values)], len(ids))
            if step.closed is True and not ignores_trailing_ids(step):
                self.refuse(Fault.LAST_OFFSET, offsets[-1:][offsets[-1:] != len(ids)], len(ids))
        used = ids[offsets[0] : offsets[-1]] if offsets is not None and step.closed else ids
        self.refuse(Fault.INDEX, used[(used < 0) | (used >= len(table))], len(table))
        return ops.bag(
            table, ids, offsets, weights if weights is None else weights.float(), step.mode, step.padding, step.closed
        )

    def strided(self, view: View, memory: Tensor | None = None) -> Tensor:
        memory = self.memory[view.buffer] if memory is None else memory
        if view.buffer.role is Role.STREAM:
            return torch.atleast_2d(memory)[view.offset]
        strides = (view.buffer.size * view.buffer.per_row, *view.strides)
        return memory.as_strided((self.rows, *view.shape), strides, memory.storage_offset() + view.offset)

    def refuse(self, fault: Fault, found: Tensor, limit: int) -> None:
        if found.numel():
            raise out_of_range(self.current, fault, int(found[0]), limit)

    @staticmethod
    def _is_inside(view: View) -> bool:
        reach = sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
        return view.buffer.role is Role.STREAM or 0 <= view.offset <= view.offset + reach < math.prod(view.buffer.shape)
