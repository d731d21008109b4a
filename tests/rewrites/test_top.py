import torch
from harness import Lambda, on_every_engine

import rowforge


def test_the_best_of_many_are_atens_even_among_equals():
    x = torch.randn(7, 5003)
    x[1, -1], x[2, :32], x[3, [5, 4000]], x[4, 77], x[5] = 9, torch.arange(32.0), 8, torch.nan, -torch.inf
    x[6] = x[6].round()
    for fast in on_every_engine(Lambda(lambda m, x: tuple(x.topk(6))), (torch.randn(3, 5003),)).values():
        assert [fallback.op for fallback in fast.explain().fallback_ops] == ["top_of_groups"]
        for rows in (x, x[:3], x[:1], x[:0]):
            torch.testing.assert_close(fast(rows), tuple(rows.topk(6)), rtol=0, atol=0, equal_nan=True)


def test_the_callers_default_device_does_not_matter():
    x = torch.randn(3, 5003)
    fast = rowforge.compile(Lambda(lambda m, x: x.topk(6).indices), (x,))
    with torch.device("meta"):
        found = fast(x)
    assert torch.equal(found, x.topk(6).indices)
