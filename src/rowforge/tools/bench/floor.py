"""The floor: a model's matrix products at the machine's peak, plus its compulsory memory traffic."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rowforge.core.accuracy import Inputs
from rowforge.tools.bench.cases import Case
from rowforge.tools.bench.peak import GpuProbe, Probe
from rowforge.tools.workload import bytes_of
from rowforge.torch_compat import TorchDispatchMode, tensors_of

aten = torch.ops.aten

# Where each operator that reads only some rows of its first argument takes their ids.
_LOOKUPS = {aten.embedding: 1, aten._embedding_bag: 1, aten._embedding_bag_forward_only: 1, aten.index_select: 2}


@dataclass(frozen=True)
class Work:
    flops: int
    weight_bytes: int  # Read whole by every call, so from cache if they fit.
    fresh_bytes: int  # Inputs, outputs and each distinct table row: from memory.


@dataclass(frozen=True)
class Floor:
    ms: float
    products_ms: float
    traffic_ms: float
    work: Work
    peak_flops_per_s: float
    memory_bytes_per_s: float


def count_work(model: nn.Module, inputs: Inputs) -> Work:
    attention = {aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=attention) as products, _Reads(model) as reads:
        outputs = model(*inputs)
    return Work(products.get_total_flops(), sum(reads.whole.values()), bytes_of((inputs, outputs)) + reads.row_bytes())


def measure_floor(work: Work, case: Case, threads: int) -> Floor:
    probe = GpuProbe(str(case.source.device), case.precision) if case.on_gpu else Probe(threads)
    peak, memory = probe.flops_per_s(), probe.memory_bytes_per_s()
    products_ms = 1e3 * work.flops / peak
    traffic_ms = 1e3 * (work.fresh_bytes / memory + work.weight_bytes / probe.bytes_per_s(work.weight_bytes))
    return Floor(products_ms + traffic_ms, products_ms, traffic_ms, work, peak, memory)


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


class _Reads(TorchDispatchMode):
    """Records the weights that a call reads: whole, or row by row. Keys are the addresses of storages."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {_address(weight): weight.nbytes for weight in (*model.parameters(), *model.buffers())}
        self._ids: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self.whole: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = () if func.is_view else args
        place = _LOOKUPS.get(func.overloadpacket)
        if place and _address(table := args[0]) in self._weights:
            rows = table.shape[args[1] if func.overloadpacket is aten.index_select else 0]
            self._ids[_address(table), table.nbytes // rows].append(args[place].flatten())
            read = args[1:]
        self.whole |= {at: self._weights[at] for at in map(_address, tensors_of(read)) if at in self._weights}
        return func(*args, **kwargs or {})

    def row_bytes(self) -> int:
        return sum(size * len(torch.cat(ids).unique()) for (at, size), ids in self._ids.items() if at not in self.whole)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
