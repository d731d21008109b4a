"""Random models that also have the larger patterns of rankers, and the operators that are spelled in others."""

from itertools import combinations

import torch
from random_models import RandomModel
from torch import nn
from torch.nn import functional as F

UNARY = (
    *(torch.sin, torch.cos, F.mish, F.celu, F.logsigmoid, torch.nan_to_num),
    lambda x: x.sign() * x,
    lambda x: F.threshold(x, 0.25, 0.25),
    lambda x: (x.abs() + 0.5).log2() - (x.abs() + 1).log10(),
    lambda x: (x.abs() + 0.5) ** 0.7 + 1.5 ** x.tanh() + x.tanh() ** 5,
    lambda x: (x.tanh() / 3 + 0.5).logit(0.2),
    lambda x: torch.lerp(x, x.tanh(), x.sigmoid()) + torch.lerp(x, -x, 0.25),
    lambda x: torch.addcdiv(x, x, x.abs() + 1, value=2),
    lambda x: x * torch.logical_xor(x > 0, x.isinf()),
)


def assigned(x, axis, at):
    y = torch.empty_like(x)
    y[...] = x
    y.select(axis, at).mul_(2)
    y.narrow(axis, 0, at + 1)[:, :1] = 0.5
    return y


def masked(x):
    y = x * 2
    y[x > 0.25] = 0.5
    return y


def hidden(x, axis, ids):
    places = (ids[:, :1].long() % x.shape[axis]).view(-1, *[1] * (x.ndim - 1)).expand_as(x).narrow(axis, 0, 1)
    return x.scatter(axis, places, x.narrow(axis, 0, 1).cos())


def bucket(x, edges, kind):
    found = torch.searchsorted(edges, x, side="right") if kind % 3 else torch.bucketize(x, edges, right=kind % 2 == 0)
    return (torch.arange(len(edges) + 1, device=x.device) ** 2).index_select(0, found.flatten()).view_as(x)


def hot(ids):
    return ids.new_zeros(ids.shape[0], 23).scatter(1, ids[:, :2], 1) + F.one_hot(ids[:, -1], 23)


