"""`compare_runs`: reading finished runs into a comparison, and saving it."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from qcnn_jax.comparison import layout, tables
from qcnn_jax.comparison.layout import Layout
from qcnn_jax.comparison.records import Comparison
from qcnn_jax.comparison.statistics import compare_variants
from qcnn_jax.comparison.variant_runs import (
    find_model_difference,
    get_variant_key,
    read_metric,
    read_variant,
)
from qcnn_jax.comparison.variants import format_settings
from qcnn_jax.config import flatten_config
from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runs.directory import MANIFEST_NAME, RunDirectory
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import PathLike, expand_path, write_atomically
from qcnn_jax.training.settings import get_saved_result_settings

# With more differing keys than this, a variant is named by its directory.
_MAX_NAME_KEYS = 3


def compare_runs(workdirs: Sequence[PathLike], output: PathLike | None = None) -> Comparison:
    """Compares finished runs. Those that differ only in their seed or fold are one variant.

    Args:
        workdirs: Run directories, or directories that contain some. The first is the baseline.
            The directory of a finished `compare`, alone, gives the table of that call.
        output: A directory to save the table in, as `compare` does.

    Returns:
        A row for each variant, and the conclusions.

    Raises:
        UserError: A run is unfinished, a seed occurs twice in a variant, the seeds of a variant
            come from different model code, or two variants are the same program.

    Example:
        ```py
        qcnn_jax.compare_runs(["runs/real", "runs/quaternion"]).rows[1].difference
        ```
    """
    recorded = _read_recorded_layout(expand_path(workdirs[0])) if len(workdirs) == 1 else None
    comparison = summarize_runs(recorded or Layout(_group_runs(workdirs)))
    if output is not None:
        save_comparison(comparison, expand_path(output))
    return comparison


def _read_recorded_layout(root: Path) -> Layout | None:
    """Returns the layout of the finished comparison in `root`, if there is one."""
    if not (recorded := layout.read_layout(root)):
        return None
    # A run that stopped early keeps its train.epochs when the comparison is extended.
    ignored_keys = {"train.epochs", *recorded.grid}
    for runs in recorded.runs.values():
        if len({repr(get_variant_key(run, ignored_keys)) for run in runs}) > 1:
            raise UserError(
                f"The runs in {runs[0].path.parent} no longer have the same settings and data. "
                "Name the directories of the variants to compare."
            )
    recorded_paths = {run.path for runs in recorded.runs.values() for run in runs}
    if omitted := [str(run.path) for run in _find_runs(root) if run.path not in recorded_paths]:
        log_info(f"Omitting {format_truncated_list(omitted)}: not in the last table of {root}.")
    return recorded


def _group_runs(workdirs: Sequence[PathLike]) -> dict[str, list[RunDirectory]]:
    """Returns the runs of each variant, by name, in the order of their first occurrence."""
    groups: dict[str, list[RunDirectory]] = {}
    for workdir in workdirs:
        recorded = _read_recorded_layout(expand_path(workdir))
        for run in itertools.chain(*recorded.runs.values()) if recorded else _find_runs(workdir):
            groups.setdefault(repr(get_variant_key(run)), []).append(run)
    if not groups:
        raise UserError("Name the runs to compare. Tuning runs do not count: none is tested.")
    first_runs = [group[0] for group in groups.values()]
    _reject_identical_custom_models(first_runs)
    return dict(zip(_name_variants(first_runs), groups.values(), strict=True))


def summarize_runs(table: Layout) -> Comparison:
    """Compares the finished runs of `table`."""
    records = [read_metric(runs[0]) for runs in table.runs.values()]
    metrics = sorted({record["name"] for record in records})
    if len(metrics) > 1:
        raise UserError(f"These runs have different metrics: {format_truncated_list(metrics)}.")
    variants = [
        read_variant(name, runs, table.sizes.get(name), table.grid)
        for name, runs in table.runs.items()
    ]
    fold_count = len(variants[0].selection.fold_choices)
    return compare_variants(
        variants,
        metrics[0],
        higher_is_better=records[0]["higher_is_better"],
        match=table.match,
        folds=fold_count if fold_count > 1 else None,
    )


def check_output_directory(root: Path, *, with_layout: bool = False) -> None:
    """Raises `UserError` if saving a comparison in `root` would overwrite a user's file."""
    if root.exists() and not root.is_dir():
        raise UserError(f"The workdir {root} is a file. Choose a directory.")
    markers = {name: marker for name, (_, marker) in tables.OUTPUT_FILES.items()}
    if with_layout:
        markers[layout.LAYOUT_NAME] = layout.LAYOUT_MARKER
    for name, marker in markers.items():
        if (path := root / name).exists() and not layout.has_marker(path, marker):
            raise UserError(f"{path} would be overwritten. Choose another workdir.")


def save_comparison(comparison: Comparison, root: Path) -> None:
    """Writes the table in each format."""
    check_output_directory(root)
    for name, (format_table, _) in tables.OUTPUT_FILES.items():
        write_atomically(root / name, format_table(comparison))
    log_info(f"Saved {', '.join(tables.OUTPUT_FILES)} in {root}")


def _find_runs(workdir: PathLike) -> list[RunDirectory]:
    """Returns the runs in `workdir`, without tuning runs."""
    root = expand_path(workdir)
    for pattern in (MANIFEST_NAME, f"*/{MANIFEST_NAME}", f"*/*/{MANIFEST_NAME}"):
        if manifests := sorted(root.glob(pattern)):
            runs = [RunDirectory(path.parent) for path in manifests]
            return [run for run in runs if not layout.is_tuning_run(run)]
    raise UserError(f"{root} is not a run directory, and contains none.")


def _reject_identical_custom_models(runs: Sequence[RunDirectory]) -> None:
    """Raises `UserError` for variants that differ only in keys that their custom model ignores."""
    custom_runs = [run for run in runs if "model" in run.read_manifest()]
    for first, second in itertools.combinations(custom_runs, 2):
        first_key, second_key = get_variant_key(first), get_variant_key(second)
        differing = [key for key in first_key if first_key[key] != second_key[key]]
        only_model_keys = all(key.startswith(("model.", "train.precision")) for key in differing)
        if only_model_keys and not find_model_difference(first, second):
            raise UserError(
                f"{first.path} and {second.path} are the same program on the same data, so there "
                f"is nothing to compare. The model does not read {', '.join(differing)}."
            )


def _name_variants(runs: Sequence[RunDirectory]) -> list[str]:
    configs = [run.read_config() for run in runs]
    settings = [get_saved_result_settings(config) for config in configs]
    keys = [
        key
        for key in flatten_config(configs[0])
        if key not in ("seed", "data.fold")
        and len({values[key] for values in settings if key in values}) > 1
    ]
    names = [format_settings({key: x[key] for key in keys}) for x in map(flatten_config, configs)]
    if 0 < len(keys) <= _MAX_NAME_KEYS and len(set(names)) == len(names):
        return names
    common_parent = os.path.commonpath([run.path.parent for run in runs])
    return [str(run.path.relative_to(common_parent)) for run in runs]
