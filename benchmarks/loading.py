"""From load to first score, imports aside, for DLRM with 2 GB of tables: a .rowforge file and an AOTInductor package.

python benchmarks/loading.py FOLDER

Each figure comes from a new process, with the file and rowforge's machine code in their caches. FOLDER needs 6 GB.
"""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

import rowforge
from rowforge.models import dlrm
from rowforge.tools.bench.contenders import use_inductor

CONFIG = dlrm.PRESETS["dump"]
ROWS = 512
FILES = {"rowforge": "dlrm.rowforge", "aotinductor": "dlrm.pt2"}
IMPORTS = {
    "rowforge": ("rowforge.api", "torch._dynamo"),
    "aotinductor": ("torch._inductor.codecache", "torch._inductor.package", "torch.export.pt2_archive._package"),
}


def write(contender: str, path: Path) -> None:
    model, inputs = dlrm.build(CONFIG).requires_grad_(False), dlrm.example_inputs(CONFIG, ROWS)
    with torch.no_grad():
        torch.save(model(*inputs), path.with_name("expected.pt"))
        if contender == "rowforge":
            rowforge.compile(model, inputs, copy_tables=False).save(path)
        else:
            use_inductor(freezing=True)
            torch._inductor.aoti_compile_and_package(torch.export.export(model, inputs), package_path=str(path))


def first_score(contender: str, path: Path) -> None:
    inputs = dlrm.example_inputs(CONFIG, ROWS)
    before = perf_counter()
    # Both import more of torch when they first run.
    for module in IMPORTS[contender]:
        import_module(module)
    start = perf_counter()
    model = rowforge.load(path) if contender == "rowforge" else torch._inductor.aoti_load_package(str(path))
    scores = model(*inputs)
    print(start - before, perf_counter() - start)
    torch.testing.assert_close(
        scores, torch.load(path.with_name("expected.pt"), weights_only=True), atol=1e-3, rtol=1e-4
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=FILES)
    parser.add_argument("--step", choices=("write", "time"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        (write if options.step == "write" else first_score)(options.only, options.folder / FILES[options.only])
        return
    options.folder.mkdir(exist_ok=True)
    for contender in [options.only] if options.only else FILES:
        command = [sys.executable, __file__, str(options.folder), "--only", contender, "--step"]
        if not (options.folder / FILES[contender]).exists():
            subprocess.run([*command, "write"], check=True)
        _, *runs = (map(float, subprocess.check_output([*command, "time"]).split()[-2:]) for _ in range(6))
        imports, seconds = map(sorted, zip(*runs, strict=True))
        spread = f"from {seconds[0]:.2f} to {seconds[-1]:.2f}"
        print(f"{contender}: {median(seconds):.2f} s, {spread}, after {median(imports):.2f} s of imports beyond torch")


if __name__ == "__main__":
    main()
