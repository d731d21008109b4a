import os

import pytest

from rowforge.runtime.files import replacing


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="ordinary file"), replacing(pipe) as temporary:
        temporary.write_text("scores")
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]
