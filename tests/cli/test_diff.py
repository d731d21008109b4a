import random
import re

import pytest
from commands import answer, dump, invoke, refusal
from printing import written

from rowforge.tools.diff import align

ARGUMENTS = 'x: "f32[8, 16]", y: "f32[8, 16]", w: "f32[16, 4]"'
BODY = ["a = x.relu()", "b = y.softmax(1)", "c = a - b", "d = c @ w", "return (d, a)"]


def changed(*edits, arguments=ARGUMENTS):
    text = "\n".join(BODY)
    for old, new in edits:
        text = text.replace(old, new)
    return answer("diff", "-", stdin=written(ARGUMENTS, *BODY) + "\n" + written(arguments, *text.split("\n")), status=1)


def brief(found):
    return [(x["kind"], (x["old"] or x["new"])["name"], *x["details"]) for x in found["changes"]]


def test_the_two_graphs_of_the_dlrm_report_are_the_same(shared):
    result = invoke("diff", shared / "dumps" / "dlrm.txt")
    assert result.exit_code == 0 and "The two graphs are the same" in result.stdout


@pytest.mark.parametrize("seed", range(5))
def test_names_comments_and_order_are_ignored_but_no_edit_is(seed):
    chance, values, steps = random.Random(seed), ["x", "y"], {}
    for at in range(30):
        operands = chance.sample(values, 2)
        steps[f"v{at}"] = operands, chance.choice(["{} - {}", "{} * {}", "{}.maximum({})", "{}.tanh() + {}"])
        values.append(f"v{at}")
    ends = [x for x in steps if all(x not in operands for operands, _ in steps.values())]

    def printed(steps):
        lines, done = [], {"x", "y"}
        while ready := [x for x, (operands, _) in steps.items() if x not in done and done.issuperset(operands)]:
            done.add(name := chance.choice(ready))
            lines += [f"# {chance.random()}", f"{name} = {steps[name][1].format(*steps[name][0])}"]
        text = written(ARGUMENTS, *lines, f"return ({', '.join(ends)},)")
        return re.sub(r"\b(x|y|v\d+)\b", rf"\1_{chance.randrange(1000)}", text) + "\n"

    assert answer("diff", "-", stdin=printed(steps) + printed(steps))["same"]
    for name in chance.sample(list(steps), 4):
        swapped = steps | {name: (steps[name][0][::-1], steps[name][1])}
        assert answer("diff", "-", stdin=printed(steps) + printed(swapped), status=1)["changes"]


def test_another_operator_is_one_change():
    found = changed(("relu", "tanh"))
    assert brief(found) == [("changed", "a", "aten.relu.default -> aten.tanh.default")]
    assert found["counts"] == {"aten.relu.default": -1, "aten.tanh.default": 1}


def test_an_added_operator_is_one_change():
    assert brief(changed(("d = c @ w", "e = c.exp()\nd = e @ w"))) == [("added", "e")]


def test_an_option_of_an_operator_counts():
    assert brief(changed(("softmax(1)", "softmax(0)"))) == [("changed", "b", "dim 1 -> 0")]


def test_shapes_and_flops_are_reported():
    found = changed(arguments=ARGUMENTS.replace("16, 4", "16, 6"))
    assert brief(found) == [
        ("changed", "w", "type f32[16, 4] -> f32[16, 6]"),
        ("changed", "d", "type f32[8, 4] -> f32[8, 6]"),
    ]
    assert (found["old"]["flops"], found["new"]["flops"]) == (1024, 1536)


def test_dtypes_are_reported():
    assert ("changed", "c", "type f32[8, 16] -> bf16[8, 16]") in brief(
        changed(arguments=ARGUMENTS.replace("f32", "bf16"))
    )


def test_a_vendors_kernel_differs_from_its_plain_equivalent():
    arguments = 'x: "f32[8, 4]", w: "f32[2, 4]", b: "f32[2]"'
    calls = "aten.linear.default(x, w, b)", "mkl._mkl_linear.default(x, w, w, b, 8)"
    text = "\n".join(written(arguments, f"y = torch.ops.{call}", "return (y,)") for call in calls)
    assert "mkl._mkl_linear" in invoke("diff", "-", stdin=text).stdout


def test_what_cannot_be_read_is_still_counted():
    text = "\n".join(written(ARGUMENTS, f"z = torch.ops.mine.{op}.default(x)", "return (z, y.exp())") for op in "fg")
    found = answer("diff", "-", stdin=text, status=1)
    assert found["counts"] == {"mine.f": -1, "mine.g": 1} and "can't be read" in found["notes"][0]


def test_two_files_and_a_choice_of_graphs(tmp_path):
    (one := tmp_path / "one.txt").write_text(dump())
    (three := tmp_path / "three.txt").write_text(dump(width=8) + dump() + dump(width=8))
    assert answer("diff", one, three, "--graph", "1,2")["same"] and answer("diff", three, "--graph", "1,3")["same"]
    assert "FLOPs: -16.4 kFLOP (-66.7%)" in invoke("diff", one, three, "--graph", 1).stdout
    assert "holds 3 graphs" in refusal("diff", one, three) and "Name a second source" in refusal("diff", one)
    assert "no graph 4" in refusal("diff", three, "--graph", "1,4")


def test_a_built_in_model_is_the_same_as_itself():
    assert answer("diff", "dcn", "dcn", "--preset", "small")["same"]


def test_a_graph_longer_than_the_window_keeps_its_changes_few(monkeypatch):
    monkeypatch.setattr(align, "_WINDOW", 40)
    ops = random.Random(0).choices(["sin", "cos", "tanh"], k=300)
    edited = ["exp" if at % 50 == 7 else op for at, op in enumerate(ops)]
    edited.insert(120, "relu")
    text = "".join(written(ARGUMENTS, *(f"x = x.{op}()" for op in chain), "return (x,)") for chain in (ops, edited))
    kinds = sorted(change["kind"] for change in answer("diff", "-", stdin=text, status=1)["changes"])
    assert kinds == ["added", *["changed"] * 6]
