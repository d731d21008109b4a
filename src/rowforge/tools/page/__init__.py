"""One self-contained HTML page. It has no script and loads nothing, and all text in it is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from rowforge.runtime.files import replacing
from rowforge.tools import words


def write_page(path: Path, template: str, **content: Any) -> None:
    loader = jinja2.PackageLoader(__name__)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"figure": words.figure, "size": words.size, "arithmetic": words.arithmetic, "count": words.count}
    with replacing(path) as temporary:
        temporary.write_text(pages.get_template(template).render(content), encoding="utf-8", errors="replace")
