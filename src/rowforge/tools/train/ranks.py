"""The processes that train together under `torchrun`. Without it there is one, and nothing is sent."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from rowforge.core.errors import BadInput, RowforgeError, Unsupported


class RankLost(RowforgeError):
    """Another process of the run has ended, or can't be reached."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    grouped: bool = False  # Whether there is a process group, even of one.

    @property
    def leads(self) -> bool:
        """The first rank reads and writes the checkpoint, saves the model and reports."""
        return self.rank == 0

    def summed(self, values: np.ndarray) -> np.ndarray:
        if self.grouped:
            distributed.all_reduce(torch.from_numpy(values))
        return values

    def leaders(self, given: Any) -> Any:
        """What the first rank gives."""
        held = [given]
        if self.grouped:
            distributed.broadcast_object_list(held, device=torch.device("cpu"))
        return held[0]

    def averaged(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The sparse gradients of tables of one width. DistributedDataParallel can't send those over NCCL."""
        if not self.grouped:
            return gradients
        gradients = [gradient.coalesce() for gradient in gradients]
        counts = [each.tolist() for each in self._gathered(torch.tensor([len(x.values()) for x in gradients]))]
        ids = self._pieces(torch.cat([x.indices()[0] for x in gradients]), counts)
        rows = self._pieces(torch.cat([x.values() for x in gradients]) / self.count, counts)
        return [
            torch.sparse_coo_tensor(torch.cat(where)[None], torch.cat(what), like.shape, check_invariants=False)
            for where, what, like in zip(ids, rows, gradients, strict=True)
        ]

    def _pieces(self, own: Tensor, counts: list[list[int]]) -> Iterator[tuple[Tensor, ...]]:
        """For each table, every rank's piece. Ranks have to send the same number of rows."""
        padded = torch.cat([own, own.new_zeros(max(1, *map(sum, counts)) - len(own), *own.shape[1:])])
        sent = zip(self._gathered(padded), counts, strict=True)
        return zip(*(rows[: sum(each)].split(each) for rows, each in sent), strict=True)

    def _gathered(self, own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.count)]
        distributed.all_gather(gathered, own)
        return gathered


ALONE = Ranks()


@contextmanager
def joined(device_type: str) -> Iterator[Ranks]:
    launched = distributed.is_available() and distributed.is_torchelastic_launched()
    device = _device(device_type, int(os.environ["LOCAL_RANK"]) if launched else 0)
    if not launched:
        yield Ranks(device=device)
        return
    if sys.platform == "linux" and os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        for library in ("GLOO", "NCCL"):  # Neither asks who is calling, and one machine needs no open port.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device, grouped=True)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        if not from_gloo and not isinstance(error, distributed.DistError):
            raise
        cause = str(error).splitlines()[0]
        raise RankLost(
            f"another rank was lost. Run the same command to resume from the checkpoint. ({cause})"
        ) from None
    finally:
        # DistributedDataParallel must not outlive the group: it would wait for gloo's threads, and they for the GIL.
        gc.collect()
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _device(kind: str, number: int) -> torch.device:
    if kind not in ("cpu", "cuda"):
        raise BadInput(f"--device is cpu or cuda, not `{kind}`. Choose among GPUs with CUDA_VISIBLE_DEVICES.")
    if kind == "cpu":
        return torch.device(kind)
    if number >= (count := torch.cuda.device_count()):
        raise Unsupported(f"--device cuda needs a GPU for each process on this machine, and PyTorch finds {count}.")
    torch.cuda.set_device(number)
    return torch.device(kind, number)
