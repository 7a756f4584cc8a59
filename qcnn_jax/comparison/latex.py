"""A comparison as a booktabs table, which pdfLaTeX compiles whatever the variants' names."""

import re
import unicodedata

from qcnn_jax.comparison.cells import format_cells, format_legend, format_metric
from qcnn_jax.comparison.statistics import Comparison

LATEX_MARKER = "% A qcnn-jax comparison"
# The other columns would not fit the text width of a paper.
_OMITTED_HEADINGS = re.compile(r"validation .*|seeds|width|executed|examples/s")
_SYMBOLS = {
    **{char: f"\\{char}" for char in "#$%&{}_"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    # In braces, so that they form no ligature and are not read as arguments of a rule or of \\.
    **{char: f"{{{char}}}" for char in "-'[*"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK_LETTERS = {
    *("alpha", "beta", "gamma", "delta", "epsilon", "eta", "theta", "kappa", "lamda", "mu"),
    *("pi", "rho", "sigma", "tau", "phi", "psi", "omega"),
}


def format_latex(comparison: Comparison) -> bytes:
    """Returns a `table` environment, for a document that loads booktabs."""
    cells = format_cells(comparison)
    headings = [heading for heading in cells[0] if not _OMITTED_HEADINGS.fullmatch(heading)]
    columns = "".join("l" if heading in ("variant", "verdict") else "r" for heading in headings)
    lines = [
        rf"{LATEX_MARKER}. Include it with \input, after \usepackage{{booktabs}}.",
        r"\begin{table}",
        r"\footnotesize\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{6pt}",
        rf"\caption{{{escape_latex(_format_caption(comparison, cells))}}}",
        # The box centers a table that is wider than the text.
        rf"\makebox[\linewidth]{{\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _format_line([heading[0].upper() + heading[1:] for heading in headings]),
    ]
    for index, (row, texts) in enumerate(zip(comparison.rows, cells, strict=True)):
        if index == 0 or row.size != comparison.rows[index - 1].size:
            lines.append(r"\midrule")
        lines.append(_format_line([texts[heading] for heading in headings]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]).encode()


def escape_latex(text: str) -> str:
    """Returns ASCII source that typesets `text`. A character that LaTeX lacks becomes U+XXXX."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def _escape_character(char: str) -> str:
    if char in _SYMBOLS or (char.isascii() and char.isprintable()):
        return _SYMBOLS.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    name = unicodedata.name(char, "").removeprefix("GREEK SMALL LETTER ")
    if name.lower() in _GREEK_LETTERS:
        return f"$\\{name.lower().replace('lamda', 'lambda')}$"
    return f"{{[U+{ord(char):04X}]}}"


def _format_line(texts: list[str]) -> str:
    # A hyphen before a leading digit is a minus sign.
    cells = [re.sub(r"(^|\()\{-\}(?=\d)", r"\1$-$", escape_latex(text)) for text in texts]
    # A rule would read a leading parenthesis as its argument.
    return "{}" + " & ".join(cells) + r" \\"


def _format_caption(comparison: Comparison, cells: list[dict[str, str]]) -> str:
    seeds = " or ".join(dict.fromkeys(row["seeds"] for row in cells))
    tuning = "Every variant had the same search on validation data."
    return (
        f"Test {format_metric(comparison)} over {seeds} seeds. {format_legend(comparison)} "
        f"{tuning if comparison.is_tuned else 'The variants were not tuned.'}"
    )
