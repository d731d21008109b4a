import pytest
from commands import Page, answer, dump, invoke, refusal

from rowforge.models import MODELS
from rowforge.tools import profile, workload
from rowforge.tools.bench import peak


def test_a_dump_too_large_to_allocate_is_summarized():
    (graph,) = answer("show", "-", stdin=dump(width=2**36))["graphs"]
    assert graph["weight_bytes"] == 4 * 17 * 2**36 and graph["flops"] == 2 * 32 * 16 * 2**36
    assert "4.25 TiB" in invoke("show", "-", stdin=dump(width=2**36)).stdout


@pytest.mark.parametrize("name", MODELS)
def test_a_built_in_model_is_summarized_as_it_is_built(name):
    (graph,) = answer("show", name, "--preset", "small", "--batch", 3)["graphs"]
    model = MODELS[name].build(MODELS[name].PRESETS["small"])
    assert graph["weights"] == sum(weight.numel() for weight in (*model.parameters(), *model.buffers()))
    assert graph["batch"] == 3 and graph["flops"] > 0


def test_every_graph_is_shown_unless_one_is_named():
    text = dump(rows=32) + dump(rows=40)
    assert [graph["batch"] for graph in answer("show", "-", stdin=text)["graphs"]] == [32, 40]
    assert [graph["graph"] for graph in answer("show", "-", "--graph", 2, stdin=text)["graphs"]] == [2]


def test_the_plan_says_what_runs_where():
    plan = answer("show", "-", "--plan", stdin=dump())["plan"]
    assert "product" in plan["text"] and plan["fallback_ops"] == []
    assert "cumsum" in invoke("show", "-", "--plan", stdin=dump(last="cumsum.default(addmm, 0)")).stdout


def test_the_script_is_all_that_is_printed(capsys):
    script = invoke("show", "-", "--python", stdin=dump() + dump()).stdout
    exec(script, {"__name__": "__main__"})
    assert script.startswith("# Graph 1 of 2") and "[32, 24]" in capsys.readouterr().out


def test_a_file_name_stays_text(tmp_path):
    path = tmp_path / "[bold]x :smile:.txt"
    path.write_text(dump())
    assert path.name in invoke("show", path).stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-", "--plan", "--python"], "not both"),
        (["dlrm", "--preset", "small", "--python"], "--python applies to dumps"),
        (["."], "directory"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    assert words in refusal("show", *arguments, stdin=dump())


@pytest.fixture
def brief_profiles(monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS", 0.02)
    monkeypatch.setattr(peak, "_PAST_CACHES", 2**22)
    monkeypatch.setattr(peak, "_TRIALS", 1)
    monkeypatch.setattr(workload, "_MOST_DRAWS", 4)


def test_a_profile_adds_up_and_has_a_floor_for_products_and_lookups(brief_profiles):
    found = answer("show", "dlrm", "--preset", "small", "--profile", "--threads", 1)["profile"]
    native, rest = found["regions"]
    assert native["ms"] + rest["ms"] == pytest.approx(found["ms"]) and rest["ms"] > 0
    assert sum(layer["ms"] for layer in native["layers"]) == pytest.approx(native["ms"])
    heavy = [layer for layer in native["layers"] if layer["step"] in ("product", "sum of a bag")]
    assert len(heavy) >= 5 and all(layer["ms"] > 0 and layer["floor_ms"] > 0 for layer in heavy)


def test_a_page_has_the_regions_and_the_profile_and_keeps_text_as_text(brief_profiles, tmp_path):
    source = tmp_path / "<img src=x>.txt"
    source.write_text(dump(last="cumsum.default(addmm, 0)"))
    shown = invoke("show", source, "--profile", "--html", tmp_path / "page.html").stdout
    page = Page(tmp_path / "page.html")
    assert "aten::cumsum" in shown and "aten::cumsum" in page.text and source.name in page.text
    assert {"region", "aten", "bar"} <= page.classes and page.is_inert


def test_a_graph_that_cannot_run_here_is_still_drawn(tmp_path):
    comment = "</title></svg><script>alert(1)</script>"
    text = dump(width=2**36).replace("    addmm:", f"    # File: m.py:3 in f, code: {comment}\n    addmm:")
    assert invoke("show", "-", "--html", tmp_path / "page.html", stdin=text).exit_code == 0
    page = Page(tmp_path / "page.html")
    assert comment in page.text and "without regions" in page.text and page.is_inert
