"""Formatting of tables as Markdown."""

from pathlib import Path

RESULTS = Path(__file__).parents[2] / "results"

# Each row maps the headings to its cells.
type Table = list[dict[str, str]]


def format_markdown(table: Table) -> str:
    """Formats `table`, and right-aligns each column whose cells all start with a number."""
    if not table:
        return "Not measured."

    def is_numeric(heading: str) -> bool:
        cells = (row[heading].lstrip("*+-") for row in table)
        return all(cell[0].isdecimal() for cell in cells if cell)

    separator = "".join("|---:" if is_numeric(heading) else "|---" for heading in table[0])
    header, *rows = (f"| {' | '.join(cells)} |" for cells in (table[0], *map(dict.values, table)))
    return "\n".join([header, f"{separator}|", *rows])
