"""An object in a process of its own, so that its crashes, global settings and thread pools touch no one else."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Failed(Exception):
    """The object raised an error, crashed or ran out of time. The message gives the cause."""


class Crashed(Failed):
    """The process died."""


class TimedOut(Failed):
    """The call outlasted `timeout_s`."""


class Remote:
    def __init__(self, make: Callable[[], Any], log: Path, timeout_s: float, start: str = "fork") -> None:
        """A "fork" shares the weights, but is safe only while this process has started no thread pool and no GPU."""
        context: Any = multiprocessing.get_context(start)
        self._pipe, far_end = context.Pipe()
        self._log, self.timeout_s = log, timeout_s
        log.touch()  # The process may die before it opens it.
        self._process = context.Process(target=_serve, args=(make, far_end, self._pipe, log))
        self._process.start()
        far_end.close()

    def call(self, method: str, *arguments: Any) -> Any:
        """The process runs only during calls, so its threads can't spin on the cores while another is timed."""
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(self.timeout_s):
                raise TimedOut(f"took over {self.timeout_s:g} s (see --timeout)")
            cause, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Crashed(self._cause_of_death()) from None
        finally:
            self._signal(signal.SIGSTOP)
        if cause:
            raise Failed(cause)
        return result

    def close(self) -> None:
        if not self._pipe.closed:
            self._signal(signal.SIGKILL)
            self._process.kill()  # It may not have made its group yet.
            self._process.join()
            self._pipe.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _cause_of_death(self) -> str:
        self._process.join()
        status = self._process.exitcode
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        if status == -signal.SIGKILL:
            return f"crashed with {how}, which usually means that memory ran out"
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed with {how}", *last_words])


def _serve(make: Callable[[], Any], pipe: Connection, near_end: Connection, log: Path) -> None:
    os.setpgid(0, 0)  # A group, to hold any compiler that it starts.
    near_end.close()  # So that the pipe ends, and this process with it, if the parent is killed.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    target = None
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                target = make() if target is None else target
                pipe.send((None, getattr(target, method)(*arguments)))
            except Exception as error:
                traceback.print_exc()
                pipe.send((f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", None))
