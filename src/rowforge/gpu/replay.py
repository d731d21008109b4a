"""Runs a program: launch by launch, or as a CUDA graph for sizes that keep coming back."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rowforge.gpu.program import Program
from rowforge.gpu.streams import TwoStreams
from rowforge.torch_compat import drop_cublas_workspaces, tensors_of

MOST_GRAPHS = 16  # For sizes as they are,
MOST_BUCKETS = 64  # and for sizes rounded up.
_MOST_SIZES_COUNTED = 4096
_RARE_PRIORITY = -2
_FIXED_SHARE = 1 / 32  # Of the GPU, for what goes into and out of all of a model's graphs.


class Lane:
    """One device. Calls take turns to queue their work on it, since they share the fault word and graph memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self.real = device.type == "cuda"  # Under Triton's interpreter it is the CPU.
        self.records = self.real and not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")  # A graph needs the cache.
        with torch.inference_mode(False):
            self.fault = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self.real)
        self.word = self.fault.numpy()
        if self.real:
            # PyTorch deals streams from a small pool for each priority, and no caller may be dealt one that records.
            self.capturing, self.side = (torch.cuda.Stream(device, priority=_RARE_PRIORITY) for _ in range(2))
            self.checked, self.last = torch.cuda.Event(), torch.cuda.current_stream(device)
            self.room = int(torch.cuda.get_device_properties(device).total_memory * _FIXED_SHARE)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def follow(self) -> torch.cuda.Stream:
        """Orders the caller's stream after the last one that used graph memory."""
        stream = torch.cuda.current_stream(self.device)
        if stream != self.last:
            stream.wait_stream(self.last)
            self.last = stream
        return stream


lane_of = cache(Lane)


class Buffers:
    """A context that lends the memory in `fixed`, by the order of asking, and new memory otherwise."""

    def __init__(self, lane: Lane) -> None:
        self.fault, self._lane = lane.fault, lane
        self.fixed: dict[int, Tensor] = {}
        self.lent: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (x := self.fixed.get(len(self.lent))) is None:
            x = self._lane.empty(shape, dtype)
        self.lent.append(x)
        return x if x.shape == shape else x[: shape[0]]


