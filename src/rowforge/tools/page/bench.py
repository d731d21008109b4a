"""The page of a benchmark: a chart for each case, and each source's graph."""

from collections.abc import Sequence
from pathlib import Path

from rowforge.tools.bench import report
from rowforge.tools.bench.cases import Case
from rowforge.tools.bench.contenders import PEERS
from rowforge.tools.bench.results import Result
from rowforge.tools.explain import explain_if_possible
from rowforge.tools.page import write_page
from rowforge.tools.page.drawing import draw
from rowforge.tools.run import Options


def write_bench_page(path: Path, setting: str, cases: Sequence[Case], results: Sequence[Result]) -> None:
    """The contenders' processes are gone, so each source is compiled once more, for its regions."""
    graphs = {}
    for case in cases:
        source = case.source
        if source.name not in graphs and (source.is_module or Path(source.name).is_file()):  # A pipe is read once.
            graph, *_ = source.graphs().values()
            plan, notes = explain_if_possible(source, graph, Options(case.precision, case.threads))
            graphs[source.name] = draw(graph, plan), notes
    write_page(path, "bench.html", setting=setting, results=results, graphs=graphs, report=report, peers=PEERS)
