import platform
import subprocess
import sys
from pathlib import Path

import pytest

CROSS_COMPILE = """
import torch
from harness import captured
from random_models import RandomModel
from rowforge.cpu import jit
from rowforge.cpu.target import TARGETS
from rowforge.rewrites import simplify
from rowforge.rows.partition import Partition

model = RandomModel(1, layers=16)
partition = Partition(simplify(captured(model, model.draw(5)).variants[0].graph), pack=True)
program = partition.region(next(iter(partition.stages[1].native.values()))).program
for target in TARGETS:
    machine = jit.target_machine(target)
    assembly = machine.emit_assembly(jit.optimize(jit.driver.emit(program, target), machine))
    print(target.name, "zmm" in assembly, "ymm" in assembly, "vfmadd" in assembly)
"""


def test_each_target_uses_its_own_instructions_and_no_others():
    """In a subprocess, because LLVM aborts on an instruction that a target lacks."""
    if platform.machine() != "x86_64":
        pytest.skip("the targets are x86's")
    here = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", CROSS_COMPILE], cwd=here, capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == ["avx512 True True True", "avx2 False True True", "portable False False False"]
