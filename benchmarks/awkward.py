"""Models of shapes and kinds that the usual rankers don't have. Each function is a SOURCE."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from lively import Draw, enliven
from torch import Tensor, nn

ITEMS, HISTORY = 50_000, 50
Source = tuple[nn.Module, Draw]


class Model(nn.ModuleDict):
    def __init__(self, function: Callable[..., Tensor], **parts: nn.Module) -> None:
        super().__init__(parts)
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self, *inputs)


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(*[x for pair in pairwise(widths) for x in (nn.Linear(*pair), activation())][:-1])


def floats(width: int) -> Draw:
    return lambda rows: (torch.randn(rows, width),)


def histories(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randint(ITEMS, (rows, HISTORY)), torch.randint(ITEMS, (rows,))


def tiny() -> Source:
    return enliven(mlp(5, 3, 1), floats(5))


def odd_widths() -> Source:
    return enliven(mlp(13, 37, 501, 127, 19, 3, activation=nn.Tanh), floats(13))


def very_wide() -> Source:
    return enliven(mlp(3001, 4099, 1025, 1, activation=nn.GELU), floats(3001))


def narrow_and_deep() -> Source:
    return enliven(mlp(*[24] * 40, 1, activation=nn.SELU), floats(24))


def catalogue() -> Source:
    """Scores every item, and keeps the best."""

    def forward(m: Model, history: Tensor, _: Tensor) -> Tensor:
        return (F.normalize(m.tower(m.table(history).mean(1))) @ m.table.weight.T).topk(20).values

    return enliven(Model(forward, table=nn.Embedding(ITEMS, 64), tower=mlp(64, 256, 64)), histories)


def autoencoder() -> Source:
    """As Mult-VAE, from a user's clicks on every item to a distribution over them."""
    model = Model(lambda m, x: m.layers(F.normalize(x)).log_softmax(1), layers=mlp(20_000, 200, 20_000))
    return enliven(model, lambda rows: ((torch.rand(rows, 20_000) < 0.005).float(),))


def _sequential(encode: Callable[[Model, Tensor], Tensor], width: int = 64, **parts: nn.Module) -> Source:
    def forward(m: Model, history: Tensor, item: Tensor) -> Tensor:
        return m.head(torch.cat([encode(m, m.table(history)), m.table(item)], 1))

    return enliven(Model(forward, table=nn.Embedding(ITEMS, 64), head=mlp(width + 64, 128, 1), **parts), histories)


def gru() -> Source:
    return _sequential(lambda m, x: m.cell(x)[1][0], cell=nn.GRU(64, 64, batch_first=True))


def lstm() -> Source:
    return _sequential(lambda m, x: m.cell(x)[0].mean(1), cell=nn.LSTM(64, 64, batch_first=True))


def convolutions() -> Source:
    """As Caser and NextItNet, along the history."""
    layers = nn.Conv1d(64, 96, 3, padding=1), nn.ReLU(), nn.Conv1d(96, 64, 3, padding=2, dilation=2), nn.ReLU()
    return _sequential(lambda m, x: m.layers(x.transpose(1, 2)).amax(2), layers=nn.Sequential(*layers))


