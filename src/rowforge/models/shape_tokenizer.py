"""A tokenizer of 3D shapes, and the adapter that feeds its codes to a language model beside a text.

The tokenizer's parameters are named as in the checkpoints of Roblox's Cube v0.1, whose encoder has this architecture.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rowforge.models.stand_ins import seeded

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Config:
    points: int = 8192
    frequencies: int = 128
    tokens: int = 512
    width: int = 768
    heads: int = 12
    blocks: int = 13
    cross_blocks: tuple[int, ...] = (0, 2, 4, 8)  # These attend to the points, and the rest to the queries.
    codes: int = 16384
    code_width: int = 32
    vocabulary: int = 92553
    text_width: int = 2048
    pad_id: int = 2
    noise: float = 1.5
    dropout: float = 0.1
    text_length: int = 128
    batch: int = 16


PRESETS = {
    "dump": Config(),
    "small": Config(
        points=256,
        frequencies=8,
        tokens=16,
        width=64,
        heads=4,
        blocks=4,
        cross_blocks=(0, 2),
        codes=256,
        code_width=8,
        vocabulary=100,
        text_width=32,
        text_length=12,
        batch=4,
    ),
}


def normalize(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From three of [batch, length, heads, head width] to [batch, length, width]."""
    heads = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return heads.transpose(1, 2).flatten(2)


