"""The directory of a comparison: where its runs are, and which of them form its table."""

import csv
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from qcnn_jax.comparison.tables import CSV_MARKER
from qcnn_jax.comparison.tuning import Grid
from qcnn_jax.comparison.variants import format_directory_name
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import MANIFEST_NAME, RunDirectory
from qcnn_jax.runtime.files import read_json, write_json

LAYOUT_NAME = "comparison_runs.json"
LAYOUT_MARKER = "qcnn-jax comparison"
_TUNING_RUN_NAME = re.compile(r"tuning_(fold\d+of\d+_)?seed\d+")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The reported runs of a table, and the options that they do not record.

    Attributes:
        runs: The runs of each row, by its name and in the table's order.
        sizes: The size of each row that has one.
        grid: The candidates of `tune`.
    """

    runs: Mapping[str, Sequence[RunDirectory]]
    sizes: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    grid: Grid = dataclasses.field(default_factory=dict)
    match: str | None = None


def get_run_directory(
    root: Path,
    name: str,
    seed: int,
    fold: int = 0,
    fold_count: int = 0,
    *,
    is_tuning: bool = False,
) -> RunDirectory:
    """Returns the directory of one run. `name` includes any tuned values."""
    run_name = f"fold{fold}of{fold_count}_seed{seed}" if fold_count else f"seed{seed}"
    if is_tuning:
        root, run_name = root / "tuning", f"tuning_{run_name}"
    return RunDirectory(root / format_directory_name(name) / run_name)


def is_tuning_run(run: RunDirectory) -> bool:
    """Returns whether `run` belongs to a search, and so has no test result."""
    return bool(_TUNING_RUN_NAME.fullmatch(run.path.name))


def has_marker(path: Path, marker: str) -> bool:
    """Returns whether `path` is a file with `marker` near its start, so not a user's file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return marker.encode() in file.read(256)


def write_layout(root: Path, layout: Layout) -> None:
    """Records `layout`, with paths relative to `root` so that the directory can move."""
    rows = []
    for name, runs in layout.runs.items():
        paths = [Path(os.path.relpath(run.path, root.resolve())).as_posix() for run in runs]
        rows.append({"name": name, "size": layout.sizes.get(name), "runs": paths})
    content = {"format": LAYOUT_MARKER, "match": layout.match, "tune": layout.grid, "rows": rows}
    write_json(root / LAYOUT_NAME, content)


def read_layout(root: Path) -> Layout | None:
    """Returns the layout of the finished comparison in `root`, if there is one."""
    path = root / LAYOUT_NAME
    content = read_json(path) if has_marker(path, LAYOUT_MARKER) else {}
    if "rows" not in content:
        return _read_layout_from_table(root)
    try:
        rows = {str(row["name"]): row for row in content["rows"]}
        runs = {name: [RunDirectory(root / x) for x in row["runs"]] for name, row in rows.items()}
        sizes = {name: row["size"] for name, row in rows.items()}
        layout = Layout(runs, sizes, dict(content["tune"]), content["match"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is corrupt: {error!r}. Delete it.") from error
    if not (runs and all(runs.values())):
        raise UserError(f"{path} lists no variants or no runs. Delete it.")
    if missing := [x for group in runs.values() for x in group if not x.manifest_path.exists()]:
        raise UserError(
            f"The comparison in {root} lacks its run {missing[0].path}. Repeat the command that "
            "made it, or name the directories of the variants to compare."
        )
    return layout


def _read_layout_from_table(root: Path) -> Layout | None:
    """Earlier releases recorded the order and the names only in `comparison.csv`."""
    path = root / "comparison.csv"
    if not has_marker(path, CSV_MARKER):
        return None
    groups = {}
    for row in csv.DictReader(path.read_text("utf-8", errors="replace").splitlines()):
        name = row.get("variant", "")
        manifests = sorted((root / format_directory_name(name)).glob(f"seed*/{MANIFEST_NAME}"))
        groups[name] = [RunDirectory(manifest.parent) for manifest in manifests]
    return Layout(groups) if groups and all(groups.values()) else None
