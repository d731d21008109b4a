"""The architecture: imports point down, and private parts of torch are imported in one place."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rowforge

ROOT = Path(rowforge.__file__).parent
LAYERS = [
    *(["__main__"], ["cli"], ["tools"], ["__init__"], ["api", "backend", "readers"], ["capture", "devices"]),
    *(["cpu", "gpu"], ["runtime"], ["rows"], ["rewrites"], ["core"], ["torch_compat"]),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = sorted(ROOT.rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", sorted({path.relative_to(ROOT).parts[0].removesuffix(".py") for path in FILES}))
def test_imports_point_down(layer):
    names = [
        name for path in FILES if path.relative_to(ROOT).parts[0] in (layer, f"{layer}.py") for name in imports(path)
    ]
    used = {name.split(".")[1] for name in names if name.startswith("rowforge.")} - {layer}
    if layer == "models":
        assert used == set()
    elif layer in ("cli", "tools", "__init__"):
        assert all(DEPTH[other] > DEPTH[layer] for other in used - {"models"})
    else:
        assert all(DEPTH.get(other, -1) > DEPTH[layer] for other in used), used
    if layer != "torch_compat":
        assert [name for name in names if name.startswith("torch.") and "._" in name] == []


def test_help_does_not_import_torch():
    script = "import sys, rowforge.cli.main; raise SystemExit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
