"""Reads what `bench --json` printed."""

import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowforge.core.errors import BadInput
from rowforge.tools.words import count

_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Run:
    """One table of results: each contender's milliseconds in each round, or why it has none that count."""

    rounds: dict[str, list[float]]
    failures: dict[str, str]


@dataclass(frozen=True)
class Saved:
    setting: dict[str, Any]  # Such as `versions.torch`.
    cases: dict[str, list[Run]]  # A case that was named several times has as many runs.


def read(path: Path) -> Saved:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise BadInput(f"{path}: saved results may hold at most {_MOST_BYTES >> 20} MiB.")
    try:
        return parse(json.loads(data))
    except (ValueError, OverflowError, RecursionError) as error:
        problem = f"{error}"
    except KeyError as error:
        problem = f"it has no field {error}"
    except (TypeError, AttributeError):
        problem = "its fields are laid out otherwise"
    raise BadInput(f"{path} isn't what `rowforge bench --json` prints: {problem}.")


def parse(whole: dict[str, Any]) -> Saved:
    cases = defaultdict(list)
    for case in whole["cases"]:
        cases[_title(case)].append(_run(case))
    parts = ("hardware", "versions", "method")
    return Saved({f"{part}.{key}": x for part in parts for key, x in whole.get(part, {}).items()}, dict(cases))


def _title(case: dict[str, Any]) -> str:
    parts = [
        os.path.normpath(case["source"]),
        case["batch"] and f"batch {int(case['batch'])}",
        count(int(case["threads"]), "thread"),
    ]
    parts += [case["callers"] > 1 and f"{int(case['callers'])} callers"]
    usual = {"preset": "dump", "device": "cpu", "precision": "exact"}
    return ", ".join(
        filter(None, [*parts, *(case.get(key) for key, default in usual.items() if case.get(key) != default)])
    )


def _run(case: dict[str, Any]) -> Run:
    run = Run({}, {})
    for entry in case["contenders"]:
        name = entry["name"] if entry["threads"] == case["threads"] else f"{entry['name']} x{entry['threads']}"
        if entry["status"] != "ok":
            run.failures[name] = ": ".join(filter(None, (entry["status"], entry.get("cause"))))
        elif (rounds := entry["timing"]["rounds_ms"]) and all(0 < ms < math.inf for ms in rounds):
            run.rounds[name] = rounds
        else:
            raise ValueError(f"the times of {name} aren't positive numbers")
    return run
