import dataclasses
import json

import numpy as np
import pytest

from qcnn_jax.config import base_config
from qcnn_jax.data import DataSpec, Split
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.tasks import Task
from qcnn_jax.training import jackknife

VALUES = np.random.default_rng(0).normal(size=300)
SPLIT = Split.from_arrays(VALUES[:, None])


def test_pseudo_values_of_mean_are_means_of_equal_units():
    units = np.arange(300) % 6
    actual = jackknife.compute_pseudo_values(lambda x: x["loss"].mean(), {"loss": VALUES}, units)
    np.testing.assert_allclose(actual, VALUES.reshape(50, 6).mean(0))


def test_standard_error_of_rmse_matches_delta_method():
    squares = VALUES**2
    actual = jackknife.compute_pseudo_values(
        lambda x: x["squares"].mean() ** 0.5, {"squares": squares}, np.arange(300)
    )
    assert actual.mean() == pytest.approx(squares.mean() ** 0.5)
    assert actual.std() == pytest.approx(squares.std() / (2 * squares.mean() ** 0.5), rel=0.02)


def test_units_ignore_order_and_keep_groups_and_duplicates_together():
    rows = np.random.default_rng(1).permutation(600) % 300
    units = jackknife.assign_units(SPLIT, 2)
    assert set(np.bincount(units)) == {2, 3}
    assert (jackknife.assign_units(SPLIT.select(rows), 2) == units[rows]).all()
    grouped = dataclasses.replace(SPLIT, groups=(np.arange(300) % 4).astype(str))
    assert (jackknife.assign_units(grouped, 2) == np.arange(300) % 4).all()


class WholeSplitTask(Task):
    def compute_metrics(self, forward, batch, *, train):
        raise NotImplementedError

    def reduce_metrics(self, examples):
        return {"loss": examples["loss"].reshape(300).mean()}


def test_metric_that_is_undefined_on_subset_has_no_pseudo_values(tmp_path):
    run, task = RunDirectory(tmp_path), WholeSplitTask(base_config(), DataSpec((1,), ()))
    assert jackknife.read_pseudo_values(run) is None
    jackknife.save_pseudo_values(run, task, SPLIT, {"loss": VALUES})
    assert jackknife.read_pseudo_values(run) is None


def test_finished_run_has_correctness_of_each_test_example(finished_run):
    values = jackknife.read_pseudo_values(RunDirectory(finished_run)).values
    result = json.loads((finished_run / "result.json").read_text())
    assert (len(values), set(values.round(9))) == (37, {0, 1})
    assert values.mean() == pytest.approx(result["test_accuracy"])
