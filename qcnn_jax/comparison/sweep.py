"""`compare`: tuning and training variants over seeds, sizes and folds."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from qcnn_jax.comparison import capacity
from qcnn_jax.comparison.checks import check_variants
from qcnn_jax.comparison.execution import JobRunner
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.layout import Layout, write_layout
from qcnn_jax.comparison.matching import MEASURES
from qcnn_jax.comparison.plan import Plan
from qcnn_jax.comparison.records import Comparison
from qcnn_jax.comparison.results import check_output_directory, save_comparison, summarize_runs
from qcnn_jax.comparison.schedule import create_searches
from qcnn_jax.comparison.tuning import Grid, create_grid
from qcnn_jax.comparison.variants import Variant, create_variants
from qcnn_jax.config import load_config, update_config
from qcnn_jax.data.request import Arrays
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime.console import deduplicate_notices
from qcnn_jax.runtime.files import PathLike, expand_path
from qcnn_jax.training.trainer import prepare_config


@deduplicate_notices()
def compare(
    config: ConfigDict | str,
    workdir: PathLike,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    tune: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    tune_seeds: int | None = None,
    sizes: Sequence[float] | None = None,
    match: str | None = None,
    folds: int | None = None,
    jobs: int | None = None,
    data: Arrays | None = None,
) -> Comparison:
    """Trains each variant with several seeds, and compares it with the first.

    Every variant is checked before any trains. The same call again resumes. A run that diverges
    is marked in the table, and its variant cannot be better or best.

    Args:
        config: The settings that the variants share, or a name for `load_config`.
        workdir: The directory for the runs and the table.
        vary: The values of each dotted key. Every combination is a variant.
        variants: The settings of each named variant, by dotted key. They combine with `vary`.
        tune: The candidates for each dotted key. Each variant tries every combination with other
            seeds, and its reported runs use the best on validation data.
        seeds: The number of reported runs of each variant, with seeds from `config.seed` on.
        tune_seeds: The number of runs of each candidate, by default 1.
        sizes: Repeats the comparison with each of these as `model.width`.
        match: "parameters" or "multiply_adds" scales each later variant's `model.width` until
            that count is within 10% of the first one's.
        folds: The number of cross-validation folds, which divide the training split.
        jobs: The number of concurrent runs. The default fills the machine.
        data: Arrays to train on, as for `train`.

    Returns:
        A row for each variant and size, and the conclusions.

    Raises:
        UserError: No variant reads a key that is set, varied or tuned, two variants are the same
            program, no width matches, every candidate of a variant diverges, or a run fails as in
            `train`, other than by diverging.

    Example:
        ```py
        vary = {"model.algebra": ["real", "quaternion"]}
        tune = {"optimizer.learning_rate": [0.001, 0.003, 0.01]}
        comparison = qcnn_jax.compare("demo", "runs/algebras", vary, tune=tune, match="parameters")
        print(comparison.answer)
        ```
    """
    capacity.check_job_count(jobs)
    if jobs != 1:
        capacity.initialize_backend_for_workers()
    if jax.process_count() > 1:
        raise UserError("A comparison runs in one process. Train its runs, then compare those.")
    config = load_config(config) if isinstance(config, str) else config
    config, grid = _apply_folds(config, folds), create_grid(config, tune or {})
    if tune_seeds is not None and not grid:
        raise UserError(f"--tune_seeds={tune_seeds} has no effect without --tune.")
    all_variants = [
        variant._replace(config=prepare_config(variant.config, data))
        for variant in create_variants(config, vary or {}, variants, sizes)
    ]
    _check_conflicts(all_variants, grid, match)
    tune_seeds = 1 if tune_seeds is None else tune_seeds
    plan = Plan(expand_path(workdir), config.seed, seeds, tune_seeds, folds or 0, grid)
    plan.check_size(len(all_variants))
    check_output_directory(plan.root, with_layout=True)

    runs = _train_variants(all_variants, plan, match, jobs, data)
    layout = Layout(runs, {variant.name: variant.size for variant in all_variants}, grid, match)
    comparison = summarize_runs(layout)
    check_output_directory(plan.root, with_layout=True)
    write_layout(plan.root, layout)
    save_comparison(comparison, plan.root)
    return comparison


def _train_variants(
    variants: Sequence[Variant],
    plan: Plan,
    match: str | None,
    job_count: int | None,
    arrays: Arrays | None,
) -> dict[str, list[RunDirectory]]:
    """Checks, tunes and trains `variants`. Returns the reported runs of each, by name."""
    format_version = plan.find_format_version(variants)
    builder = ExperimentBuilder(format_version, arrays)
    searches = create_searches(check_variants(variants, plan, builder, match), plan, builder)
    tuning_jobs = [job for x in searches for job in itertools.chain(*x.tuning_jobs)]
    # The first candidate estimates the steps of the one that will be selected.
    expected_jobs = tuning_jobs + [job for x in searches for job in x.reported_jobs[0]]
    total_steps, total_jobs = sum(job.step_count for job in expected_jobs), len(expected_jobs)
    with JobRunner(job_count, arrays, format_version, total_steps, total_jobs, builder) as runner:
        if tuning_jobs:
            runner.run(tuning_jobs)
        selected = [search.select_jobs(plan.grid) for search in searches]
        runner.run([*itertools.chain(*selected)])
    runs: dict[str, list[RunDirectory]] = {}
    for search, jobs in zip(searches, selected, strict=True):
        runs.setdefault(search.variant.name, []).extend(job.run_directory for job in jobs)
    return runs


def _apply_folds(config: ConfigDict, folds: int | None) -> ConfigDict:
    if folds is None:
        return config
    if not 2 <= folds <= 100:
        raise UserError(f"--folds must be from 2 to 100, got {folds}.")
    if config.data.folds or config.data.fold:
        raise UserError("--folds sets data.folds and data.fold, so they cannot be set too.")
    return update_config(config, {"data.folds": folds})


def _check_conflicts(variants: Sequence[Variant], grid: Grid, match: str | None) -> None:
    """Raises `UserError` if two options set the same key."""
    first = variants[0]
    claimed_keys = {*first.varied_keys, *(key for x in variants for key in x.own_keys)}
    if keys := sorted(claimed_keys & grid.keys()):
        raise UserError(f"--tune selects {keys[0]}, so --vary and --variant cannot set it too.")
    if first.size and "model.width" in grid:
        raise UserError("--sizes sets model.width, so that cannot be tuned too.")
    if match is not None:
        get_choice(MEASURES, match, "--match")
        scaled_keys = {key for x in variants if x.own_keys != first.own_keys for key in x.own_keys}
        if "model.width" in {*first.varied_keys, *grid, *scaled_keys}:
            raise UserError("--match sets model.width, so that cannot vary too.")
