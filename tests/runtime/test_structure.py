import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowforge
from rowforge.core.errors import BadArgument


class Blend(nn.Module):
    def forward(self, first, others, *, scale):
        return (first - sum(others)) * scale


@pytest.mark.parametrize("count", [1, 8])
def test_positional_arguments_may_be_passed_by_name(count):
    first, scale, *others = torch.randn(2 + count, 5, 3).unbind()
    fast = rowforge.compile(model := Blend().eval(), (first, others), example_kwargs={"scale": scale})
    expected = model(first, others, scale=scale)
    assert_close(fast(first, scale=scale, others=others), expected)
    assert_close(fast(scale=scale, others=others, first=first), expected)
    for args, names in [((first, others), ["first", "scale"]), ((first,), ["scale"]), ((first, others, scale), [])]:
        with pytest.raises(BadArgument, match=r"as in the example: \(first, others, scale=\)"):
            fast(*args, **dict.fromkeys(names, scale))
