import sys

import pytest
import torch

from rowforge.core.errors import BadInput
from rowforge.tools import memory


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.device_count(), reason="the limit is for Linux without CUDA")
def test_an_allocation_past_the_free_memory_is_refused_only_inside(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**28)
    with pytest.raises(BadInput, match=r"Memory ran out \(256 MiB was free\)"), memory.within_memory():
        torch.empty(2**28)
    assert torch.empty(2**28).numel() == 2**28


def test_other_errors_pass_through():
    with pytest.raises(KeyError), memory.within_memory():
        raise KeyError
