import sys

import pytest
import torch
from commands import answer, refusal

from rowforge.core.errors import BadInput
from rowforge.tools.sources import Source

CODE = """
import torch
from widths import WIDTH

def ranker():
    print("loading")
    return torch.nn.Linear(WIDTH, 5), lambda rows: (torch.randn(rows, WIDTH),)

def bare():
    return torch.nn.Linear(3, 5)

def untupled():
    return torch.nn.Linear(3, 5), lambda rows: torch.randn(rows, 3)

def mismatched():
    return torch.nn.Linear(3, 5), lambda rows: (torch.randn(rows, 4),)

def broken():
    return 1 / 0

class Fixed(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.view(8, 64))

def fixed():
    return Fixed(64, 32), lambda rows: (torch.randn(rows, 64),)

class Branching(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x

def branching():
    return Branching(), lambda rows: (torch.randn(rows, 4),)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "widths.py").write_text("WIDTH = 3")
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_a_function_gives_a_model_and_seeded_inputs(file, capsys):
    source = Source(f"{file}:ranker", batch=7)
    workload = source.load()
    first, again, other = (workload.draw(7, seed)[0] for seed in (0, 0, 1))
    assert first.shape == (7, 3) and torch.equal(first, again) and not torch.equal(first, other)
    assert not workload.model.training and source.graphs()[1].batch == 7 and capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("absent", "no function 'absent'"),
        ("bare", r"return \(model, draw\)"),
        ("untupled", "gave a Tensor"),
        ("mismatched", "shapes cannot be multiplied"),
        ("broken", "line 19: ZeroDivisionError"),
    ],
)
def test_a_fault_in_it_is_named(file, function, message):
    with pytest.raises(BadInput, match=message):
        Source(f"{file}:{function}").load()


def test_int8_is_calibrated_at_the_batch_size_that_is_asked_for(file):
    shown = answer("show", f"{file}:fixed", "--batch", 8, "--plan", "--precision", "int8")
    assert "int8" in shown["plan"]["text"]


def test_a_model_that_is_no_single_graph_is_refused_for_any_back_end(file, monkeypatch):
    monkeypatch.setattr("rowforge.tools.workload._MOST_DRAWS", 2)
    assert "depends on the values in a tensor" in refusal("run", f"{file}:branching", "--backend", "eager")
