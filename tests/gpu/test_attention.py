import pytest
import torch
import torch.nn.functional as F

attention = F.scaled_dot_product_attention


def heads(gpu, queries, keys, width):
    return lambda batch: tuple(torch.randn(batch, 2, n, width).to(gpu.half) for n in (queries, keys, keys))


@pytest.mark.parametrize(("queries", "keys", "width"), [(65, 150, 64), (1, 128, 24), (20, 5, 8)])
def test_any_lengths(gpu, queries, keys, width):
    fast = gpu.matches_eager(
        gpu.model(lambda _, *x: attention(*x, scale=0.3)), heads(gpu, queries, keys, width), (1, 2)
    )
    assert gpu.steps(fast)[0] == "attention"
    assert fast(*gpu.put(heads(gpu, queries, keys, width)(0))).shape == (0, 2, queries, width)


def test_q_k_and_v_are_read_from_one_product_and_the_next_copies_nothing(gpu):
    def block(w, x):
        q, k, v = (F.linear(x, weight).unflatten(2, (2, 16)).transpose(1, 2) for weight in w[:3])
        return F.linear(attention(q, k, v).transpose(1, 2).flatten(2), w[3])

    model = gpu.model(block, *[(32, 32)] * 4)
    fast = gpu.matches_eager(model, lambda batch: (torch.randn(batch, 9, 32),), (1, 3), autocast=True)
    assert gpu.steps(fast) == ["rowwise", "aten.linear.default", "attention", "aten.linear.default"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_score_far_above_the_others_changes_only_its_own_query(gpu):
    model, draw = gpu.model(lambda _, *x: attention(*x)), heads(gpu, 8, 200, 16)
    fast, (q, k, v) = gpu.matches_eager(model, draw, (1, 2)), gpu.put(draw(2))
    q[..., 0], k[:, :, 3, 0] = 0, 50
    calm = fast(q, k, v)
    q[:, :, 5, 0], q[1, 1, 6, 2] = 50, torch.nan
    result = fast(q, k, v)
    assert torch.equal(result[:, :, 5], v[:, :, 3]) and torch.equal(result[:, :, :5], calm[:, :, :5])
    assert result[1, 1, 6].isnan().all() and result.isnan().sum() == 16


def test_a_causal_mask_is_left_to_the_library(gpu):
    fast = gpu.matches_eager(gpu.model(lambda _, *x: attention(*x, is_causal=True)), heads(gpu, 9, 9, 16), (1, 2))
    assert "attention" not in gpu.steps(fast) and fast.explain().fallback_ops == []
