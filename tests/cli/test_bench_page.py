from commands import Page, answer, dump, in_new_process


def test_saved_results_make_a_page_and_can_be_compared(tmp_path):
    (source := tmp_path / "<b>.txt").write_text(dump())
    brief = "--contenders", "rowforge,eager", "--rounds", 2, "--seconds", 0, "--threads", 1, "--reuse-caches"
    setup = "from rowforge.tools import workload; workload._MOST_DRAWS = 4"
    done = in_new_process("bench", source, *brief, "--html", tmp_path / "page.html", "--json", setup=setup)
    assert done.returncode == 0, done.stderr
    page = Page(tmp_path / "page.html")
    assert {"bar", "ours", "floor", "region"} <= page.classes and page.is_inert
    assert "<b>.txt, batch 32" in page.text and "against the fastest peer (eager)" in page.text
    (saved := tmp_path / "saved.json").write_text(done.stdout)
    assert [x["time"]["ratio"] for x in answer("compare", saved, saved)["changes"]] == [1]
