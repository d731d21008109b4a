"""rowforge's own operators, each defined in plain PyTorch so that a graph runs eagerly after every pass."""

from torch import Tensor
from torch.nn import functional


def bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    padding: int | None,
    closed: bool,
) -> Tensor:
    """Pools rows of `table`. Without `offsets` a bag is the last axis of `ids`; `closed` offsets end with the total."""
    if offsets is not None:
        return functional.embedding_bag(
            ids, table, offsets, mode=mode, per_sample_weights=weights, include_last_offset=closed, padding_idx=padding
        )
    weights = None if weights is None else weights.reshape(-1, ids.shape[-1])
    pooled = functional.embedding_bag(
        ids.reshape(-1, ids.shape[-1]), table, mode=mode, per_sample_weights=weights, padding_idx=padding
    )
    return pooled.reshape(*ids.shape[:-1], table.shape[1])
