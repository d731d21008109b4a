"""Emits a whole program: a function for each kind of step, and the loop that carries blocks of rows through them.

The entry point takes two arrays of 64-bit words. One has the addresses of the fixed operands. The other, the frame,
has `FRAME`, then the addresses of the other operands (a measured one's followed by its element count and line length)
and of the outputs.
"""

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from rowforge.cpu import attention
from rowforge.cpu.code import I8, I32, I64, VOID, Code, Pointer, Val, share
from rowforge.cpu.expressions import ELEMENTS, Scope
from rowforge.cpu.lookups import FEW_ROWS, LookupEmitter, fetched_together
from rowforge.cpu.maps import MapEmitter, coalesce, wide_axis
from rowforge.cpu.products import ProductEmitter, packing_of, workspace_bytes
from rowforge.cpu.put import emit_put
from rowforge.cpu.target import Target
from rowforge.cpu.top import TopEmitter
from rowforge.rows.ir import Attention, Buffer, Map, Product, Program, Put, Role, Step, Top, View, substitute
from rowforge.rows.layout import LINE, Layout, lay_out, round_up

ENTRY = "run"
FRAME = ("arena", "rows", "block", "workers", "team")
FAULT = ("count", "step", "fault", "found", "limit")  # At the start of the arena. The next line counts blocks.
HEADER_BYTES = 2 * LINE
_BLOCK_BYTES = 1 << 21
_COUNTED = (Role.TABLE, Role.STREAM)


