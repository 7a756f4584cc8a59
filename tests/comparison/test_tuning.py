"""Tuning, folds, sizes and named variants. A stub runner writes scripted results."""

import math
import shutil
from unittest import mock

import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.cli.flags import parse_variant_flags
from qcnn_jax.comparison import findings, sweep, tuning, variants
from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.config import base_config, update_config
from qcnn_jax.errors import DivergenceError, UserError
from qcnn_jax.runtime.files import write_json
from qcnn_jax.training import jackknife, resume
from qcnn_jax.training.divergence import record_divergence

RATE = "optimizer.learning_rate"
ALGEBRAS = {"model.algebra": ["real", "quaternion"]}
TUNE = {RATE: [0.001, 0.01, 0.1]}
X = np.random.default_rng(0).normal(size=(96, 8))
ARRAYS = {"x": X, "y": (X[:, 0] > 0).astype(int), "groups": np.arange(96) % 12}
SETTINGS = {"model.name": "mlp", "train.epochs": 1, "train.batch_size": 16}


def score_rate(config):
    """Both algebras reach 0.9, at different learning rates."""
    best_rate = 0.01 if config.model.algebra == "real" else 0.1
    return 0.9 - 0.2 * abs(math.log10(config.optimizer.learning_rate / best_rate))


def compare_with_stub(workdir, score=score_rate, changes=None, data=ARRAYS, **options):
    """Returns the comparison, and each job with its dataset. A `score` of None diverges."""
    builder, started = ExperimentBuilder(3, data), []

    def run_jobs(jobs):
        for job in jobs:
            run, value = job.run_directory, score(job.config)
            experiment = builder.build_job(job)
            model, dataset = experiment.model, experiment.dataset
            started.append((job, dataset))
            resume._write_metadata(experiment, run)
            if value is None:
                with pytest.raises(DivergenceError), record_divergence(run, model):
                    raise DivergenceError("The loss is not finite.")
                continue
            result = {"parameters": model.parameter_count, "multiply_adds": model.multiply_adds}
            if dataset.validation:
                result["validation_accuracy"] = value
            if job.is_tested:
                scores = np.full(len(dataset.test), value + job.config.seed / 100)
                examples = {"accuracy": scores, "label": dataset.test.labels}
                jackknife.save_pseudo_values(run, model.task, dataset.test, examples)
                result["test_accuracy"] = scores.mean()
            write_json(run.result_path, result)

    config = update_config(base_config(), SETTINGS | (changes or {}))
    with mock.patch.object(sweep, "JobRunner") as runner:
        runner().__enter__().run = run_jobs
        options = {"vary": ALGEBRAS, "jobs": 1} | options
        return qcnn_jax.compare(config, workdir, data=data, **options), started


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("tuned")
    changes = {"data.test_fraction": 0.25}
    return workdir, *compare_with_stub(workdir, changes=changes, tune=TUNE, tune_seeds=2)


def test_every_variant_gets_same_search_with_other_seeds(tuned):
    _, comparison, started = tuned
    runs = [
        (job.is_tested, job.config.model.algebra, job.config[RATE], job.config.seed)
        for job, _ in started
    ]
    search = [(rate, seed) for rate in TUNE[RATE] for seed in (1000, 1001)]
    assert runs == [
        *((False, algebra, *x) for algebra in ("real", "quaternion") for x in search),
        *((True, *x, seed) for x in [("real", 0.01), ("quaternion", 0.1)] for seed in range(3)),
    ]
    assert len({job.program_key for job, _ in started}) == 2
    assert [(row.label, row.tuned, row.tuned_at_edge) for row in comparison.rows] == [
        ("real", {RATE: 0.01}, ()),
        ("quaternion", {RATE: 0.1}, (RATE,)),
    ]
    assert comparison.answer.startswith("Tuned alike, in test accuracy, quaternion is within")
    assert sum("at the edge of the range" in x for x in comparison.findings) == 1


