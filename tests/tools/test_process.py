import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from rowforge.tools.process import Failed, Remote


class Spinner:
    def spin(self):
        threading.Thread(target=lambda: all(iter(lambda: True, False)), daemon=True).start()
        return os.getpid()

    def sleep(self):
        time.sleep(600)

    def add(self, a, b):
        return a + b


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_process_is_stopped_between_calls_and_gone_after_close(tmp_path):
    with closing(Remote(Spinner, tmp_path / "log", 60)) as remote:
        tasks, deadline = Path(f"/proc/{remote.call('spin')}/task"), time.monotonic() + 30
        while (states := [(task / "stat").read_text().split()[2] for task in tasks.iterdir()]) != ["T", "T"]:
            assert time.monotonic() < deadline, states
        assert remote.call("add", 1, 2) == 3
    assert not tasks.exists()


def test_an_error_is_reported_and_the_next_call_works(tmp_path):
    with closing(Remote(Spinner, tmp_path / "log", 60)) as remote:
        with pytest.raises(Failed, match="TypeError"):
            remote.call("add", 1, "2")
        assert remote.call("add", 1, 2) == 3


def test_a_call_that_hangs_is_given_up(tmp_path):
    with closing(Remote(Spinner, tmp_path / "log", 0.1)) as remote, pytest.raises(Failed, match=r"took over 0\.1 s"):
        remote.call("sleep")