@dataclass(frozen=True)
class Memory:
    """After its header, the arena has for each worker a workspace and a block of scratch rows."""

    layout: Layout
    workspace: int
    block: int  # The most rows in a block.

    @classmethod
    def of(cls, program: Program, target: Target) -> "Memory":
        layout = lay_out(program)
        products = [step for step in program.steps if isinstance(step, Product)]
        workspaces = [workspace_bytes(target, step) for step in products]
        attentions = [step for step in program.steps if isinstance(step, Attention)]
        workspaces += [attention.workspace_bytes(target, step) for step in attentions]
        chunk = max((packing_of(target, step).chunk for step in products), default=target.chunk)
        if any(4 * step.length * step.query.size > _BLOCK_BYTES for step in attentions):  # Keys come from memory.
            chunk = max(chunk, attention.queries_together(target))
        # Every block reads all the weights, so where those are large it had better spill out of the cache itself.
        room = max(_BLOCK_BYTES, sum(step.weight.buffer.nbytes for step in products) // 2)
        block = min(max(room // layout.row_bytes, 16), chunk)
        return cls(layout, round_up(max(workspaces, default=0), LINE), block)

    @property
    def worker_bytes(self) -> int:
        return self.workspace + self.block * self.layout.row_bytes


def words_of(buffer: Buffer) -> int:
    """In the frame."""
    return 3 if buffer.measured else 1


def splits_columns(step: Step) -> bool:
    """A team shares out such a step by columns, so that each thread reads only its part of the weights."""
    return isinstance(step, Product) or (isinstance(step, Map) and wide_axis(coalesce(step)) is not None)


def emit(program: Program, target: Target) -> Any:
    return _Driver(program, target).emit()


def run_on_threads(code: Code, work: Any, workers: Val) -> None:
    """Each thread calls `work` with the two parameters of `code`, its own number, and how many threads there are."""
    member = Code(code.module, "member", [[I64]])
    both = member.parameters[0]
    place = [member.external(name, I32).to(I64) for name in ("omp_get_thread_num", "omp_get_num_threads")]
    member.call(work, both.load_pointer(), (both + 1).load_pointer(), *place)
    with code.when(workers.eq(1)):
        code.call(work, *code.parameters, 0, 1)
    with code.when(workers > 1):
        both = code.local(I64, 2)
        for at, parameter in enumerate(code.parameters):
            (both + at).store(parameter)
        body = Pointer(code, member.finish(), I8)
        code.external("GOMP_parallel", VOID, body, both, workers.to(I32), code.constant(0, I32))


class _Driver:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.memory = Memory.of(program, target)
        self.module = ir.Module()
        self.functions: dict[str, Any] = {}
        self.report = self._report()

    def emit(self) -> Any:
        work = self._work()
        code = Code(self.module, ENTRY, [[I64], [I64]], exported=True)
        frame = code.parameters[1]
        header = (frame + FRAME.index("arena")).load_pointer(I64)
        for counter in (header, header + LINE // 8):
            counter.store(code.constant(0))
        run_on_threads(code, work, (frame + FRAME.index("workers")).load())
        code.finish()
        return self.module

    def _report(self) -> Any:
        code = Code(self.module, "report", [[I64], *[I64] * (len(FAULT) - 1)])
        header, *fields = code.parameters
        with code.when(header.fetch_add(1).eq(0)):
            for index, field in enumerate(fields, 1):
                (header + index).store(field)
        return code.finish()

    def _work(self) -> Any:
        """Threads take blocks as they come free. A team instead has one block, and shares out each step."""
        code, memory = Code(self.module, "work", [[I64], [I64], I64, I64]), self.memory
        fixed, frame, worker, workers = code.parameters
        arena = frame.load_pointer()
        rows, block, _, team = ((frame + index).load() for index in range(1, len(FRAME)))
        team = team.ne(0)
        part, parts = team.select(worker, 0), team.select(workers, 1)
        workspace = arena + HEADER_BYTES + worker * memory.worker_bytes
        scratch = arena + (HEADER_BYTES + memory.workspace) + team.select(0, worker) * memory.worker_bytes
        slots = self._slots(fixed, frame + len(FRAME))
        first = code.variable(team.select(0, worker) * block)
        with code.repeat(lambda: first.get() < rows):
            count = (rows - first.get()).min(block)
            low, high = share(count, part, parts)

            def run(index: int, start: Val, extent: Val, *, fetch: bool = False) -> None:
                function, operands = self._function(self.program.steps[index], fetch)
                located = [self._locate(view, slots, scratch, first.get(), start) for view in operands]
                shared = arena, index, first.get() + start, extent, part, parts, workspace
                code.call(function, *shared, *(word for words in located for word in words))

            siblings = fetched_together(self.program.steps)
            settled = True  # Whether this thread can see all that has been done to its own rows.
            for index, step in enumerate(self.program.steps):
                wide = splits_columns(step)
                if index and (wide or not settled):
                    with code.when(parts > 1):
                        code.external("GOMP_barrier", VOID)
                settled = not wide
                before = code.intrinsic("readcyclecounter", I64) if self.program.timed else None
                if index in siblings:
                    with code.when((low < high) & (high - low <= FEW_ROWS)):
                        for sibling in siblings[index]:
                            run(sibling, low, high - low, fetch=True)
                run(index, *((code.constant(0), count) if wide else (low, high - low)))
                if before is not None:  # The counters' address follows those of the fixed operands.
                    counters = (fixed + sum(buffer.fixed for buffer in self.program.operands)).load_pointer(I64)
                    (counters + index).fetch_add(code.intrinsic("readcyclecounter", I64) - before)
            first.set(team.select(rows, ((arena + LINE).of(I64).fetch_add(1) + workers) * block))
        return code.finish()

    def _slots(self, fixed: Pointer, varying: Pointer) -> dict[Buffer, Pointer]:
        slots, cursors = {}, {True: fixed, False: varying}
        for buffer in (*self.program.operands, *self.program.outputs):
            slots[buffer] = cursors[buffer.fixed]
            cursors[buffer.fixed] += words_of(buffer)
        return slots

    def _locate(
        self, view: View, slots: dict[Buffer, Pointer], scratch: Pointer, first: Val, start: Val
    ) -> list[Pointer | Val | int]:
        """The arguments that stand for one operand of a step."""
        buffer, layout = view.buffer, self.memory.layout
        if buffer.role is Role.SCRATCH:
            row = scratch + layout.offsets[buffer] + start * layout.row_bytes
            return [row.of(ELEMENTS[buffer.dtype]) + view.offset]
        base = slots[buffer].load_pointer(ELEMENTS[buffer.dtype])
        if buffer.role is Role.STREAM:
            total, length = (slots[buffer] + 1).load(), (slots[buffer] + 2).load()
            return [base + length * view.offset, (length * (view.offset + 1) <= total).select(length, 0)]
        if buffer.role is Role.TABLE:
            return [base, (slots[buffer] + 1).load() // buffer.shape[1] if buffer.measured else buffer.shape[0]]
        return [base + view.offset + (first + start) * (buffer.size if buffer.per_row else 0)]

    def _function(self, step: Step, fetch: bool) -> tuple[Any, list[View]]:
        """Steps that differ only in their addresses, such as the lookups of one width, share a function."""
        operands: dict[tuple[Buffer, int], View] = {}
        parameters: dict[tuple[Buffer, int], Buffer] = {}

        def abstract(view: View) -> View:
            buffer, key = view.buffer, (view.buffer, view.offset)
            operands.setdefault(key, view)
            stride = (
                self.memory.layout.row_bytes // buffer.dtype.itemsize if buffer.role is Role.SCRATCH else buffer.size
            )
            role, shape = (Role.INPUT, (stride,)) if buffer.per_row else (buffer.role, ())
            parameter = parameters.setdefault(key, Buffer(len(parameters), role, buffer.dtype, shape))
            return View(parameter, 0, (), ()) if role in _COUNTED else replace(view, buffer=parameter, offset=0)

        general = substitute(coalesce(step) if isinstance(step, Map) else step, abstract)
        if (key := repr((general, fetch))) not in self.functions:
            self.functions[key] = self._emit_step(general, list(parameters.values()), fetch)
        return self.functions[key], list(operands.values())

    def _emit_step(self, step: Step, buffers: list[Buffer], fetch: bool) -> Any:
        types: list[Any] = [[I64], I64, I64, I64, I64, I64, [I8]]
        for buffer in buffers:
            types += [[ELEMENTS[buffer.dtype]], *[I64] * (buffer.role in _COUNTED)]
        code = Code(self.module, f"{type(step).__name__.lower()}{len(self.functions)}", types)
        header, index, first, rows, part, parts, workspace, *rest = code.parameters
        pointers, counts = {}, {}
        for buffer in buffers:
            pointers[buffer] = rest.pop(0)
            if buffer.role in _COUNTED:
                counts[buffer] = rest.pop(0)

        def report(fault: int, found: Val, limit: Val | int) -> None:
            code.call(self.report, header, index, int(fault), found, limit)

        scope = Scope(code, self.target, pointers, counts, first, rows, part, parts, workspace, report)
        if isinstance(step, Map):
            MapEmitter(scope, step).emit()
        elif isinstance(step, Product):
            ProductEmitter(scope, step).emit()
        elif isinstance(step, Attention):
            attention.AttentionEmitter(scope, step).emit()
        elif isinstance(step, Top):
            TopEmitter(scope, step).emit()
        elif isinstance(step, Put):
            emit_put(scope, step)
        elif fetch:
            LookupEmitter(scope, step).fetch()
        else:
            LookupEmitter(scope, step).emit()
        return code.finish()
