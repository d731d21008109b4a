"""What the tests of the commands share."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import torch
from typer.testing import CliRunner

from rowforge.cli.main import app


def dump(rows=32, width=24, last="relu.default(addmm)"):
    return f"""
def forward(self, arg0_1: "f32[{width}, 16]", arg1_1: "f32[{width}]", arg2_1: "f32[{rows}, 16]"):
    permute: "f32[16, {width}]" = torch.ops.aten.permute.default(arg0_1, [1, 0])
    addmm: "f32[{rows}, {width}]" = torch.ops.aten.addmm.default(arg1_1, arg2_1, permute)
    last: "f32[{rows}, {width}]" = torch.ops.aten.{last}
    return (last,)
"""


def invoke(*arguments, stdin=None):
    threads = torch.get_num_threads()
    try:
        return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    finally:
        torch.set_num_threads(threads)


def answer(*arguments, stdin=None, status=0):
    result = invoke(*arguments, "--json", stdin=stdin)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def refusal(*arguments, stdin=None):
    result = invoke(*arguments, stdin=stdin)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def in_new_process(*arguments, setup="", stdin=None):
    """For bench, which can't fork from a process that has used OpenMP."""
    script = f"{setup}\nfrom rowforge.cli.main import app\napp()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)


class Page(HTMLParser):
    """What a page says, and whether it could run or load anything."""

    def __init__(self, path):
        super().__init__()
        self.text, self.classes, self.is_inert = "", set(), True
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.classes.update(dict(attributes).get("class", "").split())
        active = [name for name, _ in attributes if name in ("src", "href") or name.startswith("on")]
        self.is_inert &= tag not in ("script", "img", "link", "iframe") and not active

    def handle_data(self, data):
        self.text += data
