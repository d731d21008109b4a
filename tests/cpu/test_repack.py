import pytest
import torch
from emulation import emulate

from rowforge.cpu import repack
from rowforge.cpu.panels import Panels
from rowforge.cpu.target import runnable


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_target_packs_any_layout_on_any_number_of_threads(dtype, monkeypatch):
    weight = torch.randn(301, 203).to(dtype)
    for target in {target.lanes: target for target in (*emulate(monkeypatch), *runnable())}.values():
        panels = Panels(target, len(weight), dtype)
        parts = weight.split(panels.width)
        padding = parts[-1][-1:].expand(panels.vectors(len(parts[-1])) * target.lanes - len(parts[-1]), -1)
        expected = torch.cat([part.T.flatten() for part in (*parts[:-1], torch.cat([parts[-1], padding]))])
        for laid_out, threads in ((weight, 1), (weight, 3), (weight.T.contiguous().T, 2)):
            packed = repack.pack(panels, laid_out, threads)
            assert packed[0] == 0 and torch.equal(packed[panels.header :], expected)
        poisoned = weight.clone()
        poisoned[-1, -1] = torch.inf
        assert repack.pack(panels, poisoned, 3)[0].isnan()
