"""Request sharing through the GPU's pipeline."""

import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.core.errors import OutOfRange


def score(m, user, ids, dense):
    vectors = torch.cat([m.users(user)[:, None], m.table(ids)], 1)
    rows, columns = torch.triu_indices(5, 5, 1, device=ids.device)
    pairs = (vectors @ vectors.mT)[:, rows, columns]
    return m.top(torch.cat([pairs, vectors.flatten(1), vectors.sum(1), dense], 1)).relu() + dense[:, :1]


@pytest.mark.parametrize("autocast", [False, True])
def test_one_request_and_several(gpu, autocast):
    model = Lambda(score, users=nn.Embedding(9, 16), table=nn.Embedding(9, 16), top=nn.Linear(109, 24)).to(gpu.device)

    def draw(*requests):
        index, ids = torch.tensor(requests), torch.randint(9, (len(requests), 4))
        ids[:, [0, 2]] = torch.randint(9, (3, 2))[index]
        return gpu.put((index + 4, ids, torch.randn(len(requests), 3)))

    with gpu.autocast(autocast):
        fast = rowforge.compile(model, draw(*[0] * 7), shared=[0, (1, [0, 2])])
        one, several = ([draw(*requests) for _ in range(3)] for requests in ([1] * 20, [0, 0, 1, 2, 2, 2]))
        assert fast.check(model, [*((user[:1], *rest) for user, *rest in one), *several]).passed
    user, *rest = draw(2, 0, 2, 1)
    users = gpu.put(torch.tensor([4, 5, 6]))
    torch.testing.assert_close(fast.grouped(user - 4, users, *rest), fast(user, *rest), atol=0.05, rtol=0.02)
    with pytest.raises(OutOfRange):
        fast.grouped(user, users, *rest)
    assert "Done once a request: 1,368 of" in str(fast.explain())
