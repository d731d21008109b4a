"""Random models made of the operators that are lowered, at awkward sizes."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 97, 100, 129, 200)
TABLE = 23

UNARY = (
    *(F.relu, torch.sigmoid, torch.tanh, F.silu, F.gelu, F.elu, F.selu, F.softplus, F.leaky_relu, F.hardtanh, F.relu6),
    *(F.hardsigmoid, F.hardswish, torch.abs, torch.neg, torch.erf, torch.square, torch.clone),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-3, 3).exp(),
    lambda x: x.clamp(max=2).expm1(),
    lambda x: (x.abs() + 0.5).log(),
    lambda x: x.abs().log1p(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: (x.abs() + 1).sqrt(),
    lambda x: (x.abs() + 1) ** -2,
    lambda x: 1 - x / 3,
    lambda x: torch.where(x > 0.25, x - 0.25, torch.zeros_like(x)),
    lambda x: x.masked_fill(~(x <= 1) | (x < -9), 1.0),
    lambda x: (x + 1).relu_().mul_(0.5),
)
BINARY = (
    *(torch.add, torch.mul, torch.maximum, torch.minimum),
    lambda x, y: torch.sub(x, y, alpha=2),
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.addcmul(x, x, y, value=0.5),
)


class RandomModel(nn.Module):
    """Each layer takes one or two earlier values. All that no layer takes are returned."""

    def __init__(self, seed, layers=10):
        super().__init__()
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.shapes = [(self.width(),), (self.small(), self.width())]
        self.slots, self.ids_dtype = self.small(), self.random.choice((torch.int64, torch.int32))
        self.closed = self.random.random() < 0.5
        self.parts, self.layers, self.taken = nn.ModuleList(), [], set()
        self.constants = nn.ParameterList()
        example = self.draw(2)
        values = list(example[:2])
        makers = [getattr(self, name) for name in dir(type(self)) if name.startswith("make_")]
        while len(self.layers) < layers:
            picks = [self.random.randrange(max(len(values) - 4, 0), len(values)), self.random.randrange(len(values))]
            layer = self.random.choice(makers)(*(values[pick] for pick in picks))
            if layer is None:
                continue
            self.eval()
            value = layer(*(values[pick] for pick in picks), example[2:]).detach()
            if value[0].numel() <= 4000 and value.ndim in (2, 3, 4) and value.abs().max() < 50:
                self.layers.append((layer, picks))
                self.taken.add(picks[0])
                values.append(value)

    def forward(self, a, b, *sparse):
        values = [a, b]
        for layer, picks in self.layers:
            values.append(layer(*(values[pick] for pick in picks), sparse))
        return [value for index, value in enumerate(values) if index > 1 and index not in self.taken]

    def draw(self, rows):
        offsets = torch.cat([torch.zeros(1), torch.randint(5, (rows,)).cumsum(0)]).to(self.ids_dtype)
        flat = torch.randint(TABLE, (int(offsets[-1]),), dtype=self.ids_dtype)
        ids = torch.randint(TABLE, (rows, self.slots), dtype=self.ids_dtype)
        dense = [torch.randn(rows, *shape) for shape in self.shapes]
        return *dense, ids, flat, offsets if self.closed else offsets[:-1], torch.rand(len(flat))

    def width(self):
        return self.random.choice(WIDTHS)

    def small(self):
        return self.random.choice(WIDTHS[:7])

    def axis(self, x):
        return self.random.randrange(1, x.ndim)

    def part(self, module):
        self.parts.append(module)
        return module

    def constant(self, tensor):
        self.constants.append(nn.Parameter(tensor, requires_grad=False))
        index = len(self.constants) - 1
        return lambda: self.constants[index]

    def make_linear(self, x, y):
        layer = self.part(nn.Linear(x.shape[-1], self.width(), bias=self.random.random() < 0.7))
        return lambda x, y, _: layer(x)

    def make_relu_linear(self, x, y):
        layer = self.part(nn.Linear(x.shape[-1], self.width()))
        return lambda x, y, _: layer(x.relu()).relu()

    def make_weight_first(self, x, y):
        weight = self.constant(torch.randn(self.small(), x.shape[-2]) / 3)
        return (lambda x, y, _: weight() @ x) if x.ndim > 2 else None

    def make_unary(self, x, y):
        first, second = self.random.choices(UNARY, k=2)
        return lambda x, y, _: second(first(x))

    def make_binary(self, x, y):
        op = self.random.choice(BINARY)
        if x.shape == y.shape:
            return lambda x, y, _: op(x, y)
        if self.random.random() < 0.5:
            return lambda x, y, _: op(x, y.flatten(1)[:, :1].view(y.shape[0], *[1] * (x.ndim - 1)))
        other = self.constant(torch.randn([self.random.choice((1, extent)) for extent in x.shape[1:]]))
        return lambda x, y, _: op(other(), x)

    def make_cat(self, x, y):
        axis = self.axis(x)
        if x.shape == y.shape:
            join = self.random.choice((torch.cat, torch.stack))
            return lambda x, y, _: join([x, y, x.tanh()], axis)
        return lambda x, y, _: torch.cat([x.flatten(1), y.flatten(1)], 1)

    def make_slice(self, x, y):
        axis = self.axis(x)
        start, step = self.random.randrange(x.shape[axis]), self.random.choice((1, 1, 2, 3))
        return self.random.choice(
            (
                lambda x, y, _: x[(slice(None),) * axis + (slice(start, None, step),)],
                lambda x, y, _: x.unbind(axis)[start] * 2,
                lambda x, y, _: x.chunk(step, axis)[-1],
            )
        )

    def make_reshape(self, x, y):
        size = math.prod(x.shape[1:])
        factor = self.random.choice([n for n in range(1, size + 1) if size % n == 0])
        return lambda x, y, _: x.reshape(x.shape[0], factor, size // factor)

    def make_transpose(self, x, y):
        first, second = self.axis(x), self.axis(x)
        return lambda x, y, _: x.transpose(first, second)

    def make_batch_second(self, x, y):
        layer = self.part(nn.Linear(x.shape[-1], self.width()))
        return (lambda x, y, _: layer(x.transpose(0, 1).tanh()).transpose(0, 1)) if x.ndim > 2 else None

    def make_reduce(self, x, y):
        axis, keep = self.axis(x), x.ndim == 2 or self.random.random() < 0.5
        ops = [torch.sum, torch.mean, torch.amax, torch.amin, lambda x, dim, keepdim: x.max(dim, keepdim).values]
        ops += [lambda x, dim, keepdim: x.var(dim, correction=0, keepdim=keepdim), torch.linalg.vector_norm]
        op = self.random.choice(ops)
        return lambda x, y, _: op(x, dim=axis, keepdim=keep)

    def make_softmax(self, x, y):
        axis, op = self.axis(x), self.random.choice((torch.softmax, torch.log_softmax))
        return lambda x, y, _: op(x, axis)

    def make_norm(self, x, y):
        options = [nn.LayerNorm(x.shape[-1], 0.1), nn.RMSNorm(x.shape[-1], 0.1), nn.PReLU(x.shape[1])]
        layer = self.part(self.random.choice(options + [nn.BatchNorm1d(x.shape[1])] * (x.ndim < 4)))
        for tensor in layer.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        return lambda x, y, _: layer(x)

    def make_dots(self, x, y):
        if x.ndim < 3:
            return lambda x, y, _: torch.einsum("bi,bj->bij", x, y.flatten(1)[:, :5])
        return self.random.choice((lambda x, y, _: x @ x.mT / x.shape[-1], lambda x, y, _: x.mT @ x.sigmoid()))

    def make_index(self, x, y):
        axis = self.axis(x)
        picks = self.constant(torch.randint(x.shape[axis], (self.width(),)))
        if x.ndim > 2 and self.random.random() < 0.5:
            pairs = self.constant(torch.randint(-(extent := min(x.shape[1:3])), extent, (2, self.width())))
            return lambda x, y, _: x[:, pairs()[0], pairs()[1]]
        if x.ndim == 2 and self.random.random() < 0.5:
            return lambda x, y, sparse: x.gather(1, sparse[0].long() % x.shape[1])
        return lambda x, y, _: x.index_select(axis, picks())

    def make_embedding(self, x, y):
        table = self.part(nn.Embedding(TABLE, self.width()))
        return self.random.choice(
            (
                lambda x, y, sparse: table(sparse[0]),
                lambda x, y, sparse: table(sparse[0][:, -1]),
                lambda x, y, sparse: table(sparse[0] // 2).mean(1),
                lambda x, y, sparse: table(sparse[0].float().long()) * (sparse[0] != 3).unsqueeze(-1),
            )
        )

    def make_bag(self, x, y):
        mode, padding = self.random.choice(("sum", "sum", "mean", "max")), self.random.choice((None, 3))
        weighted, ragged = mode == "sum" and self.random.random() < 0.5, self.random.random() < 0.6
        closed = ragged and self.closed
        bag = self.part(
            nn.EmbeddingBag(TABLE, self.width(), mode=mode, padding_idx=padding, include_last_offset=closed)
        )
        if ragged:
            return lambda x, y, sparse: torch.cat([x.flatten(1), bag(*sparse[1 : 3 + weighted])], 1)
        return lambda x, y, sparse: bag(sparse[0], per_sample_weights=sparse[0] / 9 if weighted else None)


class RandomExpert(RandomModel):
    """Takes only some of the rows, and gives zeros for the others."""

    def forward(self, a, b, ids, *_):
        mask = ids[:, 0] % 3 > 0
        results = super().forward(a[mask], b[mask], ids[mask])
        return [x.new_zeros(a.shape[0], *x.shape[1:]).index_put((mask,), x) for x in results]

    def make_bag(self, x, y):
        """Its offsets would be for all the rows."""