def causal_transformer() -> Source:
    """As SASRec."""

    def encode(m: Model, x: Tensor) -> Tensor:
        return m.layers(x, nn.Transformer.generate_square_subsequent_mask(HISTORY), is_causal=True)[:, -1]

    layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
    return _sequential(encode, layers=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def mixer() -> Source:
    def encode(m: Model, x: Tensor) -> Tensor:
        x = x + m.across(m.norm(x).transpose(1, 2)).transpose(1, 2)
        return (x + m.along(m.norm(x))).mean(1)

    across, along = mlp(HISTORY, 100, HISTORY, activation=nn.GELU), mlp(64, 128, 64, activation=nn.GELU)
    return _sequential(encode, across=across, along=along, norm=nn.LayerNorm(64))


def many_tables() -> Source:
    """Three hundred features, of widths from 1 to 23."""
    tables = nn.ModuleList(nn.Embedding(1000, 1 + n % 23) for n in range(300))

    def forward(m: Model, ids: Tensor) -> Tensor:
        return m.head(torch.cat([table(ids[:, n]) for n, table in enumerate(m.tables)], 1))

    model = Model(forward, tables=tables, head=mlp(sum(table.embedding_dim for table in tables), 64, 1))
    return enliven(model, lambda rows: (torch.randint(1000, (rows, 300)),))


def buckets() -> Source:
    """Encodes its own features: logarithms, buckets, hashes and one-hot vectors."""

    def forward(m: Model, x: Tensor, ids: Tensor) -> Tensor:
        bucket = torch.bucketize(x, torch.linspace(-2, 2, 31)) + 32 * torch.arange(13)
        hot = F.one_hot(ids[:, 0] % 24, 24).float()
        parts = x.abs().log1p(), m.buckets(bucket).flatten(1), m.table(ids * 7919 % ITEMS).flatten(1), hot
        return m.head(torch.cat(parts, 1))

    parts = {"buckets": nn.Embedding(416, 8), "table": nn.Embedding(ITEMS, 8), "head": mlp(221, 128, 64, 1)}
    return enliven(Model(forward, **parts), lambda rows: (torch.randn(rows, 13), torch.randint(1 << 30, (rows, 10))))


def routed_experts() -> Source:
    """Keeps the two best of eight gates."""

    def forward(m: Model, x: Tensor) -> Tensor:
        scores, chosen = m.gate(x).topk(2)
        gates = x.new_zeros(x.shape[0], 8).scatter(1, chosen, scores.softmax(1))
        return m.head((torch.stack([expert(x) for expert in m.experts], 1) * gates[..., None]).sum(1))

    experts = nn.ModuleList(mlp(100, 64, 48) for _ in range(8))
    return enliven(Model(forward, gate=nn.Linear(100, 8), experts=experts, head=mlp(48, 32, 1)), floats(100))


def unseen_items() -> Source:
    """The best of a larger catalogue, without the items of the history."""

    def forward(m: Model, history: Tensor, _: Tensor) -> Tensor:
        scores = m.tower(m.table(history).mean(1)) @ m.table.weight.T
        return scores.scatter(1, history, -torch.inf).topk(100).values

    return enliven(Model(forward, table=nn.Embedding(4 * ITEMS, 32), tower=mlp(32, 128, 32)), histories)


def masked_experts() -> Source:
    """Each expert gets the rows that a mask picks."""

    def forward(m: Model, x: Tensor) -> Tensor:
        chosen, out = m.gate(x).argmax(1), torch.zeros_like(x)
        for at, expert in enumerate(m.experts):
            out[chosen == at] = expert(x[chosen == at])
        return out

    experts = nn.ModuleList(mlp(32, 128, 32) for _ in range(4))
    return enliven(Model(forward, gate=nn.Linear(32, 4), experts=experts), floats(32))


def listed_experts() -> Source:
    """Each expert adds to the rows that `nonzero` lists for it."""

    def forward(m: Model, x: Tensor) -> Tensor:
        chosen, out = m.gate(x).argmax(1), x.clone()
        for at, expert in enumerate(m.experts):
            rows = (chosen == at).nonzero().squeeze(1)
            out[rows] += expert(x[rows])
        return out

    return Model(forward, **masked_experts()[0]).eval(), floats(32)


def distinct_ids() -> Source:
    """A tower runs once for each id that occurs."""

    def forward(m: Model, ids: Tensor, x: Tensor) -> Tensor:
        distinct, places = ids.unique(return_inverse=True)
        return (m.tower(m.table(distinct))[places] * x).sum(1)

    model = Model(forward, table=nn.Embedding(100, 32), tower=mlp(32, 128, 32))
    return enliven(model, lambda rows: (torch.randint(100, (rows,)), torch.randn(rows, 32)))
