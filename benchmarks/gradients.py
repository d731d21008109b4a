"""The accuracy check, applied to a model's gradients as well as its results."""

import copy
from functools import cached_property

import torch

from rowforge.core.accuracy import Reference
from rowforge.torch_compat import tensors_of, tree_map_only


def loss_of(results):
    """Weighs each value of each result differently, and alike at every precision."""
    wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors_of(results) if x.requires_grad]
    weights = [(torch.arange(x.numel(), device=x.device) * 37 % 101 - 40).view(x.shape) / 64 for x in wide]
    return sum((x * weight).sum() for x, weight in zip(wide, weights, strict=True))


@torch.enable_grad()
def differentiate(model, run, autocast, inputs):
    """The results of `run`, and the gradients of the parameters of `model` and then of the inputs that want one."""
    sources = [x for x in (*model.parameters(), *tensors_of(inputs)) if x.requires_grad]
    with torch.autocast(sources[0].device.type, autocast, enabled=bool(autocast)):
        results = tensors_of(run(*inputs))
    return results, torch.autograd.grad(loss_of(results), sources, materialize_grads=True)


def with_gradients(model, run, autocast=None):
    """A function that gives the results of `run`, and the gradient of every parameter and float input."""

    def differentiated(*inputs):
        inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs)
        return [x.detach().to_dense() for x in tensors_of(differentiate(model, run, autocast, inputs))]

    return differentiated


class GradientReference(Reference):
    """Autograd needs real float64 weights, which the inference check does without."""

    def __init__(self, eager, wide, batches):
        super().__init__(eager, batches)
        self.wide = lambda *inputs: wide(*tree_map_only(torch.Tensor, widened, inputs))

    @classmethod
    def of(cls, model, batches, autocast=None):
        double = copy.deepcopy(model).double()
        return cls(with_gradients(model, model, autocast), with_gradients(double, double), batches)

    @property
    def _tie_limits(self):
        return 0, 0

    @cached_property
    def _nudged(self):
        return [self.exact] * 2  # Nothing is excused as a near-tie.


def widened(x):
    return x.double() if x.is_floating_point() else x
