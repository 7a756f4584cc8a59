"""Rewrites the tables and charts of the docs from `results/`."""

from benchmarks.pages import build_pages

for path, text in build_pages().items():
    path.write_text(text, encoding="utf-8")