class FourierEncoding(nn.Module):
    """Each coordinate modulates the frequency of one set of waves, and the phase of another."""

    carrier: Tensor

    def __init__(self, frequencies: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(4 * torch.randn(3, frequencies))
        t = torch.linspace(0, 1, frequencies)
        self.register_buffer("carrier", 2 * math.pi * (16 ** (1 - t) + t), persistent=False)

    def forward(self, xyz: Tensor) -> Tensor:
        frequency = (xyz.unsqueeze(-1) * self.weight).flatten(2)
        phase = (xyz.unsqueeze(-1) * (math.pi / 2) + self.carrier).flatten(2)
        return torch.cat([xyz, frequency.cos() + phase.cos(), frequency.sin() + phase.sin()], dim=-1)


class PointMLP(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.in_layer, self.out_layer = nn.Linear(features, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out_layer(F.silu(self.in_layer(x)))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = (heads, width // heads)
        self.c_q, self.c_k, self.c_v, self.c_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, points: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, self.heads) for part in (self.c_q(x), self.c_k(points), self.c_v(points)))
        return self.c_proj(attend(q, k, v))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = (heads, width // heads)
        self.c_qk, self.c_v = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(width // heads, 1e-5), nn.RMSNorm(width // heads, 1e-5)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, points: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, self.heads) for part in (*self.c_qk(x).chunk(2, dim=-1), self.c_v(x)))
        # Under autocast the norms still run at their weights' precision.
        q, k = self.q_norm(q.type_as(self.q_norm.weight)), self.k_norm(k.type_as(self.k_norm.weight))
        return self.c_proj(attend(q, k, v))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: Config, cross: bool) -> None:
        super().__init__()
        self.attn = (CrossAttention if cross else SelfAttention)(config.width, config.heads)
        self.mlp = FeedForward(config.width)

    def forward(self, x: Tensor, points: Tensor) -> Tensor:
        x = x + self.attn(normalize(x), points)
        return x + self.mlp(normalize(x))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedder = FourierEncoding(config.frequencies)
        self.query = nn.Parameter(torch.randn(config.tokens + 1, config.width))
        self.feat_in = PointMLP(6 * config.frequencies + 6, config.width)
        self.blocks = nn.ModuleList(Block(config, depth in config.cross_blocks) for depth in range(config.blocks))
        self.ln_f = nn.LayerNorm(config.width, eps=1e-6)

    def forward(self, points: Tensor) -> Tensor:
        points = normalize(self.feat_in(torch.cat([self.embedder(points[..., :3]), points[..., 3:]], dim=-1)))
        x = self.query.expand(points.shape[0], -1, -1)
        for block in self.blocks:
            x = block(x, points)
        return self.ln_f(x)[:, 1:]  # The first query summarizes the shape, and gives no token.


class Quantizer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_in = nn.Linear(config.width, config.code_width)
        self.norm = nn.RMSNorm(config.code_width, 1e-5)
        self.codebook = nn.Embedding(config.codes, config.code_width)
        self.cb_weight = nn.Parameter(torch.ones(config.code_width))
        self.cb_bias = nn.Parameter(torch.zeros(config.code_width))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        # In bf16, neighbouring codes would tie.
        with torch.autocast(latents.device.type, enabled=False):
            z = self.norm(self.c_in(latents.type_as(self.c_in.weight)))
            codes = self.norm(self.codebook.weight * self.cb_weight + self.cb_bias)
            # The squared distance, less |z|², which is the same for every code.
            tokens = F.linear(z, -2 * codes, codes.square().sum(-1)).argmin(-1)
        return tokens, F.embedding(tokens, codes)


class Tokenizer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.bottleneck = nn.ModuleDict({"block": Quantizer(config)})

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, points, 6], positions then normals, to [batch, tokens] and the code that each token names."""
        return self.bottleneck["block"](self.encoder(points))


class Adapter(nn.Module):
    """Lays out a language model's input: the text, a start vector, the shape's projected codes, an end vector."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.text_width
        self.text = nn.Embedding(config.vocabulary, width, padding_idx=config.pad_id)
        self.projector = nn.Sequential(nn.Linear(config.code_width, width), nn.GELU(), nn.Linear(width, width))
        self.positions = nn.Parameter(0.02 * torch.randn(config.tokens, width))
        self.start, self.end = (nn.Parameter(0.02 * torch.randn(1, 1, width)) for _ in range(2))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, codes: Tensor, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        batch, slots = codes.shape[0], codes.shape[1] + 2
        shape = self.start.expand(batch, 1, -1), self.projector(codes) + self.positions, self.end.expand(batch, 1, -1)
        x = torch.cat([self.text(input_ids), *shape], dim=1)
        if self.training:
            bound = self.config.noise / math.sqrt(x.shape[1] * x.shape[2])
            x = x + torch.empty_like(x).uniform_(-bound, bound)
        positions = (attention_mask.cumsum(-1) - 1).masked_fill(attention_mask == 0, 1)
        labels = input_ids.masked_fill(input_ids == self.config.pad_id, IGNORED_LABEL)
        return {
            "inputs_embeds": self.dropout(x),
            "position_ids": F.pad(positions, (0, slots), value=0),
            "attention_mask": F.pad(attention_mask, (0, slots), value=1),
            "labels": F.pad(labels[:, 1:], (0, 1), value=self.config.pad_id),
        }


class ShapeAndText(nn.Module):
    """The frozen tokenizer under its trainable adapter."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.bos, self.eos = config.codes, config.codes + 1
        self.tokenizer = Tokenizer(config).requires_grad_(False)
        self.adapter = Adapter(config)

    def forward(self, points: Tensor, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        tokens, codes = self.tokenizer(points)
        shape_ids = F.pad(F.pad(tokens, (1, 0), value=self.bos), (0, 1), value=self.eos)
        return self.adapter(codes, input_ids, attention_mask) | {"shape_ids": shape_ids, "codes": codes}


@torch.no_grad()
def enliven(tokenizer: Tokenizer) -> Tokenizer:
    """Scales PyTorch's initial weights until the tokens depend on the shape, and not on the queries alone."""
    for module in tokenizer.modules():
        if isinstance(module, nn.Linear):
            module.weight *= math.sqrt(3)  # To unit gain.
        if isinstance(module, CrossAttention):
            module.c_q.weight *= 3  # Flatter attention averages thousands of points into a constant.
    return tokenizer


def build(config: Config, seed: int = 0) -> ShapeAndText:
    with seeded(seed):
        model = ShapeAndText(config).eval()
    enliven(model.tokenizer)
    return model


def example_inputs(config: Config, batch: int | None = None, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Points on random ellipsoids, and texts of random lengths, padded on the right."""
    batch = config.batch if batch is None else batch
    with seeded(seed):
        directions = F.normalize(torch.randn(batch, config.points, 3), dim=-1)
        radii = torch.empty(batch, 1, 3).uniform_(0.2, 0.96)
        input_ids = torch.randint(config.vocabulary - 1, (batch, config.text_length))
        lengths = torch.randint(config.text_length // 2, config.text_length + 1, (batch, 1))
    points = torch.cat([directions * radii, F.normalize(directions / radii, dim=-1)], dim=-1)
    mask = torch.arange(config.text_length) < lengths
    return points, torch.where(mask, input_ids + (input_ids >= config.pad_id), config.pad_id), mask.long()
