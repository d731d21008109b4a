"""Other people's rankers, Wukong and the tokenizer beside every peer, as Markdown tables with geometric means.

python benchmarks/table.py FOLDER [MODEL...] [OPTIONS OF rowforge bench]

Each case runs in a process of its own, and leaves its JSON in FOLDER. One that is there is kept. The peers
compile together and keep their caches, so cold compiles are timed in another run, at each model's first batch.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
TUNED = ["deepfm", "wide_and_deep", "dcn_v2", "dcn_v2_full_rank", "fibinet", "din", "bst", "mmoe", "ple"]
HELD_OUT = ["dcn", "edcn", "afm", "autoint", "aitm", "esmm", "shared_bottom"]
TORCHFM = ["autoint", "afn", "dcn", "nfm", "inner_pnn", "xdeepfm"]
WARM = ["--build-together", "--reuse-caches"]
COLD = ["--contenders", "rowforge,inductor", "--rounds", "1", "--seconds", "0"]
PEERS = {"inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "eager": "Eager"}


class Case(NamedTuple):
    model: str
    source: list[str]
    batch: int
    threads: int


def groups() -> Iterator[tuple[str, list[Case]]]:
    tuned = {name: f"{HERE}/rechub.py:{name}" for name in TUNED}
    tuned |= {f"torchrec_{name}": f"{HERE}/jagged.py:{name}" for name in ("dlrm", "dlrm_dcn")}
    held_out = {name: f"{HERE}/rechub.py:{name}" for name in HELD_OUT}
    held_out |= {f"torchfm_{name}": f"{HERE}/factorization.py:{name}" for name in TORCHFM}
    for title, sources in (("Rankers", tuned), ("Held-out rankers", held_out)):
        for batch, threads in ((512, 2), (1, 1)):
            cases = [Case(name, [source], batch, threads) for name, source in sources.items()]
            yield f"{title}, batch {batch}, threads {threads}", [c for c in cases if (c.model, batch) != ("dcn_v2", 1)]
    wukong = Case("wukong", ["wukong", "--preset", "small"], 256, 2)
    yield "Wukong (small) at batch 256 and the tokenizer at 1", [wukong, Case("tokenizer", ["shape_tokenizer"], 1, 2)]


def measure(case: Case, file: Path, options: list[str]) -> dict[str, Any] | None:
    if not file.exists():
        sizes = ["--batch", str(case.batch), "--threads", str(case.threads)]
        command = [sys.executable, "-m", "rowforge", "bench", *case.source, *sizes, *options, "--json"]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if run.returncode:
            return None
        file.write_text(run.stdout)
    return json.loads(file.read_text())["cases"][0]


def comparison(result: dict[str, Any], against: str) -> dict[str, Any]:
    return next((each for each in result["comparisons"] if each["against"] == against), {})


def figures(result: dict[str, Any], cold: dict[str, Any] | None) -> tuple[float, list[float | None], str]:
    """Our milliseconds; the ratios against each peer, the fastest, and Inductor's compile; and who was fastest."""
    ms = {entry["name"]: entry["timing"]["ms"] for entry in result["contenders"] if entry["status"] == "ok"}
    fastest = comparison(result, "fastest peer")
    ratios = [ms[peer] / ms["rowforge"] if peer in ms else None for peer in PEERS]
    ratios += [fastest.get("speedup"), cold and comparison(cold, "inductor").get("cold_compile")]
    return ms["rowforge"], ratios, fastest.get("peer", "")


def line(*cells: Any) -> str:
    return f"| {' | '.join(f'{x:.2f}x' if isinstance(x, float) else 'no result' if x is None else x for x in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    given, options = parser.parse_known_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for title, cases in groups():
        cases = [case for case in cases if case.model in given.models or not given.models]
        header = ["Model", "rowforge, ms", *PEERS.values(), "Fastest peer", "Cold compile", "Which peer"]
        lines, table = [f"## {title}\n", line(*header), line(*["---"] * len(header))], []
        for case in cases:
            if result := measure(case, given.folder / f"{case.model}-{case.batch}.json", [*WARM, *options]):
                cold = measure(case, given.folder / f"{case.model}-cold.json", COLD)
                ms, ratios, peer = figures(result, cold)
                table.append(ratios)
            lines.append(line(case.model, f"{ms:.3g}", *ratios, peer) if result else line(case.model, "FAILED"))
        if table:
            columns = ([ratio for ratio in column if ratio] for column in zip(*table, strict=True))
            lines.append(
                line("Geometric mean", "", *(statistics.geometric_mean(x) if x else None for x in columns), "")
            )
        if cases:
            print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
