import torch

from rowforge.tools.precision import Task
from rowforge.tools.sources import Source


def test_int8_is_calibrated_on_other_inputs_than_those_that_are_checked():
    workload = Source("dlrm", "small", batch=1000).load()
    task, checked = Task.of(workload, "int8"), [workload.draw(1000, seed)[0] for seed in range(16)]
    assert [len(dense) for dense, *_ in task.calibration] == [1000] * 8
    assert not any(torch.equal(dense, other) for dense, *_ in task.calibration for other in checked)
    assert not Task.of(workload, "bf16").calibration
