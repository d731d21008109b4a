import os

import pytest
from harness import assert_matches_eager
from random_models import RandomExpert, RandomModel
from random_rankers import RandomRanker

SEEDS = range(*map(int, os.environ.get("ROWFORGE_TEST_SEEDS", "0:24").split(":")))


@pytest.mark.parametrize(
    ("kind", "seed"), [*((RandomModel, n) for n in SEEDS), *((RandomRanker, n) for n in SEEDS[::2])]
)
def test_eager_the_interpreter_and_every_target_agree(kind, seed):
    model = kind(seed)
    plan = assert_matches_eager(model, model.draw, (1, 2, 5, 13, 150), threads=1 + seed % 3, pack=seed % 4 != 3)
    assert plan.fallback_ops == []


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_on_rows_that_a_mask_picks(seed):
    model = RandomExpert(seed, layers=6)
    plan = assert_matches_eager(model, model.draw, (1, 2, 13, 150), threads=1 + seed % 3)
    assert [x for x in plan.fallback_ops if "linear" in x.op] == []