def test_reopened_comparison_omits_tuning_runs(tuned, tmp_path, capsys):
    workdir, comparison, started = tuned
    workdir = shutil.copytree(workdir, tmp_path / "moved")
    assert qcnn_jax.compare_runs([workdir]) == comparison
    assert "Omitting" not in capsys.readouterr().err
    directories = [path for path in workdir.iterdir() if path.is_dir()]
    assert [row.seeds for row in qcnn_jax.compare_runs(directories).rows] == [3, 3]
    with pytest.raises(UserError, match="Tuning runs do not count"):
        qcnn_jax.compare_runs([workdir / "tuning"])
    with pytest.raises(UserError, match="is a tuning run"):
        qcnn_jax.compare_runs([shutil.copytree(started[0][0].run_directory.path, tmp_path / "x")])


def test_varied_learning_rate_gives_no_false_win(tmp_path):
    vary, changes = ALGEBRAS | TUNE, {"data.test_fraction": 0.25}
    comparison, _ = compare_with_stub(tmp_path, changes=changes, vary=vary)
    assert [row.verdict for row in comparison.rows[3:]] == ["needs --tune"] * 3
    assert f"{RATE}=0.1 against model.algebra=real {RATE}=0.01: within" in str(comparison.findings)
    assert findings.NOT_TUNED in comparison.findings
    assert not comparison.is_tuned


def test_diverged_candidate_loses(tmp_path):
    def score(config):
        return None if config[RATE] == 0.1 and config.seed == 1001 else config[RATE]

    comparison, _ = compare_with_stub(tmp_path / "a", score, vary={}, tune=TUNE, tune_seeds=2)
    assert (comparison.rows[0].tuned, comparison.rows[0].diverged_seeds) == ({RATE: 0.01}, ())
    with pytest.raises(UserError, match="Every candidate of --tune diverged for base"):
        compare_with_stub(tmp_path / "b", lambda _: None, vary={}, tune=TUNE)


def test_tuning_holds_out_validation_split_that_reported_runs_lack(tmp_path):
    changes = {"data.validation_fraction": 0}
    _, started = compare_with_stub(tmp_path / "a", changes=changes, vary={}, tune=TUNE)
    assert len({dataset.test.compute_fingerprint() for _, dataset in started}) == 1
    for job, dataset in started:
        assert bool(dataset.validation) != job.is_tested
        assert job.is_tested or job.config.train.select == "last"
    data = ARRAYS | {"groups": np.arange(96) % 2}
    with pytest.raises(UserError, match="--tune needs a validation split"):
        compare_with_stub(tmp_path / "b", changes=changes, data=data, tune=TUNE)
    assert not (tmp_path / "b").exists()


def test_each_fold_selects_without_its_test_examples(tmp_path):
    def score(config):
        return 0.5 + 0.1 * config.data.fold + 0.05 * (config[RATE] == rates[config.data.fold])

    rates = [0.01, 0.001, 0.01]
    comparison, started = compare_with_stub(tmp_path, score, tune=TUNE, folds=3)
    tested_groups = {
        job.config.data.fold: set(x.test.groups) for job, x in started if job.is_tested
    }
    assert sorted(map(len, tested_groups.values())) == [4, 4, 4]
    assert len(set.union(*tested_groups.values())) == 12
    for job, dataset in started:
        fold = job.config.data.fold
        assert tested_groups[fold].isdisjoint([*dataset.train.groups, *dataset.validation.groups])
        assert not job.is_tested or job.config[RATE] == rates[fold]
    row = comparison.rows[1]
    assert (comparison.folds, row.seeds, row.tuned) == (3, 3, {RATE: 0.01})
    assert (row.test.value, row.verdict) == (pytest.approx(0.66), "within the noise")
    assert f"chose {RATE}=0.01, 0.001, 0.01" in str(comparison.findings)
    assert qcnn_jax.compare_runs([tmp_path]) == comparison


