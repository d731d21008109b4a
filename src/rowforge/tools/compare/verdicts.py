"""Decides, for each case, whether rowforge got slower or the machine did."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from rowforge.core.errors import BadInput
from rowforge.tools.compare.intervals import Ratio, Series, centre, ratio
from rowforge.tools.compare.saved import Run, Saved

DRIFT = 0.0125  # Of one contender from run to run, apart from what the machine does to all of them.
_RISK = 0.025  # Of calling unchanged code a regression, over all cases together.
_NOTICEABLE = 1.02
_VAGUE = 1.1
_UNCONTROLLED = 2.5  # Without eager, the machine's own drift counts too.
_OURS = ("rowforge", "backend-frozen", "backend-live")

Verdict = Literal["regression", "improvement", "unchanged", "machine", "eager moved", "too noisy", "broken"]


@dataclass(frozen=True)
class Change:
    case: str
    contender: str
    verdict: Verdict
    reason: str
    old_ms: float | None = None
    new_ms: float | None = None
    time: Ratio | None = None
    eager: Ratio | None = None
    relative: Ratio | None = None  # Of our time over eager's in the same round.


@dataclass(frozen=True)
class Comparison:
    passed: bool
    changes: list[Change]
    setting: dict[str, list[Any]]  # Versions, hardware and method that differ: the old, then the new.
    notes: list[str]


def compare(old: Saved, new: Saved, drift: float = DRIFT) -> Comparison:
    cases = [case for case in new.cases if case in old.cases]
    if not cases:
        held = ("; ".join(list(saved.cases)[:4]) or "none" for saved in (old, new))
        raise BadInput("The results have no case in common. The old: {}. The new: {}.".format(*held))
    pairs = [
        (case, name)
        for case in cases
        for name in _OURS
        if _entered(old.cases[case], name) and _entered(new.cases[case], name)
    ]
    if not pairs:
        raise BadInput(f"The results have none of {', '.join(_OURS)} in common.")
    changes = [_change(case, name, old.cases[case], new.cases[case], drift, _RISK / len(pairs)) for case, name in pairs]
    keys = sorted(old.setting | new.setting)
    setting = {
        key: [old.setting.get(key), new.setting.get(key)]
        for key in keys
        if old.setting.get(key) != new.setting.get(key)
    }
    notes = [
        f"Only the {age} results have {case}."
        for age, saved in (("old", old), ("new", new))
        for case in saved.cases
        if case not in cases
    ]
    if "versions.torch" in setting or "hardware.cpu" in setting or "hardware.gpu" in setting:
        notes.append("PyTorch or the processor changed, which can move eager and rowforge by different amounts.")
    return Comparison(all(x.verdict not in ("regression", "broken") for x in changes), changes, setting, notes)


def _entered(runs: list[Run], name: str) -> bool:
    return any(name in run.rounds or name in run.failures for run in runs)


def _series(runs: list[Run], name: str) -> list[Series]:
    return [list(map(math.log, run.rounds[name])) for run in runs if name in run.rounds]


def _over_eager(runs: list[Run], name: str) -> list[Series]:
    """Round by round, unless eager was so slow that it was given fewer."""
    both = [(run.rounds[name], run.rounds["eager"]) for run in runs if name in run.rounds and "eager" in run.rounds]
    return [[math.log(ms / eager[min(at, len(eager) - 1)]) for at, ms in enumerate(ours)] for ours, eager in both]


def _change(case: str, name: str, old: list[Run], new: list[Run], drift: float, risk: float) -> Change:
    if failure := next((run.failures[name] for run in new if name in run.failures), None):
        return Change(case, name, "broken", f"it is now {failure}")
    ours = _series(old, name), _series(new, name)
    if not ours[0]:
        return Change(case, name, "improvement", "it had no right result before")
    old_ms, new_ms = (math.exp(centre(runs)) for runs in ours)
    paired = _over_eager(old, name), _over_eager(new, name)
    if not all(paired):
        time = ratio(*ours, _UNCONTROLLED * drift, risk)
        verdict: Verdict = "regression" if time.low > 1 else "improvement" if time.high < 1 else "unchanged"
        return Change(
            case, name, verdict, "eager wasn't timed in both, so the machine isn't ruled out", old_ms, new_ms, time
        )
    time, eager = ratio(*ours, drift, risk), ratio(_series(old, "eager"), _series(new, "eager"), drift, risk)
    relative = ratio(*paired, math.sqrt(2) * drift, risk)
    return Change(case, name, *_verdict(time, eager, relative), old_ms, new_ms, time, eager, relative)


def _verdict(time: Ratio, eager: Ratio, relative: Ratio) -> tuple[Verdict, str]:
    if relative.low > 1 and time.ratio > _NOTICEABLE:
        return "regression", "slower, by more than eager" if eager.low > 1 else "slower, and eager isn't"
    if relative.high < 1 and time.ratio < 1 / _NOTICEABLE:
        return "improvement", "faster, by more than eager" if eager.high < 1 else "faster, and eager isn't"
    if relative.low > 1 or relative.high < 1:
        return "eager moved", f"eager is {'slower' if eager.ratio > 1 else 'faster'}, and rowforge didn't follow it"
    if (time.low > 1 and eager.low > 1) or (time.high < 1 and eager.high < 1):
        return "machine", f"{'slower' if time.ratio > 1 else 'faster'}, but so is eager"
    if relative.high / relative.ratio > _VAGUE:
        return "too noisy", f"it may be up to {relative.high - 1:.0%} slower against eager. Run bench for longer"
    return "unchanged", f"a slowdown of more than {relative.high - 1:.0%} against eager is ruled out"
