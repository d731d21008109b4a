import pytest
import torch
import torch.nn.functional as F

import rowforge


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.sigmoid, torch.tanh, F.silu, F.gelu])
def test_is_accurate_at_every_magnitude(gpu, function):
    magnitudes = torch.cat([torch.linspace(0, 12, 4096), torch.logspace(-30, 3.9, 4096), torch.logspace(3, 37, 4096)])
    x = gpu.put(torch.stack([magnitudes, -magnitudes]).view(-1, 64))
    fast = rowforge.compile(gpu.model(lambda _, x: function(x)), (x[:9],))
    torch.testing.assert_close(fast(x).double(), function(x.double()), rtol=1e-6, atol=5e-7)
    assert fast(torch.full_like(x[:2], torch.nan)).isnan().all()
