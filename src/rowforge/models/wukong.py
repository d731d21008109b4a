"""Wukong (arXiv 2403.02545) with request sharing: stacked factorization machines over user and ad embeddings.

Every value is a `Pair`. The user half has one row a request and never sees an ad, so its work is done once however
many ads the request ranks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rowforge.models.stand_ins import seeded

Sizes = tuple[int, int]  # On the user's side, and on the ads'.


@dataclass(frozen=True)
class LayerConfig:
    rank: int
    v_hidden: int
    mlp: tuple[int, ...]
    # Numbers of embeddings. The last layer makes none.
    made: int = 0  # By the MLP,
    residual: int = 0  # then compressed to this many, and added to a compression of the input.
    kept: int = 0  # A second compression of the input, passed on beside them.


@dataclass(frozen=True)
class Config:
    embeddings: Sizes = (759, 523)
    width: int = 128
    dense_features: int = 2048
    extra_features: Sizes = (168, 228)  # Projected to `dense_features` more.
    layers: tuple[LayerConfig, ...] = (
        LayerConfig(16, 256, (4608, 2304, 4608, 1536, 4608), made=48, residual=96, kept=96),
        LayerConfig(40, 512, (2304, 1152, 2304, 960, 2304), made=48, residual=96, kept=64),
        LayerConfig(40, 512, (4608, 2304, 4608, 1536, 4608), made=48, residual=96, kept=64),
        LayerConfig(40, 512, (3840, 1920, 3840, 1280, 3840)),
    )
    batch: int = 4096
    ads_per_user: int = 1


PRESETS = {
    "dump": Config(),
    "requests": Config(ads_per_user=32),
    "request": Config(batch=1024, ads_per_user=1024),
    "small": Config(
        embeddings=(11, 7),
        width=16,
        dense_features=24,
        extra_features=(5, 9),
        layers=(
            LayerConfig(4, 16, (64, 32, 64, 24, 64), made=3, residual=6, kept=4),
            LayerConfig(5, 16, (48, 24, 48, 16, 48)),
        ),
        batch=64,
        ads_per_user=8,
    ),
}


class Pair(NamedTuple):
    user: Tensor
    ads: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(function(self.user), function(self.ads))

    def plus(self, other: "Pair") -> "Pair":
        return Pair(self.user + other.user, self.ads + other.ads)

    def beside(self, other: "Pair") -> "Pair":
        return Pair(torch.cat([self.user, other.user], dim=1), torch.cat([self.ads, other.ads], dim=1))


def for_each_ad(user: Tensor, ads_to_user: Tensor | None) -> Tensor:
    return user if ads_to_user is None else user.index_select(0, ads_to_user)


class Norm(nn.Module):
    def __init__(self, user: int, ads: int) -> None:
        super().__init__()
        eps = torch.finfo(torch.float32).eps  # Stated, since the default changes with the dtype.
        self.user, self.ads = nn.RMSNorm(user, eps), nn.RMSNorm(ads, eps)

    def forward(self, x: Pair) -> Pair:
        return Pair(self.user(x.user), self.ads(x.ads))


class SharedLinear(nn.Module):
    """Maps axis 1: the features of [rows, features], or the embeddings of [rows, embeddings, width].

    The user is mapped to twice the size. One half stays with the user, and the other is added to each of its ads.
    """

    def __init__(self, fan_in: Sizes, fan_out: int, gain: float = 1.0) -> None:
        super().__init__()
        self.fan_out = fan_out
        user, ads = (gain * math.sqrt(3 / size) for size in fan_in)
        self.user = nn.Parameter(torch.empty(2 * fan_out, fan_in[0]).uniform_(-user, user))
        self.ads = nn.Parameter(torch.empty(fan_out, fan_in[1]).uniform_(-ads, ads))

    def forward(self, x: Pair, ads_to_user: Tensor | None) -> Pair:
        if x.ads.dim() == 2:
            user, ads = F.linear(x.user, self.user), F.linear(x.ads, self.ads)
        else:
            user, ads = self.user @ x.user, self.ads @ x.ads
        return Pair(user[:, : self.fan_out], ads + for_each_ad(user[:, self.fan_out :], ads_to_user))


class MLP(nn.Module):
    """Layers of SiLU(RMSNorm(linear)). The third, the fifth and so on add the output of two layers before."""

    def __init__(self, fan_in: Sizes, widths: Sequence[int]) -> None:
        super().__init__()
        fan_ins = [fan_in, *((width, width) for width in widths[:-1])]
        self.linears = nn.ModuleList(map(SharedLinear, fan_ins, widths))
        self.norms = nn.ModuleList(Norm(width, width) for width in widths)

    def forward(self, x: Pair, ads_to_user: Tensor | None) -> Pair:
        skip = None
        for depth, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            x = linear(x, ads_to_user)
            if depth % 2 == 0 and skip is not None:
                x = x.plus(skip)
            x = norm(x).map(F.silu)
            if depth % 2 == 0:
                skip = x
        return x


class Interaction(nn.Module):
    """A factorization machine, V X Xᵀ with V computed from X, then an MLP over that and the dense features."""

    def __init__(self, embeddings: Sizes, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.v_shape = (layer.rank, sum(embeddings))
        self.compress = SharedLinear(embeddings, layer.rank)
        self.v_mlp = MLP((layer.rank * config.width,) * 2, (layer.v_hidden,) * 2)
        # This gain starts V X Xᵀ at the scale of the dense features, which it would otherwise drown.
        gain = (sum(embeddings) * config.width) ** -0.5
        self.v_out = SharedLinear((layer.v_hidden,) * 2, math.prod(self.v_shape), gain)
        user, ads = (layer.rank * count + 2 * config.dense_features for count in (embeddings[0], sum(embeddings)))
        self.norm = Norm(user, ads)
        self.mlp = MLP((user, ads), layer.mlp)

    def forward(self, x: Pair, dense: Pair, ads_to_user: Tensor | None) -> Pair:
        v = self.compress(x, ads_to_user).map(lambda half: half.flatten(1))
        v = self.v_out(self.v_mlp(v, ads_to_user), ads_to_user).map(lambda half: half.unflatten(1, self.v_shape))
        both = torch.cat([for_each_ad(x.user, ads_to_user), x.ads], dim=1)
        user = v.user[:, :, : x.user.shape[1]] @ x.user @ x.user.transpose(1, 2)
        ads = v.ads @ both @ both.transpose(1, 2)
        return self.mlp(self.norm(Pair(user.flatten(1), ads.flatten(1)).beside(dense)), ads_to_user)


class Reembedding(nn.Module):
    """Makes the next layer's embeddings from this layer's embeddings and their interaction."""

    def __init__(self, embeddings: Sizes, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.made_shape = (layer.made, config.width)
        self.residual = SharedLinear(embeddings, layer.residual)
        self.keep = SharedLinear(embeddings, layer.kept)
        self.make = SharedLinear((layer.mlp[-1],) * 2, math.prod(self.made_shape))
        self.compress = SharedLinear((layer.made,) * 2, layer.residual)
        self.norm = Norm(config.width, config.width)

    def forward(self, x: Pair, hidden: Pair, ads_to_user: Tensor | None) -> Pair:
        made = self.make(hidden, ads_to_user).map(lambda half: half.unflatten(1, self.made_shape))
        made = self.compress(made, ads_to_user).plus(self.residual(x, ads_to_user))
        return self.norm(made.beside(self.keep(x, ads_to_user)))


class Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.project_user, self.project_ads = (nn.Linear(size, config.dense_features) for size in config.extra_features)
        self.embedding_norm = Norm(config.width, config.width)
        self.dense_norm = Norm(2 * config.dense_features, 2 * config.dense_features)
        embeddings = config.embeddings
        self.interactions = nn.ModuleList([Interaction(embeddings, config, config.layers[0])])
        self.reembeddings = nn.ModuleList()
        for layer, following in pairwise(config.layers):
            self.reembeddings.append(Reembedding(embeddings, config, layer))
            embeddings = (layer.residual + layer.kept,) * 2
            self.interactions.append(Interaction(embeddings, config, following))

    def forward(self, x: Pair, dense: Pair, extra: Pair, ads_to_user: Tensor | None) -> tuple[list[Pair], list[Pair]]:
        """Gives the output of each layer's MLP, and the embeddings that enter each layer."""
        dense = self.dense_norm(dense.beside(Pair(self.project_user(extra.user), self.project_ads(extra.ads))))
        embeddings = [self.embedding_norm(x)]
        hidden = [self.interactions[0](embeddings[0], dense, ads_to_user)]
        for depth, reembed in enumerate(self.reembeddings, start=1):
            embeddings.append(reembed(embeddings[-1], hidden[-1], ads_to_user))
            hidden.append(self.interactions[depth](embeddings[-1], dense, ads_to_user))
        return hidden, embeddings


