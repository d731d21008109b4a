import pytest

import rowforge


@pytest.fixture
def read(tmp_path):
    """`rowforge.read`, for text."""

    def read_pasted(text, *args, **options):
        path = tmp_path / "pasted.txt"
        path.write_bytes(text.encode())
        return rowforge.read(path, *args, **options)

    return read_pasted
