"""The search that every variant gets: its candidates, and the choice among them."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from qcnn_jax.comparison.variants import check_key_may_differ, format_settings, normalize_values
from qcnn_jax.config import update_config
from qcnn_jax.config.command_line import format_value
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.training.divergence import read_divergence

# The values to try for each dotted key.
type Grid = Mapping[str, Sequence[Any]]
type Candidate = Mapping[str, Any]

_MAX_CANDIDATES = 256
# What tuning runs hold out if the reported runs have no validation split.
_VALIDATION_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Selection:
    """The candidate of `grid` that each fold chose. By default there was no search."""

    grid: Grid = dataclasses.field(default_factory=dict)
    fold_choices: Sequence[Candidate] = ({},)

    @property
    def values(self) -> dict[str, Any]:
        """The most frequent choice for each key."""
        return {key: statistics.mode(x[key] for x in self.fold_choices) for key in self.grid}

    @property
    def edge_keys(self) -> tuple[str, ...]:
        """The keys whose choice is an end of a numeric range. No setting goes below 0."""
        return tuple(
            key
            for key, value in self.values.items()
            if _is_number(value) and value and value in (min(self.grid[key]), max(self.grid[key]))
        )

    def describe(self, name: str) -> list[str]:
        """Returns the findings on the choices of the variant `name`."""
        sentences = [
            f"{name} chose {key}={format_value(self.values[key])}, at the edge of the range, so a "
            "better value may lie beyond it. Extend --tune; finished runs are reused."
            for key in self.edge_keys
        ]
        for key in self.grid:
            choices = [format_value(choice[key]) for choice in self.fold_choices]
            if len(set(choices)) > 1:
                sentences.append(
                    f"The folds of {name} chose {key}={', '.join(choices)}. Each used its own "
                    "choice, and the table shows the most frequent."
                )
        return sentences


def create_grid(config: ConfigDict, tune: Grid) -> dict[str, list[Any]]:
    """Returns `tune` with validated values, in the types that a config holds."""
    grid = {}
    for key, values in tune.items():
        check_key_may_differ(key, "--tune")
        grid[key] = normalize_values(config, key, values, "--tune")
        if len(set(grid[key])) < max(len(grid[key]), 2):
            raise UserError(f"--tune needs two or more distinct values of {key}, got {values}.")
    if (count := math.prod(map(len, grid.values()))) > _MAX_CANDIDATES:
        raise UserError(f"--tune takes at most {_MAX_CANDIDATES} candidates, got {count:,}.")
    return grid


def list_candidates(grid: Grid) -> list[Candidate]:
    """Returns every combination of the values. An empty grid has one, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def add_validation_split(config: ConfigDict) -> ConfigDict:
    """Returns the settings of a tuning run whose reported runs have no validation split.

    It has the same test split, and is judged by its last checkpoint, as they are.
    """
    changes = {"data.validation_fraction": _VALIDATION_FRACTION, "train.select": "last"}
    return update_config(config, changes)


def read_validation_score(run: RunDirectory) -> float:
    """Returns a tuning run's metric, signed so that higher is better, or -inf if it diverged."""
    if read_divergence(run):
        return -math.inf
    metric = run.read_manifest()["metric"]
    if (result := run.read_result()) is None:
        raise UserError(f"The run {run.path} has no result.json. Repeat the command to resume it.")
    return result[f"validation_{metric['name']}"] * (1 if metric["higher_is_better"] else -1)


def select_candidate(grid: Grid, scores: Sequence[Sequence[float]], name: str) -> int:
    """Returns the index of the candidate with the highest mean of its seeds' `scores`.

    Small validation splits often tie. The candidate nearest to the middle of the grid then wins.
    """
    candidates, means = list_candidates(grid), [statistics.fmean(x) for x in scores]
    if max(means) == -math.inf:
        raise UserError(
            f"Every candidate of --tune diverged for {name}, from {format_settings(candidates[0])} "
            f"to {format_settings(candidates[-1])}. Add other values; finished runs are reused."
        )

    def compute_distance(index: int) -> float:
        return sum(
            abs(sorted(grid[key]).index(value) - (len(grid[key]) - 1) / 2)
            for key, value in candidates[index].items()
            if _is_number(value)
        )

    tied = [index for index, mean in enumerate(means) if mean == max(means)]
    return min(tied, key=compute_distance)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
