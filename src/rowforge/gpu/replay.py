"""Runs a program with one set of weights: launch by launch, or as a CUDA graph for sizes that keep coming back."""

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

MOST_GRAPHS = 16
_MOST_SIZES_COUNTED = 4096
_RARE_PRIORITY = -2
_FIXED_SHARE = 1 / 128  # Of the GPU, for the heads of all of a model's graphs. A larger call hides its launches anyway.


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
    """A context that lends the same memory on every call."""

    def __init__(self, lane: Lane) -> None:
        self.fault, self._lane = lane.fault, lane
        self.tensors: list[Tensor] = []
        self.position = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.position == len(self.tensors):
            self.tensors.append(self._lane.empty(shape, dtype))
        self.position += 1
        return self.tensors[self.position - 1]


class Recording:
    """The body of a program as a CUDA graph, for one set of sizes."""

    def __init__(self, program: Program, constants: Sequence[Any], inputs: Sequence[Any], room: int) -> None:
        self.buffers = Buffers(lane_of(program.device))
        self.crossing = list(program.head(self.buffers, constants, *inputs))
        copied = [self.crossing[at] for at in program.copied]
        self.bytes = sum(x.nbytes for x in (*self.buffers.tensors, *copied))
        self.fits = self.bytes <= room
        for at in program.copied if self.fits else ():
            self.crossing[at] = self.crossing[at].clone()

    def capture(self, program: Program, constants: Sequence[Any], pool: Any) -> None:
        lane = lane_of(program.device)
        caller, self.graph = lane.follow(), torch.cuda.CUDAGraph()
        body = TwoStreams(program.body, [lane, constants, *self.crossing], lane.side)
        lane.capturing.wait_stream(caller)
        with torch.cuda.stream(lane.capturing), torch.random.fork_rng([program.device]):
            body.launch()  # Libraries set themselves up on a stream's first call.
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.results = body.launch()
            finally:
                self.graph.capture_end()
        caller.wait_stream(lane.capturing)


class Runner:
    def __init__(self, program: Program, *constants: Any) -> None:
        self._program, self._constants, self._lane = program, constants, lane_of(program.device)
        self.recordings: dict[Any, Recording] = {}
        self._seen: Counter[Any] = Counter()

    def run(self, *inputs: Any) -> Sequence[Any]:
        program, lane = self._program, self._lane
        if lane.real and torch.cuda.current_device() != lane.device.index:
            with torch.cuda.device(lane.device):
                return self.run(*inputs)
        with lane.lock:
            try:
                recording = self._recording(inputs) if program.replayable and lane.records else None
                results = self._replay(recording, inputs) if recording else self._launch(inputs)
            except BaseException:
                if lane.real:  # A kernel that is still queued must not leave its fault to the next call.
                    torch.cuda.current_stream().synchronize()
                lane.word[0] = 0
                raise
            if word := int(lane.word[0]):
                lane.word[0] = 0
                raise program.faults.error(word)
        return results

    def _launch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self._program.whole(self._lane, self._constants, *inputs)
        if self._program.faults and self._lane.real:
            torch.cuda.current_stream().synchronize()
        return results

    def _replay(self, recording: Recording, inputs: Sequence[Any]) -> Sequence[Any]:
        program, lane = self._program, self._lane
        stream = lane.follow()
        recording.buffers.position = 0
        crossing = program.head(recording.buffers, self._constants, *inputs)
        for at in program.copied:
            recording.crossing[at].copy_(crossing[at])
        if program.faults and not program.checks_in_body:
            lane.checked.record(stream)
        recording.graph.replay()
        if program.checks_in_body:
            lane.checked.record(stream)
        results = [x.clone() if isinstance(x, Tensor) else x for x in recording.results]
        if program.faults:
            lane.checked.synchronize()
        return results

    def _recording(self, inputs: Sequence[Any]) -> Recording | None:
        """Sizes are recorded the second time that they are seen, while there is room."""
        key = self._program.key(inputs)
        if (found := self.recordings.get(key)) or len(self.recordings) == MOST_GRAPHS:
            return found
        if len(self._seen) == _MOST_SIZES_COUNTED:
            self._seen.clear()
        self._seen[key] += 1
        if self._seen[key] != 2 or 0 in key:
            return None
        others = list(self.recordings.values())
        with torch.inference_mode(False), torch.no_grad():  # Later calls write to its buffers, in any mode.
            room = self._lane.room - sum(other.bytes for other in others)
            recording = Recording(self._program, self._constants, inputs, room)
            if not recording.fits:
                return None
            try:
                recording.capture(self._program, self._constants, others[0].graph.pool() if others else None)
            except RuntimeError as error:
                warnings.warn(f"These sizes will run without a CUDA graph: {error}", stacklevel=2)
                return None
        self.recordings[key] = recording
        return recording