class Recording:
    """The body of a program as a CUDA graph, for the sizes of `inputs` or, with a `bucket`, any up to that."""

    def __init__(self, program: Program, constants: Sequence[Any], inputs: Sequence[Any], bucket: Any = None) -> None:
        self._buffers = Buffers(lane_of(program.device))
        self._program, self._padding = program, bucket and program.padding
        self.crossing = list(program.head(self._buffers, constants, *inputs))
        places = {id(x): place for place, x in enumerate(self._buffers.lent)}
        for at, x in enumerate(self.crossing):
            multiple = self._padding and self._padding.crossing.get(at)
            rows = multiple and bucket[multiple[0]] * multiple[1]
            if not isinstance(x, Tensor):
                self.crossing[at] = rows or x
                continue
            if rows:
                self.crossing[at] = x.new_zeros((rows, *x.shape[1:]))
            elif at in program.copied:
                self.crossing[at] = x.clone()
            if at not in program.copied:
                self._buffers.fixed[places[id(x)]] = self.crossing[at]
        self._buffers.lent.clear()
        self.results: Sequence[Any] = ()

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in tensors_of([self.crossing, self.results]))

    def feed(self, constants: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._buffers.lent.clear()
        crossing = self._program.head(self._buffers, constants, *inputs)
        self._buffers.lent.clear()
        for at in self._program.copied:
            fixed, x = self.crossing[at], crossing[at]
            (fixed if fixed.shape == x.shape else fixed[: len(x)]).copy_(x)

    def collect(self, key: Sequence[Any]) -> list[Any]:
        results = list(self.results)
        for at, (which, times) in self._padding.results.items() if self._padding else ():
            results[at] = results[at][: key[which] * times]
        return [x.clone() if isinstance(x, Tensor) else x for x in results]

    def capture(self, constants: Sequence[Any], pool: Any) -> None:
        program, lane = self._program, lane_of(self._program.device)
        caller, self.graph = lane.follow(), torch.cuda.CUDAGraph()
        body = TwoStreams(program.body, [lane, constants, *self.crossing], lane.side)
        lane.capturing.wait_stream(caller)
        with torch.cuda.stream(lane.capturing), torch.random.fork_rng([program.device]):
            body.launch()  # Libraries set themselves up on a stream's first call.
            # The graph needs workspaces in its own memory. Inductor frees PyTorch's, and so does another graph's end.
            drop_cublas_workspaces()
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.results = body.launch()
            finally:
                self.graph.capture_end()
                drop_cublas_workspaces()
        caller.wait_stream(lane.capturing)


class Runner:
    """A graph reads live weights by address, so it sees writes to them, keeps none alive, and serves only there."""

    def __init__(self, program: Program, *constants: Any) -> None:
        self._program, self._lane = program, lane_of(program.device)
        self._constants: Sequence[Any] = constants
        self.recordings: dict[Any, Recording] = {}
        self.buckets: dict[Any, Recording] = {}
        self._seen: Counter[Any] = Counter()

    def run(self, live: Sequence[Tensor], *inputs: Any) -> Sequence[Any]:
        program, lane, constants = self._program, self._lane, self._constants
        if lane.real and torch.cuda.current_device() != lane.device.index:
            with torch.cuda.device(lane.device):
                return self.run(live, *inputs)
        if live:
            constants = [*constants]
            for at, weight in zip(program.live, live, strict=True):
                constants[at] = weight
        with lane.lock:
            try:
                key, recording = program.key(inputs), None
                if program.replayable and lane.records and not torch.cuda.is_current_stream_capturing():
                    recording = self._recording(key, tuple(map(Tensor.data_ptr, live)), constants, inputs)
                results = (
                    self._replay(recording, key, constants, inputs) if recording else self._launch(constants, inputs)
                )
            except BaseException:
                if lane.real:  # A kernel that is still queued must not leave its fault to the next call.
                    torch.cuda.current_stream().synchronize()
                lane.word[0] = 0
                raise
            if word := int(lane.word[0]):
                lane.word[0] = 0
                raise program.faults.error(word)
        return results

    def _launch(self, constants: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self._program.whole(self._lane, constants, *inputs)
        if self._program.faults and self._lane.real:
            torch.cuda.current_stream().synchronize()
        return results

    def _replay(self, recording: Recording, key: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        program, lane = self._program, self._lane
        stream = lane.follow()
        recording.feed(constants, inputs)
        if program.faults and not program.checks_in_body:
            lane.checked.record(stream)
        recording.graph.replay()
        if program.checks_in_body:
            lane.checked.record(stream)
        results = recording.collect(key)
        if program.faults:
            lane.checked.synchronize()
        return results

    def _recording(self, key: Any, addresses: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> Recording | None:
        """Sizes are recorded the second time that they are seen, while there is room, and so are buckets."""
        if (found := self.recordings.get(exact := (addresses, key))) or 0 in key:
            return found
        if len(self.recordings) < MOST_GRAPHS and self._is_second(exact) and (found := self._record(constants, inputs)):
            return self.recordings.setdefault(exact, found)
        if not self._program.padding:
            return None
        rounded = addresses, (bucket := self._program.padding.round_up(key))
        is_new = rounded not in self.buckets and len(self.buckets) < MOST_BUCKETS
        if is_new and self._is_second((rounded,)) and (found := self._record(constants, inputs, bucket)):
            self.buckets[rounded] = found
        return self.buckets.get(rounded)

    def _is_second(self, sighting: Any) -> bool:
        if len(self._seen) == _MOST_SIZES_COUNTED:
            self._seen.clear()
        self._seen[sighting] += 1
        return self._seen[sighting] == 2

    def _record(self, constants: Sequence[Any], inputs: Sequence[Any], bucket: Any = None) -> Recording | None:
        others = [*self.recordings.values(), *self.buckets.values()]
        with torch.inference_mode(False), torch.no_grad():  # Later calls write to its buffers, in any mode.
            recording = Recording(self._program, constants, inputs, bucket)
            if sum(each.bytes for each in (*others, recording)) > self._lane.room:
                return None
            try:
                recording.capture(constants, others[0].graph.pool() if others else None)
            except RuntimeError as error:
                warnings.warn(f"These sizes will run without a CUDA graph: {error}", stacklevel=2)
                return None
        return recording
