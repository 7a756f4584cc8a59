"""The tables and charts of the docs, generated from `results/`.

A page marks each table with `<!-- NAME -->` and `<!-- end -->`. Other text is not changed.
"""

import re
from pathlib import Path

from benchmarks.pages import accuracy, charts, speed
from benchmarks.pages.tables import RESULTS, format_markdown

_DOCS = RESULTS.parent / "docs"
_PLACEHOLDER = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def build_pages() -> dict[Path, str]:
    """Returns the expected content of each generated file, by path."""
    tables = accuracy.tables() | speed.build_tables()

    def fill_placeholder(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{format_markdown(tables.pop(match[1]))}\n<!-- end -->"

    paths = _DOCS / "results.md", _DOCS / "speed.md"
    pages = {
        path: _PLACEHOLDER.sub(fill_placeholder, path.read_text(encoding="utf-8")) for path in paths
    }
    if tables:
        raise ValueError(f"No page has a placeholder for the tables {', '.join(tables)}.")
    return pages | {
        _DOCS / "speed.svg": charts.draw_speedups(speed.get_training_speedups()),
        _DOCS / "curve.svg": charts.draw_learning_curves(**accuracy.curves()),
    }
