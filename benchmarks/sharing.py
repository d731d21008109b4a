"""One request of many candidates: `shared=` against frozen Inductor, which gets the request on every row.

python benchmarks/sharing.py [MODEL...] [--rows 512] [--threads 2] [--device cuda]
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import rechub
import torch

import rowforge
from rowforge.core.accuracy import Reference
from rowforge.tools.bench.contenders import use_inductor
from rowforge.tools.footprint import keep_freed_memory
from rowforge.tools.timing import Callers, Timing, synchronized

MODELS = ["deepfm", "wide_and_deep", "dcn_v2", "dcn_v2_full_rank", "fibinet", "din", "bst", "mmoe", "ple"]
REQUESTS = 64
ROUNDS = 7


def shared_among(names: list[str]) -> list[str]:
    """Three quarters of the features, spread evenly. Histories are the user's; the ids that attend to them are not."""
    own = ["sparse0", "sparse1"]
    others = [name for name in names if name not in own and not name.startswith("history")]
    count = round(len(names) / 4) - len(own)
    own += [others[k * len(others) // count] for k in range(count)]
    return [name for name in names if name not in own]


def measure(name: str, rows: int, device: torch.device, seconds: float) -> dict[str, float]:
    torch.manual_seed(0)
    model, draw = getattr(rechub, name)()
    model.requires_grad_(False).to(device)
    drawn = [{key: x.to(device) for key, x in draw(rows)[0].items()} for _ in range(REQUESTS)]
    shared = shared_among(list(drawn[0]))
    once = [({key: x[:1] if key in shared else x for key, x in each.items()},) for each in drawn]
    repeated = [({key: x.expand(rows, *x.shape[1:]).contiguous() for key, x in each.items()},) for (each,) in once]
    torch.compiler.reset()
    contenders: dict[str, tuple[Callable[..., Any], list[Any]]] = {
        "shared": (rowforge.compile(model, repeated[0], shared=shared), once),
        "unshared": (rowforge.compile(model, repeated[0]), repeated),
        "inductor": (
            torch.compile(model, dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None),
            repeated,
        ),
    }
    reference, callers = Reference(model, repeated[:2]), Callers()
    for label, (call, inputs) in contenders.items():
        given = iter(inputs)
        verdict = reference.judge(lambda *_: call(*next(given)))  # noqa: B023
        assert verdict.passed, f"{label} on {name}: {verdict.reason}"
    turns: dict[str, list[Any]] = {label: [] for label in contenders}
    for _ in range(1 + ROUNDS):
        for label, (call, inputs) in contenders.items():
            turns[label].append(callers.turn(synchronized(call, device), inputs, seconds))
    timings = {label: Timing.of(each[1:]) for label, each in turns.items()}
    return {label: timing.ms for label, timing in timings.items()} | {"spread": max(x.spread for x in timings.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each contender's turn in a round")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    use_inductor(freezing=True)
    keep_freed_memory()
    print("| Model | Inductor, ms | Unshared, ms | Shared, ms | Against Inductor | Spread |\n" + "| --- " * 6 + "|")
    ratios = []
    for name in options.models:
        ms = measure(name, options.rows, options.device, options.seconds)
        ratios.append(ms["inductor"] / ms["shared"])
        times = " | ".join(f"{ms[label]:.3f}" for label in ("inductor", "unshared", "shared"))
        print(f"| {name} | {times} | {ratios[-1]:.2f}x | {ms['spread']:.0%} |", flush=True)
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f}x | |")


if __name__ == "__main__":
    main()
