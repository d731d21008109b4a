import platform
import subprocess
import sys
from pathlib import Path

import pytest

CROSS_COMPILE = """
import torch
from emulation import one_product
from harness import captured
from random_models import RandomModel
from rowforge.cpu import jit
from rowforge.cpu.target import TARGETS
from rowforge.rewrites import simplify
from rowforge.rows.partition import Partition

model = RandomModel(1, layers=16)
partition = Partition(simplify(captured(model, model.draw(5)).variants[0].graph), pack=True)
program = partition.region(next(iter(partition.stages[1].native.values()))).program
kinds = [(torch.float32, torch.int8, 7), (torch.int8, torch.int8, None), (torch.float32, torch.bfloat16, None)]
narrow = [one_product(source, torch.zeros(70, 90, dtype=weight), bits) for source, weight, bits in kinds]
marks = "zmm ymm vfmadd vpmaddubsw vpmaddwd vpdpbusd vdpbf16ps tdpbusd tdpbf16ps"
for target in TARGETS:
    machine = jit.target_machine(target)
    programs = [program, *narrow] if target.name in ("avx512", "avx2", "portable") else narrow
    words = "".join(machine.emit_assembly(jit.optimize(jit.driver.emit(p, target), machine)) for p in programs)
    print(target.name + ":", *(mark for mark in marks.split() if mark in words))
"""


def test_each_target_uses_its_own_instructions_and_no_others():
    """In a subprocess, because LLVM aborts on an instruction that a target lacks."""
    if platform.machine() != "x86_64":
        pytest.skip("the targets are x86's")
    here = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", CROSS_COMPILE], cwd=here, capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == [
        "amx: zmm ymm vfmadd tdpbusd tdpbf16ps",
        "avx512-bf16: zmm ymm vfmadd vpdpbusd vdpbf16ps",
        "avx512-vnni: zmm ymm vfmadd vpdpbusd",
        "avx512: zmm ymm vfmadd vpmaddubsw vpmaddwd",
        "avx-vnni: ymm vfmadd vpdpbusd",
        "avx2: ymm vfmadd vpmaddubsw vpmaddwd",
        "portable:",
    ]
