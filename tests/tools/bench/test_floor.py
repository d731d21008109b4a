import torch
from torch import nn

from rowforge.tools.bench.floor import Work, count_work


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.linear = nn.EmbeddingBag(1000, 8, mode="sum"), nn.Linear(8, 3)
        self.unused = nn.Linear(50, 50)

    def forward(self, ids):
        return self.linear(self.bag(ids))


class Attention(nn.Module):
    def forward(self, queries, keys):
        return nn.functional.scaled_dot_product_attention(queries, keys, keys)


def test_each_distinct_row_and_each_weight_in_use_counts_once():
    ids = torch.tensor([[1, 2, 2], [2, 7, 1]])
    expected = Work(flops=2 * 2 * 8 * 3, weight_bytes=4 * (8 * 3 + 3), fresh_bytes=ids.nbytes + 4 * (2 * 3 + 3 * 8))
    assert count_work(Ranker(), (ids,)) == expected


def test_attention_counts_as_its_two_products():
    work = count_work(Attention(), (torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8)))
    assert work.flops == 2 * 2 * (2 * 3 * 5 * 7 * 8)
