"""The three rankers at sizes for training on a table. Each takes plain tensors, and gives a logit a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from rowforge.models import dcn, dlrm, wukong
from rowforge.models.layers import mlp
from rowforge.models.stand_ins import ragged_offsets, seeded


@dataclass(frozen=True)
class Field:
    """A dense matrix of `size` columns; or one id a row, or a bag of them (ids, then offsets), of a table that size."""

    kind: str  # "dense", "id" or "bag".
    size: int
    shared: bool = False  # It belongs to the request.


class Ranker(nn.Module):
    network: nn.Module

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.tables = nn.ModuleList()
        for field in self.fields:
            if field.kind != "dense":
                # Near zero, so that an id says little until there is evidence about it.
                table = torch.empty(field.size, width).uniform_(-0.01, 0.01)
                if field.kind == "id":
                    self.tables.append(nn.Embedding.from_pretrained(table, freeze=False))
                else:
                    self.tables.append(nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="mean"))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.score(*self.look_up(inputs)).squeeze(1)

    def look_up(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The dense matrices, and a vector from each table."""
        remaining, tables = iter(inputs), iter(self.tables)
        dense, vectors = [], []
        for field in self.fields:
            if field.kind == "dense":
                dense.append(next(remaining))
            elif field.kind == "id":
                vectors.append(next(tables)(next(remaining)))
            else:
                vectors.append(next(tables)(next(remaining), next(remaining)))
        return dense, vectors

    @torch.no_grad()
    def start_at(self, logit: float) -> None:
        """Sets the last bias, so that training needn't first learn how rare clicks are."""
        [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)][-1].bias.fill_(logit)

    def score(self, dense: list[Tensor], vectors: list[Tensor]) -> Tensor:
        raise NotImplementedError


def example_inputs(fields: Sequence[Field], batch: int = 199, seed: int = 0) -> tuple[Tensor, ...]:
    inputs: list[Tensor] = []
    with seeded(seed):
        for field in fields:
            if field.kind == "dense":
                inputs.append(torch.randn(batch, field.size))
            elif field.kind == "id":
                inputs.append(torch.randint(field.size, (batch,)))
            else:
                inputs += torch.randint(field.size, (4 * batch,)), ragged_offsets(batch, 4)
    return tuple(inputs)


def dense_width(fields: Sequence[Field]) -> int:
    return max(1, sum(field.size for field in fields if field.kind == "dense"))


def side_by_side(dense: list[Tensor], like: Tensor) -> Tensor:
    """Without dense features, a column of ones stands in."""
    return torch.cat(dense, dim=1) if dense else like.new_ones(like.shape[0], 1)


class DLRMRanker(Ranker):
    network: dlrm.DLRM

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__(fields, width)
        none = (1,) * len(self.tables)
        config = dlrm.Config(dense_width(fields), none, none, width, bottom=(64,), top=(128, 64), final_relu=False)
        self.network = dlrm.DLRM(config)
        del self.network.bags
        # Added to each table's vectors, so that a dot product also carries what one id says by itself.
        self.centres = nn.Parameter(torch.randn(len(self.tables), width) * width**-0.5)

    def score(self, dense: list[Tensor], vectors: list[Tensor]) -> Tensor:
        x = self.network.bottom(side_by_side(dense, vectors[0]))
        return self.network.interact(x, [vector + self.centres[k] for k, vector in enumerate(vectors)])


class DCNRanker(Ranker):
    network: dcn.DCN

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__(fields, width)
        none = (1,) * len(self.tables)
        config = dcn.Config(dense_width(fields), none, none, width, bottom=(64,), rank=2 * width, top=(128, 64))
        self.network = dcn.DCN(config)
        del self.network.bags

    def score(self, dense: list[Tensor], vectors: list[Tensor]) -> Tensor:
        return cast(Tensor, self.network.interact(self.network.bottom(side_by_side(dense, vectors[0])), vectors))


class WukongRanker(Ranker):
    """On each side, the dense columns make one more embedding, and all its features together are the extra ones."""

    def __init__(self, fields: Sequence[Field], width: int) -> None:
        super().__init__(fields, width)
        sides = [[field for field in fields if field.shared == shared] for shared in (True, False)]
        user, ads = (sum(field.kind != "dense" for field in side) for side in sides)
        numbers = [dense_width(side) for side in sides]
        rank = min(max((user + ads) // 3, 4), 8)
        layers = [wukong.LayerConfig(rank, 16, (16 * rank,))]
        if user + ads > 3:  # Each layer doubles the order of the interactions, which few features have no use for.
            layers.insert(0, replace(layers[0], made=rank, residual=rank, kept=rank))
        extra = numbers[0] + user * width, numbers[1] + ads * width
        self.network = wukong.Wukong(wukong.Config((1 + user, 1 + ads), width, width, extra, tuple(layers)))
        self.embed_dense = nn.ModuleList(mlp((size, 64, width), final_relu=False) for size in numbers)
        # Small: at the size of the embeddings, their constant products would drown the interactions.
        self.centres = nn.ParameterList(torch.randn(1 + count, width) * 0.1 for count in (user, ads))

    def score(self, dense: list[Tensor], vectors: list[Tensor]) -> Tensor:
        dense_fields = [field for field in self.fields if field.kind == "dense"]
        sparse_fields = [field for field in self.fields if field.kind != "dense"]
        embeddings, embedded, extra = [], [], []
        for side, shared in enumerate((True, False)):
            own = [vector for vector, field in zip(vectors, sparse_fields, strict=True) if field.shared == shared]
            matrices = [matrix for matrix, field in zip(dense, dense_fields, strict=True) if field.shared == shared]
            numbers = side_by_side(matrices, (own or vectors)[0])
            embedded.append(self.embed_dense[side](numbers))
            embeddings.append(torch.stack([embedded[-1], *own], dim=1) + self.centres[side])
            extra.append(torch.cat([numbers, *own], dim=1))
        return self.network(*embeddings, *embedded, *extra)


RANKERS: dict[str, type[Ranker]] = {"dlrm": DLRMRanker, "dcn": DCNRanker, "wukong": WukongRanker}
