from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from rowforge.models import MODELS, dcn, dlrm, shape_tokenizer, wukong

every_model = pytest.mark.parametrize("module", MODELS.values(), ids=MODELS)


def small(module):
    return module.build(module.PRESETS["small"]), module.PRESETS["small"]


@every_model
def test_weights_and_inputs_depend_on_the_seed_alone(module):
    config, state = module.PRESETS["small"], torch.get_rng_state()

    def outputs(weights, inputs):
        return tree_leaves(module.build(config, weights)(*module.example_inputs(config, seed=inputs)))[0]

    assert torch.equal(outputs(1, 1), outputs(1, 1))
    assert not torch.equal(outputs(1, 1), outputs(2, 1))
    assert not torch.equal(outputs(1, 1), outputs(1, 2))
    assert torch.equal(torch.get_rng_state(), state)


@every_model
def test_shapes_of_inputs_are_the_same_for_every_seed(module):
    draws = [module.example_inputs(module.PRESETS["small"], 9, seed) for seed in range(3)]
    assert len({tuple(tensor.shape for tensor in tree_leaves(draw)) for draw in draws}) == 1


@every_model
@pytest.mark.parametrize("batch", [0, 1, 5])
def test_any_batch_runs(module, batch):
    model, config = small(module)
    for output in tree_leaves(model(*module.example_inputs(config, batch))):
        assert output.shape[0] == batch and output.isfinite().all()


@every_model
def test_exports_with_a_dynamic_batch(module):
    model, config = small(module)
    example, other = module.example_inputs(config), module.example_inputs(config, 19, seed=1)
    shapes = tree_map(lambda tensor: [torch.export.Dim.AUTO] * tensor.dim(), example)
    exported = torch.export.export(model, example, dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(*other), model(*other))


@pytest.mark.parametrize("module", [dlrm, dcn])
def test_hidden_units_are_each_off_about_half_the_time(module):
    model, config = small(module)
    off = []
    for layer in [*model.bottom, *model.top[:-1]]:
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(lambda _, __, output: off.append((output == 0).float().mean(0)))
    output = model(*module.example_inputs(config, 2000, seed=1))
    assert len(off) == 4
    assert all(0.45 < share.mean() < 0.55 and share.max() < 0.7 for share in off)
    assert 0.5 < output.std() < 2 and (output == 0).float().mean() < 0.05


def test_dlrm_bags_vary_in_size():
    _, offsets, _ = dlrm.example_inputs(dlrm.PRESETS["dump"], 64)
    sizes = offsets.diff().float()
    assert sizes.min() >= 50 and sizes.std() > 10 and abs(sizes.mean() - 100) < 1


def test_dlrm_gives_a_logit_without_its_final_relu():
    config = replace(dlrm.PRESETS["small"], final_relu=False)
    logits = dlrm.build(config)(*dlrm.example_inputs(config))
    assert logits.min() < 0 < logits.max()


def test_the_mlperf_preset_has_mlperfs_layers():
    with torch.device("meta"):
        model = dcn.DCN(dcn.PRESETS["mlperf"])
    assert [layer.out_features for layer in model.bottom[::2]] == [512, 256, 128]
    assert [layer.out_features for layer in model.top[::2]] == [1024, 1024, 512, 256, 1]
    assert model.top[0].in_features == 3456


def test_wukongs_backbone_has_the_dumps_weights():
    with torch.device("meta"):
        weights = list(wukong.Wukong(wukong.PRESETS["dump"]).backbone.parameters())
    assert (len(weights), sum(weight.numel() for weight in weights)) == (174, 1_317_989_728)


def test_wukong_with_8_users_and_64_ads_equals_each_user_repeated():
    model, config = small(wukong)
    *features, ads_to_user = wukong.example_inputs(config, 64)
    ads_to_user = ads_to_user[torch.randperm(64, generator=torch.Generator().manual_seed(0))]
    assert features[0].shape[0] == 8
    repeated = [tensor[ads_to_user] if k % 2 == 0 else tensor for k, tensor in enumerate(features)]
    shared = model(*features, ads_to_user)
    torch.testing.assert_close(shared, model(*repeated, torch.arange(64)))
    torch.testing.assert_close(shared, model(*repeated))
    assert not torch.allclose(shared, model(*features, ads_to_user.flip(0)), atol=1e-2)


def test_tokens_depend_on_the_shape_but_not_on_the_order_of_its_points():
    model, config = small(shape_tokenizer)
    points, *_ = shape_tokenizer.example_inputs(config)
    tokens, _ = model.tokenizer(points)
    assert (tokens[:-1] != tokens[1:]).float().mean() > 0.25
    assert torch.equal(model.tokenizer(points.flip(1))[0], tokens)


def test_the_nearest_code_is_found_in_fp32_under_autocast():
    quantizer = small(shape_tokenizer)[0].tokenizer.bottleneck["block"]
    latents = torch.randn(8, 200, 64, generator=torch.Generator().manual_seed(0))
    nearest = torch.cdist(quantizer.norm(quantizer.c_in(latents)), quantizer.norm(quantizer.codebook.weight)).argmin(-1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quantizer(latents)[0], nearest)


def test_the_adapter_lays_out_text_then_shape():
    model, config = small(shape_tokenizer)
    points, *_ = shape_tokenizer.example_inputs(config, 1)
    out = model(points, torch.tensor([[7, 8, 9, 2, 2]]), torch.tensor([[1, 1, 1, 0, 0]]))
    assert out["labels"].tolist() == [[8, 9, -100, -100, 2]]
    assert out["position_ids"].tolist() == [[0, 1, 2, 1, 1] + [0] * 18]
    assert out["attention_mask"].tolist() == [[1, 1, 1, 0, 0] + [1] * 18]
    assert out["shape_ids"][0, [0, -1]].tolist() == [256, 257]
    assert torch.equal(out["inputs_embeds"][0, [5, -1]], torch.cat([model.adapter.start, model.adapter.end], 1)[0])


def test_gradients_reach_the_adapter_and_nothing_else():
    model, config = small(shape_tokenizer)
    model.train()(*shape_tokenizer.example_inputs(config))["inputs_embeds"].square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.adapter.parameters())
    assert all(weight.grad is None for weight in model.tokenizer.parameters())


def test_a_language_model_learns_to_name_shapes_through_the_adapter():
    torch.manual_seed(0)
    model, config = small(shape_tokenizer)
    points, *_ = shape_tokenizer.example_inputs(config, 4)
    # Every text starts alike, so only the shape tells which word comes second.
    input_ids = torch.tensor([[1, 10 + shape, 20 + shape] for shape in range(4)])
    language = nn.TransformerEncoderLayer(config.text_width, 2, 64, dropout=0.0, batch_first=True)
    head = nn.Linear(config.text_width, config.vocabulary)
    hidden = torch.zeros(3 + 18, 3 + 18, dtype=torch.bool)
    hidden[:, :3] = torch.ones(3 + 18, 3, dtype=torch.bool).triu(1)
    optimizer = torch.optim.Adam([*model.adapter.parameters(), *language.parameters(), *head.parameters()], lr=1e-2)
    losses = []
    for _ in range(80):
        out = model.train()(points, input_ids, torch.ones_like(input_ids))
        logits = head(language(out["inputs_embeds"], src_mask=hidden))[:, :3]
        loss = F.cross_entropy(logits.transpose(1, 2), out["labels"], reduction="none")
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
        losses.append(loss[:, 0].mean().item())
    assert losses[0] > 3 and max(losses[-5:]) < 0.5  # Blind to the shape, it could reach log(4) at best.
