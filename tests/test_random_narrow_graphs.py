import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import Interpreted, captured
from random_models import RandomModel
from walls import Walled

from rowforge.cpu.target import runnable
from rowforge.runtime.model import CompiledModel
from rowforge.runtime.regions import stage_regions

SEEDS = range(*map(int, os.environ.get("ROWFORGE_TEST_SEEDS", "0:9").split(":")))


def mostly_close(found, expected, share):
    """A value at a rounding boundary may go either way, and a step in the model then makes much of it."""
    return ((found - expected).abs() <= share * expected.abs().max()).float().mean() > 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_every_target_agrees_with_the_interpreter_and_stays_near_eager(seed, monkeypatch):
    monkeypatch.setattr("rowforge.rewrites.precision._SMALLEST", (5, 2))
    model, how = RandomModel(1000 + seed).eval(), ("int8", "bf16", "autocast")[seed % 3]
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        found = replace(captured(model, model.draw(11)), precision="exact" if how == "autocast" else how)
    calibration, batches = [model.draw(64)], [model.draw(rows) for rows in (37, 150)]
    interpreted, *native = (
        CompiledModel(found, partial(stage_regions, engine=engine), calibration=calibration)
        for engine in (Interpreted(), *(Walled(target, 1 + seed % 2) for target in runnable()))
    )
    assert interpreted.explain().fallback_ops == []
    for batch in batches:
        with torch.no_grad():
            expected = interpreted(*batch)
            assert all(map(partial(mostly_close, share=0.1), expected, model(*batch)))
        for fast in native:
            assert all(map(partial(mostly_close, share=0.005), fast(*batch), expected))
