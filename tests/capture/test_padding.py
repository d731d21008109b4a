import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge


def whole(m, x, padded):
    return m.encoder(x, src_key_padding_mask=padded).mean(1)


def one_layer(m, x, padded):
    return m.encoder.layers[-1](x, src_key_padding_mask=padded).mean(1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("forward", [whole, one_layer])
def test_padded_positions_are_zero_just_where_eager_makes_them_so(forward):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8))
    model, x = Lambda(forward, encoder=encoder), torch.randn(4, 5, 8)
    at_the_end = torch.arange(5) >= torch.tensor([[5], [2], [3], [1]])
    fast = rowforge.compile(model, (x, torch.zeros_like(at_the_end)))
    for padded in (at_the_end, at_the_end.flip(1), torch.cat([at_the_end[:3], at_the_end[3:].flip(1)])):
        with torch.no_grad():
            torch.testing.assert_close(fast(x, padded), model(x, padded))
    assert not encoder._forward_hooks and not encoder.layers[-1]._forward_hooks
