"""Given the same weights, each model at its full size computes what its dump computes."""

import re

import pytest
import torch
from torch import fx

import rowforge
from rowforge.models import dcn, dlrm, shape_tokenizer, wukong

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def read(shared, name, batch, **options):
    """The dump's graph, and a value for each of its arguments and constants."""
    graph = rowforge.read(shared / "dumps" / f"{name}.txt", batch, "cpu", **options)[0]
    return graph, {operand.name: operand.value(0, graph.device) for operand in graph.operands}


def run(graph, values, *, bf16_as=torch.bfloat16):
    """In fp32, a comparison can be a thousand times tighter than bf16's rounding would let it be."""
    program = graph.program(graph.operands)
    for node in program.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: bf16_as if x is torch.bfloat16 else x
        )
    arguments = [x.to(bf16_as) if getattr(x, "dtype", None) is torch.bfloat16 else x for x in values.values()]
    return fx.GraphModule({}, program)(*arguments)


def holding(weights, model_class, config):
    with torch.device("meta"):
        model = model_class(config).eval()
    if isinstance(weights, list):
        weights = dict(zip(model.state_dict(), weights, strict=True))
    model.load_state_dict(weights, assign=True)
    return model


def assert_agree(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape and theirs.std() > 0
    assert (ours - theirs).norm() < tolerance * (theirs - theirs.mean()).norm()


def test_dlrm(shared):
    rows, columns = zip(*((i, j) for i in range(9) for j in range(i)), strict=True)
    triangle = {"_tensor_constant0": torch.tensor(rows), "_tensor_constant1": torch.tensor(columns)}
    graph, values = read(shared, "dlrm", 16, weights=triangle)
    weights = [values[operand.name] for operand in graph.with_role("weight") if operand.is_argument]
    model = holding(weights, dlrm.DLRM, dlrm.PRESETS["dump"])
    indices = dlrm.DLRM(dlrm.Config(table_rows=(1,) * 8))  # They aren't in the state, so `model` has none.
    model.pair_rows, model.pair_columns = indices.pair_rows, indices.pair_columns
    dense, offsets, *ids = (values[operand.name] for operand in graph.with_role("input"))
    (theirs,) = run(graph, values)
    assert_agree(model(dense, offsets, ids), theirs)


def test_dcn_rounded_to_int8_where_the_dump_rounds(shared):
    graph, values = read(shared, "dcn", 16)
    weights = [
        values[name] * values[f"{name}_scale"].view(-1, 1) if values[name].dtype == torch.int8 else values[name]
        for name in (operand.name for operand in graph.with_role("weight"))
        if not name.endswith("_scale")
    ]
    model = holding(weights, dcn.DCN, dcn.PRESETS["dump"])
    scales = re.findall(r"float = prim::Constant\[value=([\d.]+)\]", (shared / "dumps" / "dcn.txt").read_text())
    dense_scale, x0_scale, x1_scale, x2_scale, bottom_scale, *v_scales = map(float, scales)

    def rounded(x, scale):
        return torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127)

    def round_inputs(layer, scale):
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], scale))

    def round_outputs(layer, scale):
        layer.register_forward_hook(lambda _, __, output: rounded(output, scale))

    round_inputs(model.bottom, dense_scale)
    round_outputs(model.bottom, bottom_scale)
    for layer in (model.bottom, *model.bags):
        round_outputs(layer, x0_scale)
    for cross, x_scale, v_scale in zip(model.crosses, (x0_scale, x1_scale, x2_scale), v_scales, strict=True):
        round_inputs(cross.v, x_scale)
        round_outputs(cross.v, v_scale)
    dense, *lists = (values[operand.name] for operand in graph.with_role("input"))
    for ours, theirs in zip(model(dense, lists[:26], lists[26:]), run(graph, values), strict=True):
        assert_agree(ours, theirs, 1e-2)  # A value that lies between two steps may round either way.
        assert (ours - theirs).abs().median() <= 1e-5 * theirs.abs().median()


