"""Where a compiled model's time goes, by native call and by step, beside the least that each could take."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from rowforge.core.accuracy import Inputs
from rowforge.cpu import driver, jit
from rowforge.rows.describe import describe
from rowforge.rows.ir import Buffer, Lookup, Product, Role, Step, views
from rowforge.runtime.plan import Plan
from rowforge.tools.bench.peak import Probe
from rowforge.tools.timing import Callers, synchronized

_SECONDS = 1.0
_TRACED_CALLS = 5


@dataclass(frozen=True)
class Layer:
    step: str
    size: str
    detail: str
    ms: float
    floor_ms: float | None = None


@dataclass(frozen=True)
class Region:
    name: str
    ms: float
    floor_ms: float | None
    layers: list[Layer]


@dataclass(frozen=True)
class Profile:
    """Times are means over the calls, so that they add up."""

    ms: float
    calls: int
    threads: int
    regions: list[Region]


def profile(fast: Any, inputs: Sequence[Inputs], device: torch.device, threads: int) -> Profile:
    plan, call = fast.explain(), synchronized(fast, device)
    call(*inputs[0])
    with ExitStack() as stack:
        clocks = [stack.enter_context(_clocked(kernel)) for _, kernel in plan.regions]
        latencies = Callers().turn(call, inputs, _SECONDS).latencies
    calls, floors = len(latencies), _Floors(threads) if clocks else None
    regions = [
        clock.region(number, calls, floors) for number, clock in enumerate(clocks, 1) if floors and clock.seconds
    ]
    ms = 1e3 * sum(latencies) / calls
    rest = ms - sum(region.ms for region in regions)
    name = "GPU and Python" if device.type == "cuda" else "ATen and Python"
    return Profile(ms, calls, threads, [*regions, Region(name, rest, None, _traced(call, inputs, plan, device))])


@dataclass
class _Clock:
    kernel: Any
    cycles: torch.Tensor  # Of each step, from all threads.
    seconds: float = 0.0
    frame: bytes = b""  # Of the last call.

    def region(self, number: int, calls: int, floors: "_Floors") -> Region:
        ms, shares = 1e3 * self.seconds / calls, (self.cycles / self.cycles.sum().clamp(min=1)).tolist()
        steps, (rows, lengths) = self.kernel.program.steps, self._extents()
        weight_bytes = sum(step.weight.buffer.nbytes for step in steps if isinstance(step, Product))
        least = [floors.ms(step, rows, lengths, weight_bytes) for step in steps]
        layers = [
            Layer(*describe(step), ms * share, floor) for step, share, floor in zip(steps, shares, least, strict=True)
        ]
        return Region(f"{self.kernel.target.name} call {number}", ms, sum(least), layers)

    def _extents(self) -> tuple[int, dict[Buffer, int]]:
        """The rows of a call, and the length of each stream of ids in it."""
        words = [word for (word,) in struct.iter_unpack("q", self.frame)]
        at, lengths = len(driver.FRAME), {}
        for buffer in (x for x in self.kernel.program.operands if not x.fixed):
            at += driver.words_of(buffer)
            lengths[buffer] = words[at - 1]
        return words[driver.FRAME.index("rows")], lengths


@contextmanager
def _clocked(kernel: Any) -> Iterator[_Clock]:
    """Swaps in a build of the kernel that counts each step's cycles."""
    usual, timed = kernel.function, jit.load(replace(kernel.program, timed=True), kernel.target)
    clock = _Clock(kernel, torch.zeros(len(kernel.program.steps), dtype=torch.int64))
    counters = struct.pack("q", clock.cycles.data_ptr())

    def function(fixed: bytes, frame: bytes) -> None:
        start = perf_counter()
        timed(fixed + counters, frame)
        clock.seconds += perf_counter() - start
        clock.frame = frame

    kernel.function = function
    try:
        yield clock
    finally:
        kernel.function = usual


class _Floors:
    """As `bench` defines the floor, for one step."""

    def __init__(self, threads: int) -> None:
        self._probe = Probe(threads)
        self._peak, self._memory = self._probe.flops_per_s(), self._probe.memory_bytes_per_s()
        self._cached: dict[int, float] = {}

    def ms(self, step: Step, rows: int, lengths: dict[Buffer, int], weight_bytes: int) -> float:
        edges = {view for view in views(step) if view.buffer.role in (Role.INPUT, Role.OUTPUT)}
        fresh = rows * sum(min(view.size, view.buffer.size) * view.buffer.dtype.itemsize for view in edges)
        seconds = 0.0
        if isinstance(step, Product):
            if weight_bytes not in self._cached:
                self._cached[weight_bytes] = self._probe.bytes_per_s(weight_bytes)
            flops = 2 * rows * step.out.size * step.weight.shape[1]
            seconds = flops / self._peak + step.weight.buffer.nbytes / self._cached[weight_bytes]
        elif isinstance(step, Lookup):
            ids = lengths[step.ids.buffer] if step.offsets else rows * step.ids.size
            table = step.table.buffer
            entries = max(table.shape[0], 1) if table.fixed else ids + 1
            distinct = -entries * math.expm1(-ids / entries)  # Expected of evenly spread ids.
            fresh += int(distinct * table.shape[1] * table.dtype.itemsize)
            fresh += ids * step.ids.buffer.dtype.itemsize if step.offsets else 0
        return 1e3 * (seconds + fresh / self._memory)


def _traced(call: Callable[..., Any], inputs: Sequence[Inputs], plan: Plan, device: torch.device) -> list[Layer]:
    """ATen's operators or the GPU's kernels, from PyTorch's profiler, the slowest first."""
    on_gpu = device.type == "cuda"
    if not (on_gpu or plan.fallback_ops):
        return []
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as trace:
        for at in range(_TRACED_CALLS):
            call(*inputs[at % len(inputs)])
    micros: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in trace.events():
        if spent := event.self_device_time_total if on_gpu else event.cpu_parent is None and event.cpu_time_total:
            micros[event.name] += spent
            times[event.name] += 1
    return [
        Layer(
            name.removeprefix("void ")[:48],
            "",
            f"{round(times[name] / _TRACED_CALLS)} a call",
            spent / _TRACED_CALLS / 1e3,
        )
        for name, spent in micros.most_common()
    ]
