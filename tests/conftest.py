from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "dumps").is_dir():
        pytest.skip("needs other people's dumps and data in ../shared")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROWFORGE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
