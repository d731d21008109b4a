"""Keeps machine code on disk. A cache that is damaged, full or read-only costs time and nothing else."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from rowforge.runtime.files import replacing


def folder() -> Path:
    return Path(os.environ.get("ROWFORGE_CACHE_DIR") or platformdirs.user_cache_dir("rowforge"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(_own_code() + key.encode()).hexdigest()
    path = folder() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _seal(name, entry[32:]):
            return entry[32:]
    built = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(_seal(name, built) + built)
    return built


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@cache
def _own_code() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()
