"""The jobs of a comparison: first the search, then the reported runs of what it selects."""

import dataclasses
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from qcnn_jax.comparison import tuning
from qcnn_jax.comparison.execution import Job
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.plan import Plan, Trial
from qcnn_jax.comparison.variants import Variant, format_settings
from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runtime.console import log_info
from qcnn_jax.training import resume
from qcnn_jax.training.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Search:
    """The jobs of one variant on one fold. Each list has an entry for each candidate.

    Attributes:
        tuning_jobs: The jobs that score the candidate. They are empty without a grid.
        reported_jobs: The jobs to run if it is selected.
    """

    trials: Sequence[Trial]
    tuning_jobs: Sequence[Sequence[Job]]
    reported_jobs: Sequence[Sequence[Job]]

    @property
    def variant(self) -> Variant:
        """The variant whose settings are searched."""
        return self.trials[0].variant

    def select_jobs(self, grid: tuning.Grid) -> Sequence[Job]:
        """Returns the reported jobs of the best candidate, once the tuning jobs have run.

        Each fold selects on its own validation split, since those of other folds hold its test
        examples.
        """
        if not grid:
            return self.reported_jobs[0]
        scores = [
            [tuning.read_validation_score(job.run_directory) for job in jobs]
            for jobs in self.tuning_jobs
        ]
        index = tuning.select_candidate(grid, scores, self.variant.name)
        return self.reported_jobs[index]


def create_searches(
    variants: Sequence[Variant], plan: Plan, builder: ExperimentBuilder
) -> list[Search]:
    """Returns a search for each fold and variant, after checking that its started runs resume."""
    searches = []
    # Fold by fold, and the tuning runs last, because the builder keeps only one dataset.
    for fold in plan.folds:
        reported = [
            [_create_reported_jobs(x, plan, builder) for x in plan.list_trials(variant, fold)]
            for variant in variants
        ]
        for variant, entries in zip(variants, reported, strict=True):
            trials = plan.list_trials(variant, fold)
            tuning_jobs = [
                _create_tuning_jobs(trial, has_validation, plan, builder) if plan.grid else []
                for trial, (_, has_validation) in zip(trials, entries, strict=True)
            ]
            searches.append(Search(trials, tuning_jobs, [jobs for jobs, _ in entries]))
    return searches


def _create_reported_jobs(
    trial: Trial, plan: Plan, builder: ExperimentBuilder
) -> tuple[list[Job], bool]:
    """Returns the jobs, and whether they have a validation split."""
    jobs, experiment = _create_jobs(trial, trial.create_config(), plan.list_runs(trial), builder)
    return jobs, bool(experiment.dataset.validation)


def _create_tuning_jobs(
    trial: Trial, has_validation: bool, plan: Plan, builder: ExperimentBuilder
) -> list[Job]:
    config = trial.create_config()
    if not has_validation:
        config = tuning.add_validation_split(config)
        log_info(
            "There is no validation split, so the tuning runs hold out "
            f"{config.data.validation_fraction:.0%} of the training examples."
        )
    jobs, experiment = _create_jobs(trial, config, plan.list_runs(trial, is_tuning=True), builder)
    if not experiment.dataset.validation:
        raise UserError(
            f"--tune needs a validation split, but {trial.variant.name!r} has no example or group "
            "to spare for one. Add data, or omit --tune."
        )
    return [job._replace(label=f"Tuning {job.label}", is_tested=False) for job in jobs]


def _create_jobs(
    trial: Trial, config: ConfigDict, runs: Mapping[int, RunDirectory], builder: ExperimentBuilder
) -> tuple[list[Job], Experiment]:
    """Returns a job for each seed in `runs`, and the experiment of one."""
    experiment = builder.build(config, *next(iter(runs.items())))
    label = trial.name + (f", fold {config.data.fold}" if config.data.folds else "")
    # The learning rate is an argument of the compiled step.
    static = {key: x for key, x in trial.candidate.items() if key != "optimizer.learning_rate"}
    program_key = f"{trial.variant.name} {format_settings(static)}"
    jobs = []
    for seed, run in runs.items():
        if run.has_checkpoint:
            experiment = builder.build(config, seed, run, previous=experiment)
            resume.check_resumable(experiment, run)
        seeded = update_config(config, {"seed": seed})
        jobs.append(Job(seeded, run, f"{label}, seed {seed}", program_key, experiment.total_steps))
    return jobs, experiment
