"""Writes files so that a reader, a kill or a full disk never meets half of one."""

import errno
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same last part, and moves that file or folder into place if all goes well.

    It lies in a hidden folder beside `path`. If a kill leaves that behind, the next write to `path` removes it.
    """
    path = path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe or a device would be replaced, not written to.
        raise OSError(errno.EINVAL, "it isn't an ordinary file", str(path))
    prefix = f".{path.name[:48]}."
    for held in path.parent.glob(f"{glob.escape(prefix)}*.partial/held"):
        with suppress(OSError), held.open("rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(held.parent)
    folder = path.with_name(f"{prefix}{uuid.uuid4().hex}.partial")
    folder.mkdir(0o700)
    try:
        with (folder / "lock").open("wb") as lock:
            with suppress(OSError):  # Where there are no locks, nothing is taken for abandoned.
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "lock").rename(folder / "held")
            (folder / "new").mkdir()
            yield (temporary := folder / "new" / path.name)
            for file in filter(Path.is_file, [temporary, *temporary.rglob("*")]):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if temporary.is_file():  # It gets the old file's mode, or a new one's. safetensors makes files private.
                temporary.chmod((path.stat() if path.exists() else os.fstat(lock.fileno())).st_mode)
            temporary.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
