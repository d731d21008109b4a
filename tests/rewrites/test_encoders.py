import pytest
import torch
from torch import nn

import rowforge.backend.inference
from rowforge.rewrites import simplify


@pytest.mark.parametrize(("length", "masks"), [(5, ""), (5, "padding"), (5, "both"), (300, "padding"), (300, "both")])
def test_a_fused_encoder_layer_is_taken_apart(length, masks, monkeypatch):
    graphs = []
    monkeypatch.setattr(rowforge.backend.inference, "simplify", lambda g: graphs.append(simplify(g)) or graphs[-1])
    options = {"norm_first": masks == "both", "activation": "gelu" if masks else "relu"}
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options).eval()
    padding = torch.arange(length) >= torch.tensor([[0], [2], [length]])
    causal = torch.ones(length, length).triu(1).bool()
    given = torch.randn(3, length, 8), causal if masks == "both" else None, padding if masks else None
    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, backend="rowforge")(*given), layer(*given), equal_nan=True)
    assert graphs and not any("encoder" in str(node.target) for graph in graphs for node in graph.nodes)
