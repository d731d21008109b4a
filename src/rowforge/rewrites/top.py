"""The best few of very many, as in scoring a whole catalogue."""

import operator

import torch
from torch import Tensor, fx

from rowforge.core.graph import sizes, value
from rowforge.rewrites.rule import Fidelity, Site, optimization
from rowforge.torch_compat import FakeTensor

aten = torch.ops.aten

_GROUP = 32
_FEWEST = 4096  # With fewer, one call to ATen is quicker than several.


def top_of_groups(x: Tensor, peaks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`x.topk(count)`, given the peak of each whole group of a matrix's columns. The best are in the best groups."""
    if isinstance(x, FakeTensor):
        return x.topk(count)
    starts = peaks.topk(count + 1, sorted=False).indices * _GROUP
    rest = torch.arange(peaks.shape[1] * _GROUP, x.shape[1], device="cpu").expand(len(x), -1)
    columns = torch.cat([(starts[..., None] + torch.arange(_GROUP, device="cpu")).flatten(1), rest], 1)
    values, places = x.gather(1, columns).topk(count + 1)
    distinct = (values[:, :-1] > values[:, 1:]).all(1)
    values, indices = values[:, :-1].contiguous(), columns.gather(1, places[:, :-1])
    if not distinct.all():  # ATen has its own order for equals.
        values[~distinct], indices[~distinct] = x[~distinct].topk(count)
    return values, indices


@optimization(Fidelity.EXACT, aten.topk.default)
def top_by_groups(site: Site, x: fx.Node, count: int, dim: int, largest: bool, ordered: bool) -> fx.Node | None:
    shape = sizes(x)
    if len(shape) != 2 or dim % 2 != 1 or not (largest and ordered) or value(x).dtype is not torch.float32:
        return None
    if (
        not all(isinstance(n, int) for n in (count, shape[1]))
        or shape[1] < max(_FEWEST, 8 * _GROUP * count)
        or not count
    ):
        return None
    groups = shape[1] // _GROUP
    whole = site.reshape(site.call(aten.slice.Tensor, x, 1, 0, groups * _GROUP), (shape[0], groups, _GROUP))
    found = site.call(top_of_groups, x, site.call(aten.amax.default, whole, [2]), count)
    return site.call(operator.getitem, found, site.index)
