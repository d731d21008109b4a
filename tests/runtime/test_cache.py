import pytest
import torch
from harness import on_every_engine
from torch import nn

import rowforge
from rowforge.cpu.target import runnable
from rowforge.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWFORGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_model_of_the_same_shape_needs_no_llvm(monkeypatch):
    x = torch.randn(4, 9)
    rowforge.compile(nn.Linear(9, 9).eval(), (x,))
    monkeypatch.setattr("rowforge.cpu.jit.object_code", None)
    other = nn.Linear(9, 9).eval()
    torch.testing.assert_close(rowforge.compile(other, (x,))(x), other(x))


def test_the_key_covers_the_graph_the_target_and_our_own_code(folder, monkeypatch):
    for slope in (0.1, 0.2):
        on_every_engine(nn.LeakyReLU(slope).eval(), (torch.randn(4, 9),))
    assert len(list(folder.iterdir())) == 2 * len(runnable())
    assert cache.cached("key", lambda: b"old") == b"old"
    monkeypatch.setattr(cache, "_own_code", lambda: b"another release")
    assert cache.cached("key", lambda: b"new") == b"new"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached("key", lambda: b"code")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"code") == b"code"
    assert cache.cached("key", pytest.fail) == b"code" and list(folder.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file, not a folder")
    assert cache.cached("key", lambda: b"code") == b"code"