class RandomRanker(RandomModel):
    def normalized(self, *layers):
        for layer in layers:
            for tensor in layer.state_dict().values() if "Norm" in type(layer).__name__ else ():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
        return self.part(nn.Sequential(*layers))

    def make_rare_unary(self, x, y):
        first, second = self.random.choices(UNARY, k=2)
        return lambda x, y, _: second(x) + first(x)

    def make_rare_reduce(self, x, y):
        axis = self.axis(x)
        return self.random.choice(
            (
                lambda x, y, _: x - x.logsumexp(axis, keepdim=True) + (1 - x.sigmoid() / 9).prod(axis, True),
                lambda x, y, _: x * (x + x.sin().flip(axis) * 3).std(axis, correction=0, keepdim=True).square(),
                lambda x, y, _: x / (1 + x.norm(1, axis, True) + x.norm(torch.inf, axis, True)),
                lambda x, y, _: x + sum(torch.var_mean(x, axis, correction=0, keepdim=True)),
                lambda x, y, _: x * (x > 0.3).any(axis, keepdim=True) + (x < 1.3).all(axis, keepdim=True),
            )
        )

    def make_move(self, x, y):
        axis = self.axis(x)
        at, counts = self.random.randrange(x.shape[axis]), [1, *self.random.choices((1, 2), k=x.ndim - 1)]
        moves = [
            lambda x, y, _: F.pad(x, (at % 3, 2), value=0.5),
            lambda x, y, _: x.repeat(*counts),
            lambda x, y, _: x.flip(axis),
            lambda x, y, _: masked(x),
            lambda x, y, sparse: x[torch.arange(x.shape[0]), sparse[0][:, 0].long() % x.shape[1] - 1].unsqueeze(1),
            lambda x, y, _: assigned(x, axis, at),
            lambda x, y, _: F.glu(torch.cat([x, x.cos()], axis), axis),
        ]
        return self.random.choice(moves + [lambda x, y, _: x.triu(at - 2) - x.tril()] * (x.ndim > 2))

    def make_rank(self, x, y):
        axis = self.axis(x)
        count, edges = min(self.small(), x.shape[axis]), self.constant(torch.randn(self.small()).sort().values)
        if x.shape[axis] > 64:
            return lambda x, y, _: x.sort(axis).values
        return self.random.choice(
            (
                lambda x, y, sparse: hidden(x, axis, sparse[0]).topk(count, axis, largest=count % 2 == 0).values,
                lambda x, y, _: x.gather(axis, x.argsort(dim=axis, descending=True, stable=True)).cumsum(axis) / 4,
                lambda x, y, _: x.gather(axis, x.argmax(axis, keepdim=True)) - x.gather(axis, x.min(axis, True)[1]),
                lambda x, y, sparse: bucket(sparse[0] / 8 - 1, edges(), count) / 3,
                lambda x, y, sparse: hot(sparse[0].long()).to(x.dtype),
            )
        )

    def make_experts(self, x, y):
        count, width, sparse = self.small(), self.width(), self.random.random() < 0.5
        depth = x[0].numel()
        experts = [self.normalized(nn.Linear(depth, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(count)]
        gate = self.part(nn.Linear(self.slots, count))
        join = self.random.choice((lambda e, g: (torch.stack(e, 1) * g).sum(1), lambda e, g: torch.stack(e, 2) @ g))

        def layer(x, y, given):
            scores = gate(given[0].sin().to(x.dtype))
            if sparse:
                best, where = scores.max(1, keepdim=True)
                scores = torch.full_like(scores, -3).scatter(1, where, best)
            return join([expert(x.flatten(1)) for expert in experts], scores.softmax(1).unsqueeze(2))

        return layer

    def make_pairs(self, x, y):
        if x.ndim != 3 or not 2 < x.shape[1] < 8:
            return None
        pairs, kind = list(combinations(range(x.shape[1]), 2)), self.random.randrange(3)
        layers = [self.part(nn.Linear(x.shape[2], x.shape[2], bias=n % 3 == 1)) for n in range(len(pairs))]

        def layer(x, y, _):
            fields = x.split(1, 1)
            lefts = (fields[i] if kind == 2 else layers[i if kind else n](fields[i]) for n, (i, _) in enumerate(pairs))
            return torch.cat([left * fields[j] for left, (_, j) in zip(lefts, pairs, strict=True)], 1)

        return layer

    def make_history(self, x, y):
        if x.ndim != 3:
            return None
        score = self.part(nn.Linear(4 * x.shape[2], self.small()))

        def layer(x, y, _):
            target = x[:, :1].tanh().expand_as(x)
            return score(torch.cat([target, x, target - x, target * x], -1)).softmax(1).mT @ x

        return layer

    def make_attention(self, x, y):
        if x.ndim != 3 or x.shape[1] > 65:
            return None
        heads = self.random.choice([n for n in (1, 2, 3, 4) if x.shape[2] % n == 0])
        attention = self.part(nn.MultiheadAttention(x.shape[2], heads, batch_first=True))
        last = self.random.choice((slice(None), slice(-1, None), 0))

        def by_heads(x, y, _):
            split = x.unflatten(2, (heads, -1)).transpose(1, 2).contiguous()
            return F.scaled_dot_product_attention(split, split.cos(), split, is_causal=True)

        def whole(x, y, sparse):
            padding = F.pad(sparse[0][:, :1] < torch.arange(1, x.shape[1], device=x.device), (1, 0))
            return (attention(x, x, x.tanh(), padding, need_weights=heads == 2)[0] + x)[:, last]

        return self.random.choice((by_heads, whole, whole))

    def make_convolution(self, x, y):
        if x.ndim < 3:
            return None
        kinds, width = ((nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d))[x.ndim - 3], self.width()
        kernel, stride, dilation = (self.random.choices((1, 1, 2, 3), k=x.ndim - 2) for _ in range(3))
        padding = [
            (k - 1) * d // 2 + 1 if (k - 1) * d >= n else self.random.randrange(k)
            for k, d, n in zip(kernel, dilation, x.shape[2:], strict=True)
        ]
        width, groups = self.random.choice(((width, 1), (width, 1), (x.shape[1], x.shape[1])))
        convolution = kinds[0](x.shape[1], width, kernel, stride, padding, dilation, groups)
        layer = self.normalized(convolution, kinds[1](width))
        return (lambda x, y, _: layer(x)) if layer.eval()(x)[0].numel() <= 2000 and x[0].numel() <= 2000 else None

    def make_window(self, x, y):
        if x.ndim != 3 or x.shape[2] < 3:
            return None
        extent, stride = self.random.choice((2, 3)), self.random.choice((1, 2, 3))
        return self.random.choice(
            (
                lambda x, y, _: F.max_pool1d(x, extent, stride, 1),
                lambda x, y, _: F.avg_pool1d(x, extent, stride, stride % 2),
                lambda x, y, _: F.adaptive_max_pool1d(x, 1),
                lambda x, y, _: x.unfold(2, extent, stride) * 2,
            )
        )

    def make_recurrence(self, x, y):
        if x.ndim != 3 or x.shape[1] > 3:
            return None
        kind, both = self.random.choice((nn.LSTM, nn.GRU)), self.random.random() < 0.3
        cell = self.part(kind(x.shape[2], self.small(), batch_first=True, bidirectional=both))
        return lambda x, y, _: cell(x)[0]

    def make_contraction(self, x, y):
        if x.ndim != 3:
            return None
        weight = self.constant(torch.randn(x.shape[1], x.shape[2], self.small()) / x[0].numel() ** 0.5)
        return self.random.choice(
            (
                lambda x, y, _: torch.tensordot(x, weight(), 2),
                lambda x, y, _: torch.tensordot(x, weight()[:, 0], ([1], [0])),
                lambda x, y, _: torch.einsum("bfk,fkn->bfn", x, weight()),
                lambda x, y, _: torch.einsum("bfk,kn,bgk->bfgn", x[:, :3], weight()[0], x[:, :2]),
                lambda x, y, _: torch.baddbmm(x[..., :1], x, x.mT.tanh(), beta=0.5, alpha=0.1),
            )
        )