class Wukong(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone = Backbone(config)
        self.head = nn.Linear(2 * config.layers[-1].mlp[-1], 1)

    def forward(
        self,
        user_embeddings: Tensor,
        ad_embeddings: Tensor,
        user_dense: Tensor,
        ad_dense: Tensor,
        user_extra: Tensor,
        ad_extra: Tensor,
        ads_to_user: Tensor | None = None,
    ) -> Tensor:
        """Gives a logit for each ad. `ads_to_user` is each ad's row in the user tensors; without it, its own row."""
        pairs = Pair(user_embeddings, ad_embeddings), Pair(user_dense, ad_dense), Pair(user_extra, ad_extra)
        hidden, _ = self.backbone(*pairs, ads_to_user)
        return self.head(torch.cat([for_each_ad(hidden[-1].user, ads_to_user), hidden[-1].ads], dim=1))


def build(config: Config, seed: int = 0) -> Wukong:
    with seeded(seed):
        return Wukong(config).eval()


def example_inputs(config: Config, batch: int | None = None, seed: int = 0) -> tuple[Tensor, ...]:
    """`batch` counts ads. Each run of `config.ads_per_user` of them has one user."""
    ads = config.batch if batch is None else batch
    rows = (math.ceil(ads / config.ads_per_user), ads)
    with seeded(seed):
        return (
            *(torch.randn(n, count, config.width) for n, count in zip(rows, config.embeddings, strict=True)),
            *(torch.randn(n, config.dense_features) for n in rows),
            *(torch.randn(n, size) for n, size in zip(rows, config.extra_features, strict=True)),
            torch.arange(ads) // config.ads_per_user,
        )
