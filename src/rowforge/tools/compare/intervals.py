"""The ratio of two times, with an interval that covers the drift between runs as well as the noise within each.

Times are taken as logarithms. A run's rounds share one process, with one layout of its memory, and one minute of the
machine's life. So however well they agree, they don't show how far the next run will lie: that is the drift.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_FAR, _NEAR = 5, 0.03  # A round is spoiled if it lies this many median deviations out, and at least this far.
_PRIOR_RUNS = 2  # How many runs' worth of evidence the assumed drift counts for.
_UNKNOWN_NOISE = 0.05  # Of a run with a single round.

Series = Sequence[float]


@dataclass(frozen=True)
class Ratio:
    """New over old, so above 1 is slower."""

    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class _Estimate:
    mean: float
    variance: float
    freedom: int


def centre(runs: Sequence[Series]) -> float:
    return statistics.fmean(_estimate(rounds).mean for rounds in runs)


def ratio(old: Sequence[Series], new: Sequence[Series], drift: float, risk: float) -> Ratio:
    """Each side is a list of runs. `drift` is the standard deviation assumed of a run, and `risk` is for one tail."""
    sides = [[_estimate(rounds) for rounds in runs] for runs in (old, new)]
    within = sum(run.variance / len(side) ** 2 for side in sides for run in side)
    # Repeated runs measure the drift: it is their scatter, less what their own noise accounts for.
    repeats = sum(len(side) - 1 for side in sides)
    scatter = sum((len(side) - 1) * _unexplained(side) for side in sides if len(side) > 1)
    between = (
        (_PRIOR_RUNS * drift**2 + max(scatter, 0)) / (_PRIOR_RUNS + repeats) * sum(1 / len(side) for side in sides)
    )
    z = statistics.NormalDist().inv_cdf(1 - risk)
    noise = _student(z, sum(run.freedom for side in sides for run in side)) ** 2 * within
    reach = math.sqrt(noise + (_student(z, _PRIOR_RUNS + repeats) if repeats else z) ** 2 * between)
    shift = centre(new) - centre(old)
    return Ratio(*map(math.exp, (shift, shift - reach, shift + reach)))


def _unexplained(side: list[_Estimate]) -> float:
    return statistics.variance(run.mean for run in side) - statistics.fmean(run.variance for run in side)


def _estimate(rounds: Series) -> _Estimate:
    """The mean of the rounds, less those that another program's burst spoiled."""
    if len(rounds) < 2:
        return _Estimate(rounds[0], _UNKNOWN_NOISE**2, 10)
    middle = statistics.median(rounds)
    reach = max(_FAR * statistics.median(abs(x - middle) for x in rounds), _NEAR) if len(rounds) > 4 else math.inf
    kept = [x for x in rounds if abs(x - middle) <= reach]
    return _Estimate(statistics.fmean(kept), statistics.variance(kept) / len(kept), len(kept) - 1)


def _student(z: float, freedom: int) -> float:
    """The quantile of Student's t that matches a normal one, by Fisher's expansion."""
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
