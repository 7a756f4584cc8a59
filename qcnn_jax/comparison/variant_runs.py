"""Reading the finished runs of one variant, without importing any custom code."""

import itertools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from qcnn_jax.comparison.intervals import pool_folds
from qcnn_jax.comparison.statistics import VariantResults
from qcnn_jax.comparison.tuning import Grid, Selection
from qcnn_jax.config import flatten_config
from qcnn_jax.errors import UserError, format_truncated_list, get_choice
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.tasks import TASKS
from qcnn_jax.tasks.probing import find_fingerprint_difference
from qcnn_jax.tasks.saved_model import build_saved_model
from qcnn_jax.training.divergence import read_divergence
from qcnn_jax.training.jackknife import PseudoValues, read_pseudo_values
from qcnn_jax.training.settings import check_choices, get_saved_result_settings

_RATE_KEY = "optimizer.learning_rate"
_COUNT_KEYS = ("parameters", "multiply_adds", "executed_multiply_adds")


def read_metric(run: RunDirectory) -> dict[str, Any]:
    """Returns the record of the metric that selected a run's checkpoint."""
    # Formats 1 and 2 have no such record, and only built-in tasks.
    if record := run.read_manifest().get("metric"):
        return record
    return get_choice(TASKS, run.read_config().task, "task").describe_metric(run.read_config())


def get_variant_key(run: RunDirectory, ignored_keys: Collection[str] = ()) -> dict[str, Any]:
    """Returns what the runs of one variant have in common, without `ignored_keys`."""
    config, manifest = run.read_config(), run.read_manifest()
    check_choices(config)
    # Each fold has its own fingerprint, which `_arrange_runs` checks.
    data = None if config.data.folds else manifest["data"]["fingerprint"]
    key = get_saved_result_settings(config) | {"data": data, "format": manifest["format_version"]}
    return {name: x for name, x in key.items() if name not in ("seed", "data.fold", *ignored_keys)}


def find_model_difference(first: RunDirectory, second: RunDirectory) -> str | None:
    """Describes how the custom code of two runs differs, if it does."""
    return find_fingerprint_difference(*(run.read_manifest()["model"] for run in (first, second)))


def read_variant(
    name: str, runs: Sequence[RunDirectory], size: float | None, grid: Grid
) -> VariantResults:
    """Reads `runs`, which differ only in their seed, their fold, and the keys of `grid`."""
    metric, seed_runs = read_metric(runs[0]), _arrange_runs(runs)
    test_key = f"test_{metric['name']}"
    results = {
        seed: _average_folds([_read_result(run) for run in fold_runs], metric["name"])
        for seed, fold_runs in seed_runs.items()
    }
    fold_runs = next(iter(seed_runs.values()))
    config, first_result = fold_runs[0].read_config(), next(iter(results.values()))
    if "multiply_adds" not in first_result and not is_import_path(config.model.name):
        first_result["multiply_adds"] = build_saved_model(fold_runs[0]).multiply_adds
    diverged_seeds = tuple(sorted(seed for seed, x in results.items() if test_key not in x))
    pseudo_values = None
    if not diverged_seeds:
        metrics = [result[test_key] for result in results.values()]
        pseudo_values = _read_pseudo_values(list(seed_runs.values()), metrics)
    fold_settings = [flatten_config(run.read_config()) for run in fold_runs]
    conditions = repr([fold_settings[0][key] for key in metric["evaluation_keys"]])
    return VariantResults(
        name,
        list(results.values()),
        config.model.width,
        {split: _hash_split(fold_runs, split, conditions) for split in ("validation", "test")},
        diverged_seeds,
        pseudo_values,
        size,
        Selection(grid, [{key: values[key] for key in grid} for values in fold_settings]),
        None if _RATE_KEY in grid else config.optimizer.learning_rate,
        family=name if _RATE_KEY in grid else repr(get_variant_key(runs[0], {_RATE_KEY, *grid})),
    )


def _arrange_runs(runs: Sequence[RunDirectory]) -> dict[int, list[RunDirectory]]:
    """Returns the runs of each seed, by fold. Raises `UserError` unless they can be pooled."""
    indexed = {(x.seed, x.data.fold): run for run in runs for x in [run.read_config()]}
    paths = format_truncated_list([str(run.path) for run in runs])
    if len(indexed) < len(runs):
        raise UserError(
            f"A seed would count twice among {paths}. They are one variant, since they agree "
            "on every setting that has an effect."
        )
    seeds, folds = dict.fromkeys(x for x, _ in indexed), sorted({x for _, x in indexed})
    if missing := [key for key in itertools.product(seeds, folds) if key not in indexed]:
        raise UserError(
            f"Seed {missing[0][0]} lacks data.fold={missing[0][1]} among {paths}. Every seed of a "
            "variant needs the same folds."
        )
    for fold in folds:
        for first, second in itertools.pairwise(indexed[seed, fold] for seed in seeds):
            _check_same_inputs(first, second)
    return {seed: [indexed[seed, fold] for fold in folds] for seed in seeds}


def _check_same_inputs(first: RunDirectory, second: RunDirectory) -> None:
    manifests, change = [first.read_manifest(), second.read_manifest()], ""
    if len({manifest["data"]["fingerprint"] for manifest in manifests}) > 1:
        change = "the data changed between them"
    elif all("model" in x for x in manifests) and (edit := find_model_difference(first, second)):
        change = f"the model's code changed between them: {edit}"
    if change:
        raise UserError(
            f"{first.path} and {second.path} have the same settings, but {change}. They cannot be "
            "pooled as one variant."
        )


def _read_result(run: RunDirectory) -> Mapping[str, Any]:
    if (result := read_divergence(run) or run.read_result()) is None:
        raise UserError(
            f"The run {run.path} has no result.json. Resume it with `qcnn train`, or omit it."
        )
    if "problem" not in result and f"test_{read_metric(run)['name']}" not in result:
        raise UserError(f"The run {run.path} is a tuning run, which has no test result. Omit it.")
    return result


def _average_folds(results: Sequence[Mapping[str, Any]], metric: str) -> dict[str, Any]:
    """Returns the result of one seed. It has only the counts if a fold diverged."""
    merged = {key: results[0][key] for key in _COUNT_KEYS if key in results[0]}
    if all(math.isfinite(result.get(f"test_{metric}", math.nan)) for result in results):
        for key in (f"test_{metric}", f"validation_{metric}", "images_per_second"):
            if all(key in result for result in results):
                merged[key] = statistics.fmean(result[key] for result in results)
    return merged


def _read_pseudo_values(
    seed_runs: Sequence[Sequence[RunDirectory]], metrics: Sequence[float]
) -> PseudoValues | None:
    """Returns those of all folds, centered on `metrics`, if every seed has the same units."""
    rows, hashes = [], set()
    for fold_runs, metric in zip(seed_runs, metrics, strict=True):
        folds = [x for x in map(read_pseudo_values, fold_runs) if x]
        if len(folds) < len(fold_runs):
            return None
        values = pool_folds([fold.values for fold in folds])
        rows.append(values - values.mean() + metric)
        hashes.add("".join(fold.units_hash for fold in folds))
    return PseudoValues(np.array(rows), *hashes) if len(hashes) == 1 else None


def _hash_split(fold_runs: Sequence[RunDirectory], split: str, conditions: str) -> set[str]:
    """Not every run records a hash for each split, but all have the fingerprint of the dataset."""
    records = [run.read_manifest()["data"] for run in fold_runs]
    return {
        "".join(record[key] for record in records) + conditions
        for key in ("fingerprint", split)
        if all(key in record for record in records)
    }
