import os

import pytest
from random_models import RandomModel
from random_rankers import RandomRanker

SEEDS = range(*map(int, os.environ.get("ROWFORGE_TEST_SEEDS", "0:4").split(":")))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [RandomModel, RandomRanker])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_agree_with_eager(gpu, kind, seed):
    model = kind(seed)
    gpu.matches_eager(
        model.to(gpu.device).eval(), model.draw, batches=(1, 5), autocast=kind is RandomModel and seed % 2 == 1
    )