def test_separate_fold_runs_are_pooled_only_if_complete(tmp_path):
    comparison, _ = compare_with_stub(tmp_path, folds=2)
    runs = sorted(tmp_path.glob("*=real/*")) + sorted(tmp_path.glob("*=quaternion/*"))
    assert qcnn_jax.compare_runs(runs) == comparison
    with pytest.raises(UserError, match="Seed 2 lacks data.fold=1"):
        qcnn_jax.compare_runs(runs[:-1])


def test_named_variants_are_matched_at_each_size(tmp_path):
    named = {"plain": {"model.algebra": "real"}, "deep": {"model.hidden": (128, 128)}}
    options = {"variants": named, "sizes": [2, 4], "match": "multiply_adds", "seeds": 1}
    comparison, _ = compare_with_stub(tmp_path, vary=None, **options)
    assert [(row.label, row.size) for row in comparison.rows] == [
        (name, size) for size in (2, 4) for name in named
    ]
    for baseline, row in (comparison.rows[:2], comparison.rows[2:]):
        assert baseline.width == baseline.size > row.width
        assert row.mismatch == row.multiply_adds / baseline.multiply_adds - 1
        assert abs(row.mismatch) < 0.1
    assert qcnn_jax.compare_runs([tmp_path]) == comparison


def test_tie_selects_middle_of_grid_in_any_order():
    grid = {RATE: [0.1, 0.001, 0.01], "model.norm": ["none", "batch"]}
    index = tuning.select_candidate(grid, [[1.0]] * 6, "base")
    assert tuning.list_candidates(grid)[index] == {RATE: 0.01, "model.norm": "none"}


def test_zero_and_names_are_no_edge():
    grid = {"optimizer.weight_decay": [0.0, 0.1], "model.norm": ["none", "batch"], RATE: [2, 1, 3]}
    choice = {"optimizer.weight_decay": 0.0, "model.norm": "none", RATE: 1}
    assert tuning.Selection(grid, [choice]).edge_keys == (RATE,)


def test_variant_flags_and_labels():
    specs = ["plain", "a=b:optimizer.learning_rate=1e+0+model.hidden=(8,4)+model.name=m:Net"]
    assert parse_variant_flags(specs) == {
        "plain": {},
        "a=b": {RATE: 1.0, "model.hidden": (8, 4), "model.name": "m:Net"},
    }
    names = ["model.algebra=real model.norm=none", "a=b"]
    assert variants.shorten_names(names) == ["real norm=none", "a=b"]
    assert variants.shorten_names(["model.name=x", "x"]) == ["model.name=x", "x"]
    assert not variants.format_directory_name("..").startswith(".")


def test_command_tunes_and_cross_validates_regression(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **ARRAYS | {"y": X[:, 0]})
    settings = SETTINGS | {"task": "regression", "data.dir": tmp_path / "data.npz"}
    (tmp_path / "config.py").write_text(
        "from qcnn_jax.config import base_config as get_config  # noqa: F401"
    )
    arguments = [
        *("compare", f"--config={tmp_path / 'config.py'}", "--config.data.name=npz"),
        *(f"--config.{key}={value}" for key, value in settings.items()),
        *(f"--tune={RATE}=1e-7,0.01,1e18", "--folds=2", "--seeds=1", f"--workdir={tmp_path}"),
    ]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    (row,) = qcnn_jax.compare_runs([tmp_path]).rows
    assert (row.tuned, row.tuned_at_edge) == ({RATE: 0.01}, ())
    assert len(list(tmp_path.glob("tuning/*/*/divergence.json"))) == 2
    results = [path.read_text() for path in tmp_path.glob("tuning/*/*/result.json")]
    assert [("validation_rmse" in x, "test_" in x) for x in results] == [(True, False)] * 4
    assert len([*tmp_path.rglob("jackknife.npz"), *tmp_path.rglob("report.html")]) == 4
    assert main(arguments) == 0
    assert capsys.readouterr().out == printed
