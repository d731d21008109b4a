import pytest
import torch
from torch import nn

from rowforge.core.widen import WideRun


@pytest.mark.parametrize("padding", [None, 3, 7, -1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_widens_only_the_rows_that_it_reads(mode, padding):
    bag = nn.EmbeddingBag.from_pretrained(torch.randn(50, 4), mode=mode, padding_idx=padding)
    ids, offsets = torch.tensor([3, 49, 3, 20, 3, 0], dtype=torch.int32), torch.tensor([0, 2, 2, 3], dtype=torch.int32)
    found = WideRun(bag)(ids, offsets)
    assert torch.equal(found, bag.double()(ids, offsets))
