"""Small matrix products within a row, laid out so that they run as tiles of multiply-adds."""

import math

from rowforge.rows.builder import Value
from rowforge.rows.ir import View

_LANES = 8  # Typically. It only steers choices between layouts.
_FEWEST_LANES = 4
_WORTH_PACKING = 256  # Columns. With fewer, gathering a turned source takes too much of a packed product's time.


def dots(left: Value, right: Value) -> Value:
    """[..., m, k] and [..., n, k] to [..., m, n]."""
    left, right = left.stored(), right.stored()
    if is_turned(left) and not (is_turned(right) and _filled(right) >= _filled(left)):
        return _dots(right, left).moved(lambda x: x.mT)
    if not is_turned(right) and _pays_to_turn(left, right):
        right = right.builder.load(right.moved(lambda x: x.mT).copied()).moved(lambda x: x.mT)
    return _dots(left, right)


def is_turned(x: Value) -> bool:
    """Whether neighbours in memory belong to different sums, so that a vector holds several sums."""
    if not isinstance(x.expr, View) or len(x.shape) < 2:
        return False
    return x.expr.strides[-2] == 1 and x.shape[-2] >= _FEWEST_LANES


def is_better_unpacked(source: Value, columns: int) -> bool:
    return is_turned(source) and source.shape[-1] > 1 and source.shape[-2] >= _LANES and columns < _WORTH_PACKING


def _filled(x: Value) -> float:
    return x.shape[-2] / math.ceil(x.shape[-2] / _LANES)


def _pays_to_turn(left: Value, right: Value) -> bool:
    """Otherwise each sum ends by adding across a vector. The figures are cycles."""
    (m, k), n = left.shape[-2:], right.shape[-2]
    m = max(m, math.prod(left.shape[:-1]) // math.prod(right.shape[:-2]))
    across = m * n * (math.ceil(k / _LANES) * 0.6 + 3)
    return isinstance(right.expr, View) and 1.2 * n * k + m * math.ceil(n / _LANES) * k * 0.6 < across


def _dots(left: Value, right: Value) -> Value:
    terms = left.moved(lambda x: x.unsqueeze(-2)) * right.moved(lambda x: x.unsqueeze(-3))
    return terms.reduce("add", [len(terms.shape) - 1]).moved(lambda x: x.squeeze(-1))
