"""How often `rowforge compare` is right, on real timings. Run it on a quiet machine.

    python benchmarks/compare_trials.py FOLDER [BENCH ARGUMENT...]

It runs `bench` 25 times, each in a new process, and keeps the results in FOLDER; those already there are used again.
In 10 runs every call of rowforge's is made 10% longer. The other 15 give 105 pairs, of which 100 are compared, so those
comparisons share runs and aren't independent.
"""

import itertools
import math
import random
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from rowforge.tools.compare import saved, verdicts

BENCH = ["dlrm", "--preset", "small", "--batch", "2048", "--threads", "1", "--seconds", "0.15"]
ORDER = [False, True, False, True, False] * 5  # Whether each run is slowed.
SLOWDOWN = 1.1


def slowed_bench():
    from rowforge.cli.main import app
    from rowforge.tools.bench.contenders import CONTENDERS

    usual = CONTENDERS["rowforge"]

    def build(job):
        runner = usual.build(job)

        def call(*inputs):
            start = perf_counter()
            result = runner.call(*inputs)
            end = start + SLOWDOWN * (perf_counter() - start)
            while perf_counter() < end:
                pass
            return result

        return replace(runner, call=call)

    CONTENDERS["rowforge"] = replace(usual, build=build)
    app()


def measure(path, slowed, arguments):
    if not path.exists():
        program = [__file__] if slowed else ["-m", "rowforge"]
        command = [sys.executable, *program, "bench", *arguments, "--contenders", "rowforge,eager", "--reuse-caches"]
        done = subprocess.run([*command, "--json"], capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        path.write_bytes(done.stdout)
    return saved.read(path)


def regressions(pairs):
    return sum(not verdicts.compare(old, new).passed for old, new in pairs)


def scatter(runs):
    """The standard deviation between runs of our time, of eager's, and of their ratio."""
    tables = [next(iter(run.cases.values()))[0].rounds for run in runs]
    ours, eager = ([math.log(statistics.median(x[name])) for x in tables] for name in ("rowforge", "eager"))
    return map(statistics.stdev, (ours, eager, [a - b for a, b in zip(ours, eager, strict=True)]))


def main(folder, *arguments):
    Path(folder).mkdir(parents=True, exist_ok=True)
    runs = []
    for number, slowed in enumerate(ORDER):
        print(f"run {number + 1} of {len(ORDER)}", file=sys.stderr)
        runs.append(measure(Path(folder, f"{number}{'-slowed' * slowed}.json"), slowed, arguments or BENCH))
    unchanged = [run for run, slowed in zip(runs, ORDER, strict=True) if not slowed]
    chance = random.Random(0)
    pairs = [chance.sample(pair, 2) for pair in chance.sample(list(itertools.combinations(unchanged, 2)), 100)]
    false_alarms = regressions(pairs)
    caught = regressions((runs[at - 1], runs[at]) for at, slowed in enumerate(ORDER) if slowed)
    print(f"{false_alarms} of 100 comparisons of unchanged code are called a regression.")
    print(f"{caught} of {sum(ORDER)} slowdowns of 10% are caught.")
    print(
        "Between unchanged runs rowforge varies by {:.1%}, eager by {:.1%} and their ratio by {:.1%}.".format(
            *scatter(unchanged)
        )
    )
    return false_alarms <= 5 and caught >= 9


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(slowed_bench() if sys.argv[1] == "bench" else not main(*sys.argv[1:]))
