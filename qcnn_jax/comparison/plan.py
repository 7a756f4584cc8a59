"""The runs of a comparison: their seeds, folds, settings and directories."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from qcnn_jax.comparison.layout import get_run_directory
from qcnn_jax.comparison.tuning import Candidate, Grid, list_candidates
from qcnn_jax.comparison.variants import Variant, format_settings
from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import FORMAT_VERSION, RunDirectory

_MAX_SEEDS = 1000
_MAX_RUNS = 4096


class Trial(NamedTuple):
    """The runs of one variant on one fold, with one candidate of the search."""

    variant: Variant
    fold: int
    candidate: Candidate

    @property
    def name(self) -> str:
        """The variant's name and the tuned values."""
        return f"{self.variant.name} {format_settings(self.candidate)}".rstrip()

    def create_config(self) -> ConfigDict:
        """Returns the settings of its reported runs, but for their seeds."""
        fold = {"data.fold": self.fold} if self.fold else {}
        return update_config(self.variant.config, {**self.candidate, **fold})


@dataclasses.dataclass(frozen=True)
class Plan:
    """What each variant is trained with.

    Attributes:
        fold_count: The number of cross-validation folds, or 0 for the config's own splits.
    """

    root: Path
    first_seed: int
    seed_count: int
    tuning_seed_count: int
    fold_count: int
    grid: Grid

    @property
    def folds(self) -> range:
        """The index of each fold. There is one without cross-validation."""
        return range(self.fold_count or 1)

    def check_size(self, variant_count: int) -> None:
        """Raises `UserError` for too few seeds, or too many runs."""
        counts = {"--seeds": self.seed_count, "--tune_seeds": self.tuning_seed_count}
        for flag, count in counts.items():
            if not 1 <= count <= _MAX_SEEDS:
                raise UserError(f"{flag} must be from 1 to {_MAX_SEEDS:,}, got {count}.")
        if (run_count := self._count_runs(variant_count)) > _MAX_RUNS:
            raise UserError(
                f"{variant_count} variants with --seeds={self.seed_count}, and any --folds and "
                f"--tune, are {run_count:,} runs, and a comparison takes at most {_MAX_RUNS:,}."
            )

    def _count_runs(self, variant_count: int) -> int:
        tuning_count = len(list_candidates(self.grid)) * len(self._list_seeds(is_tuning=True))
        return variant_count * len(self.folds) * (self.seed_count + tuning_count)

    def list_trials(self, variant: Variant, fold: int) -> list[Trial]:
        """Returns a trial for each candidate."""
        return [Trial(variant, fold, candidate) for candidate in list_candidates(self.grid)]

    def list_runs(self, trial: Trial, *, is_tuning: bool = False) -> dict[int, RunDirectory]:
        """Returns the directory of each reported seed of `trial`, or of each tuning seed."""
        return {
            seed: get_run_directory(
                self.root, trial.name, seed, trial.fold, self.fold_count, is_tuning=is_tuning
            )
            for seed in self._list_seeds(is_tuning=is_tuning)
        }

    def find_format_version(self, variants: Sequence[Variant]) -> int:
        """Returns the version that the comparison began with, so that all its runs share splits."""
        started = []
        for run in self._iterate_runs(variants):
            run.check_usable()
            if run.has_checkpoint:
                started.append(run.read_manifest()["format_version"])
        return min(started, default=FORMAT_VERSION)

    def _iterate_runs(self, variants: Sequence[Variant]) -> Iterator[RunDirectory]:
        for variant in variants:
            for fold in self.folds:
                for trial in self.list_trials(variant, fold):
                    yield from self.list_runs(trial).values()
                    yield from self.list_runs(trial, is_tuning=True).values()

    def _list_seeds(self, *, is_tuning: bool) -> Sequence[int]:
        if not is_tuning:
            return range(self.first_seed, self.first_seed + self.seed_count)
        # Beyond any reported seed, so that adding seeds later keeps the search and its choice.
        start, count = self.first_seed + _MAX_SEEDS, self.tuning_seed_count if self.grid else 0
        return [(start + index) % 2**32 for index in range(count)]
