import csv
import dataclasses
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from qcnn_jax.comparison import tables
from qcnn_jax.comparison.figure import format_figure
from qcnn_jax.comparison.latex import escape_latex, format_latex
from qcnn_jax.comparison.statistics import Comparison, Interval, Row

RATE = "optimizer.learning_rate"
NAMES = ["(a)_b & 5% $x^2$", r"[1]\input{x}#~", '*<script>|"`--', "_é中λ🙂\x1b\udcff"]


def create_row(label, size, index):
    return Row(
        variant=f"model.algebra={label}",
        seeds=5,
        validation=Interval(0.9, 0.01),
        test=Interval(0.8 + size / 10 - index / 50, 0.008),
        difference=Interval(-index / 50, 0.011) if index else None,
        verdict="worse" if index else "",
        width=size,
        parameters=int(40_000 * size**2),
        mismatch=-0.01 * index,
        multiply_adds=int(3e6 * size**2 * (1 + index)),
        images_per_second=1234.5,
        label=label,
        size=size,
        is_baseline=not index,
        tuned={RATE: 0.03 if index else 0.01},
        tuned_at_edge=(RATE,) if index else (),
        executed_multiply_adds=int(2e6 * size**2 * (1 + index)),
    )


def create_comparison(labels=("real", "quaternion"), sizes=(0.25, 0.5, 1)):
    rows = [create_row(label, size, index) for size in sizes for index, label in enumerate(labels)]
    return Comparison("accuracy", rows, None, ["A finding."], "The answer.", is_tuned=True)


def read_svg_texts(comparison):
    root = ElementTree.fromstring(format_figure(comparison))
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def test_text_shows_tuned_values_and_marks_an_edge():
    lines = tables.format_text(create_comparison(sizes=[1])).splitlines()
    assert re.split(r"\s\s+", lines[0])[:3] == ["variant", "size", "learning rate"]
    assert lines[2].split()[:3] == ["quaternion", "1", "0.03*"]
    assert "* marks a tuned value at the edge" in lines[4]
    assert lines[5:] == ["The answer.", "A finding."]


def test_mismatch_stands_beside_the_matched_count():
    comparison = dataclasses.replace(create_comparison(sizes=[1]), match="multiply_adds")
    assert "40,000  6,000,000 (-1.0%)" in tables.format_text(comparison)


def test_csv_has_a_row_for_each_variant_and_size():
    records = csv.DictReader(io.StringIO(tables.format_csv(create_comparison()).decode()))
    assert [(x["label"], x["size"], x["tuned"], x["tuned_at_edge"]) for x in records][2:4] == [
        ("real", "0.5", f"{RATE}=0.01", ""),
        ("quaternion", "0.5", f"{RATE}=0.03", RATE),
    ]


def test_page_and_notebook_lead_with_the_answer_and_escape_names():
    comparison = create_comparison(NAMES)
    fragment, page = comparison._repr_html_(), tables.format_page(comparison).decode()
    assert "<html" not in fragment
    for html in (fragment, page):
        assert html.index("The answer.") < html.index("<table") < html.index("A finding.")
        assert html.count("<tr") == 13
        assert "<script" not in html


def test_figure_shows_names_as_text_and_is_reproducible():
    comparison = create_comparison(NAMES)
    expected = {"Parameters", "Multiply-adds per example", "Test accuracy %", *NAMES[:3]}
    assert {*expected, r"_é中λ🙂\x1b\udcff"} <= set(read_svg_texts(comparison))
    assert format_figure(comparison) == format_figure(comparison)


def test_every_file_is_written_when_all_runs_diverged():
    missing = dict.fromkeys(["test", "validation", "difference", "multiply_adds"])
    rows = [
        dataclasses.replace(x, diverged_seeds=(0,), **missing) for x in create_comparison().rows
    ]
    for format_file, marker in tables.OUTPUT_FILES.values():
        assert marker.encode() in format_file(Comparison("rmse", rows, None, []))[:256]


def test_latex_escapes_every_special_character():
    assert escape_latex("a_b & 5% é中λ") == r"a\_b \& 5\% \'{e}{[U+4E2D]}$\lambda$"
    source = format_latex(create_comparison(NAMES)).decode("ascii")
    assert source.count(r"\midrule") == 3
    assert r"\input{" not in source
    assert {len(re.findall(r"(?<!\\)&", x)) for x in source.splitlines() if r"\\" in x} == {7}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_any_name(tmp_path):
    every_character = "".join(map(chr, range(0x400)))
    names = [*NAMES, *(every_character[start : start + 32] for start in range(0, 0x400, 32))]
    (tmp_path / "table.tex").write_bytes(format_latex(create_comparison(names, sizes=[1])))
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
    (tmp_path / "paper.tex").write_text(document + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout
