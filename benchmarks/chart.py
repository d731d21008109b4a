"""The README's chart, from the results that table.py left in FOLDER. It needs matplotlib.

python benchmarks/chart.py FOLDER docs/speed.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker
from table import Case, comparison, groups

PANELS = {512: "Batch 512, two cores", 1: "Batch 1, one core"}
SERIES = {"fastest peer": ("The fastest of seven peers", "#1f6feb", "o"), "inductor": ("Inductor", "#d97706", "D")}


def speedups(folder: Path, case: Case) -> dict[str, float]:
    result = json.loads((folder / f"{case.model}-{case.batch}.json").read_text())["cases"][0]
    return {against: comparison(result, against)["speedup"] for against in SERIES}


def main(folder: Path, out: Path) -> None:
    cases = [case for title, group in groups() if "ankers" in title for case in group]
    found = {(case.model, case.batch): speedups(folder, case) for case in cases}
    models = sorted({case.model for case in cases}, key=lambda model: found[model, 512]["fastest peer"])
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rowforge", "font.size": 9}
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(8.5, 5), layout="constrained")
    for panel, (batch, title) in zip(panels, PANELS.items(), strict=True):
        rows = [row for row, model in enumerate(models) if (model, batch) in found]
        for against, (label, colour, marker) in reversed(SERIES.items()):
            ratios = [found[models[row], batch][against] for row in rows]
            panel.plot(ratios, rows, marker, color=colour, markersize=5, label=label)
        panel.set(title=title, xscale="log", xlabel="rowforge's speed over the peer's")
        panel.set_xlim(left=0.9)
        panel.xaxis.set(major_locator=ticker.LogLocator(2), minor_locator=ticker.NullLocator())
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.grid(color="#e5e5e5")
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
    panels[0].set_yticks(range(len(models)), [model.replace("_", " ") for model in models])
    panels[0].legend(loc="lower right")
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