WUKONG_NAMES = [
    (r"L_self_|modules_|parameters_|_$", ""),
    (r"spec_projection_user_", "project_user."),
    (r"spec_projection_", "project_ads."),
    (r"_(fc_)?linear_shared_weight", ".user"),
    (r"_(fc_)?linear_ads_weight", ".ads"),
    (r"(_activation)?_ln_(user|ads)(_ln)?_weight", r".\2.weight"),
    (r"wukong_ln2", "dense_norm"),
    (r"wukong_ln", "embedding_norm"),
    (r"_fcs_", ".linears."),
    (r"_acts_", ".norms."),
    *(
        (rf"wukong_layers_(\d)_{theirs}", ours.replace("N", r"\1"))
        for theirs, ours in [
            ("maybe_fused_lce_lces_0", "reembeddings.N.residual"),
            ("maybe_fused_lce_lces_1", "interactions.N.compress"),
            ("maybe_fused_lce_lces_2", "reembeddings.N.keep"),
            ("bitattn_v_proj_output", "interactions.N.v_out"),
            ("bitattn_v_proj", "interactions.N.v_mlp"),
            ("ln1", "interactions.N.norm"),
            ("bitmlp_output", "reembeddings.N.make"),
            ("bitmlp", "interactions.N.mlp"),
            ("post_snn_lce", "reembeddings.N.compress"),
            ("ln2", "reembeddings.N.norm"),
        ]
    ),
]


def wukong_name(name):
    for pattern, replacement in WUKONG_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def test_wukong(shared):
    graph, values = read(shared, "wukong", 3)
    weights = {wukong_name(operand.name): values[operand.name] for operand in graph.with_role("weight")}
    assert sum(weight.numel() for weight in weights.values()) == 1_317_989_728
    backbone = holding(weights, wukong.Backbone, wukong.PRESETS["dump"])
    ads, ad_extra, user_extra, user, ad_dense, user_dense = (values[x.name].float() for x in graph.with_role("input"))
    pairs = wukong.Pair(user, ads), wukong.Pair(user_dense, ad_dense), wukong.Pair(user_extra, ad_extra)
    hidden, embeddings = backbone(*pairs, torch.arange(3))
    ours = [*hidden[0], *embeddings[1], *embeddings[2], *embeddings[3], *hidden[3], hidden[3].ads]
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.1)):
        theirs = list(run(graph, values, bf16_as=dtype))
        assert theirs.pop(2).tolist() == [0, 1, 2]  # The dump's map.
        for one, other in zip(ours, theirs, strict=True):
            assert_agree(one, other, tolerance)


def test_shape_tokenizer_and_adapter_in_training(shared):
    graph, values = read(shared, "shape_tokenizer", 1)
    config = shape_tokenizer.PRESETS["dump"]
    with torch.device("meta"):
        names = list(shape_tokenizer.ShapeAndText(config).state_dict())
    # The dump's arguments are numbered in order of use, which differs from the model's order only in these.
    numbers = {"query": 4, "embedder.weight": 2, "cb_weight": 171, "cb_bias": 172}
    numbers |= {"adapter.positions": 182, "adapter.start": 183, "adapter.end": 184}
    in_order = iter([*range(5, 171), *range(177, 182)])
    weights = {
        name: values[f"primals_{next((n for end, n in numbers.items() if name.endswith(end)), 0) or next(in_order)}"]
        for name in names
    }
    model = holding(weights, shape_tokenizer.ShapeAndText, config).train()
    model.tokenizer.encoder.embedder.carrier = values["primals_3"]
    inputs = shape_tokenizer.example_inputs(config, batch=1)
    assert not inputs[2].all()
    values.update(zip(("primals_1", "primals_175", "primals_176"), inputs, strict=True))
    torch.manual_seed(0)
    ours = model(*inputs)
    torch.manual_seed(0)
    embeds, position_ids, lost, shape_ids, labels, tokens, codes, *_ = run(graph, values, bf16_as=torch.float32)
    assert lost is None and len(tokens.unique()) > 50
    assert torch.equal(ours["shape_ids"], shape_ids) and torch.equal(ours["shape_ids"][:, 1:-1], tokens)
    assert torch.equal(ours["position_ids"], position_ids) and torch.equal(ours["labels"], labels)
    assert_agree(ours["codes"], codes)
    assert_agree(ours["inputs_embeds"], embeds)  # With the same noise and the same dropout.
