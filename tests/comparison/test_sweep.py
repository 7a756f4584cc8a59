import contextlib
import csv
import io
import json
import shutil

import chex
import jax
import pytest

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.cli.flags import parse_grid_flags
from qcnn_jax.comparison import jobs, layout, matching, variants
from qcnn_jax.training import divergence
from tests.tiny import ROOT, TINY, create_tiny_config, load_last_state, read_all_files

FLAGS = ["compare", "--config=demo", *(f"--config.{key}={value}" for key, value in TINY.items())]
GRID = [*FLAGS, "--vary=model.algebra=quaternion,real", "--match=parameters"]


def read_table(directory):
    return list(csv.DictReader((directory / "comparison.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def comparison_run(tmp_path_factory):
    """A comparison of three seeds, its output, and the number of programs that each run lowered."""
    workdir, lowering_counts = tmp_path_factory.mktemp("comparison"), [0]

    def count_lowering(event, seconds, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            lowering_counts[-1] += 1

    def run_experiment(*arguments, run=jobs.run_experiment, **options):
        lowering_counts.append(0)
        return run(*arguments, **options)

    jax.monitoring.register_event_duration_secs_listener(count_lowering)
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "run_experiment", run_experiment)
        assert main([*GRID, f"--workdir={workdir}"]) == 0
    jax.monitoring.unregister_event_duration_listener(count_lowering)
    return workdir, output.getvalue(), lowering_counts[1:]


def test_table_summarizes_runs(comparison_run):
    workdir, printed, _ = comparison_run
    first, second = read_table(workdir)
    for row in (first, second):
        results = [
            json.loads(p.read_text()) for p in workdir.glob(f"{row['variant']}/*/result.json")
        ]
        assert int(row["seeds"]) == len(results) == 3
        assert float(row["test_mean"]) == pytest.approx(
            sum(r["test_accuracy"] for r in results) / 3
        )
        assert f"{results[0]['parameters']:,}" in printed
    mismatch = int(second["parameters"]) / int(first["parameters"]) - 1
    assert abs(mismatch) < 0.1
    assert f"({mismatch:+.1%})" in printed
    assert int(first["multiply_adds"]) == 18 * 18 * 9 * 4 * 4 + 7 * 7 * 9 * 4 * 8 + 7 * 7 * 8 * 9
    assert "model.algebra=real" in (workdir / "comparison.html").read_text()


def test_seeds_share_compiled_programs_and_equal_separate_runs(comparison_run, tmp_path):
    workdir, _, lowering_counts = comparison_run
    # A variant's first seed may find the programs of another test.
    assert lowering_counts[1::3] == lowering_counts[2::3] == [0, 0]
    qcnn_jax.train(create_tiny_config({"seed": 2}), tmp_path)
    shared = workdir / "model.algebra=quaternion/seed2"
    chex.assert_trees_all_equal(load_last_state(shared), load_last_state(tmp_path))


def test_comparison_resumes_and_rejects_changed_settings(comparison_run, tmp_path, capsys):
    workdir = shutil.copytree(comparison_run[0], tmp_path / "copy")
    (workdir / "model.algebra=real/seed1/result.json").unlink()
    before = read_all_files(workdir / "model.algebra=quaternion")
    assert main([*GRID, f"--workdir={workdir}"]) == 0
    assert read_all_files(workdir / "model.algebra=quaternion") == before
    assert read_table(workdir) == read_table(comparison_run[0])
    assert main([*GRID, f"--workdir={workdir}", "--config.train.batch_size=8"]) == 1
    assert "train.batch_size=16 (not 8)" in capsys.readouterr().err


def test_compare_runs_matches_compare(comparison_run, finished_run, tmp_path, capsys):
    runs = sorted(map(str, comparison_run[0].glob("*/seed*")))
    assert main(["compare", *runs, f"--workdir={tmp_path}"]) == 0
    for actual, expected in zip(read_table(tmp_path), read_table(comparison_run[0]), strict=True):
        assert actual.pop("variant").startswith(expected.pop("variant"))
        assert actual.pop("label").startswith(expected.pop("label"))
        assert actual == expected
    assert [row.seeds for row in qcnn_jax.compare_runs([comparison_run[0]]).rows] == [3, 3]
    assert main(["compare", runs[0], str(finished_run), f"--workdir={tmp_path}"]) == 1
    assert "count twice" in capsys.readouterr().err


def test_finished_comparison_reopens_with_same_table(comparison_run, tmp_path):
    workdir = shutil.copytree(comparison_run[0], tmp_path / "copy")
    vary = {"model.algebra": ["quaternion"]}
    expected = qcnn_jax.compare(create_tiny_config(), workdir, vary, seeds=2)
    assert qcnn_jax.compare_runs([workdir]) == expected
    shutil.rmtree(workdir / "model.algebra=quaternion/seed1")
    with pytest.raises(qcnn_jax.UserError, match="lacks its run .*seed1"):
        qcnn_jax.compare_runs([workdir])


def test_run_with_non_finite_weights_counts_as_diverged(tmp_path, monkeypatch):
    monkeypatch.setattr("qcnn_jax.runs.writer._is_finite", lambda _: False)
    with pytest.raises(qcnn_jax.UserError, match="weights or their updates are not finite"):
        qcnn_jax.train(create_tiny_config(), tmp_path)
    assert qcnn_jax.compare_runs([tmp_path]).rows[0].diverged_seeds == (0,)


def test_non_finite_test_metric_counts_as_diverged(run_copy):
    result = json.loads((run_copy / "result.json").read_text())
    (run_copy / "result.json").write_text(json.dumps(result | {"test_accuracy": float("nan")}))
    (row,) = qcnn_jax.compare_runs([run_copy]).rows
    assert (row.verdict, row.test, row.parameters) == ("diverged", None, result["parameters"])


def test_earlier_comparison_reopens_in_table_order_and_keeps_user_file(comparison_run, tmp_path):
    workdir = shutil.copytree(comparison_run[0], tmp_path / "copy")
    (workdir / "comparison_runs.json").write_text("mine")
    header, *lines = (workdir / "comparison.csv").read_text().splitlines()
    (workdir / "comparison.csv").write_text("\n".join([header, *reversed(lines)]))
    rows = qcnn_jax.compare_runs([workdir], workdir).rows
    assert [row.variant for row in rows] == ["model.algebra=real", "model.algebra=quaternion"]
    with pytest.raises(qcnn_jax.UserError, match="comparison_runs.json would be overwritten"):
        qcnn_jax.compare(create_tiny_config(), workdir, {})
    assert (workdir / "comparison_runs.json").read_text() == "mine"


def test_comparison_with_diverged_runs_resumes_and_reopens(tmp_path, monkeypatch, capsys):
    # The baseline diverges before its first checkpoint, and one seed of the other after it.
    losses = iter([1.0, float("nan"), 1.0, 1.0])
    monkeypatch.setattr(
        "qcnn_jax.training.evaluation.Evaluator.validate",
        lambda *_: {"validation_loss": next(losses), "validation_accuracy": 0.5},
    )
    config = create_tiny_config({"train.epochs": 2})
    vary = {"optimizer.learning_rate": [1e18, 0.01]}
    comparison = qcnn_jax.compare(config, tmp_path, vary, seeds=2)
    first, second = comparison.rows
    assert (first.diverged_seeds, first.test, first.parameters) == ((0, 1), None, second.parameters)
    assert (second.diverged_seeds, second.seeds, second.verdict) == ((0,), 2, "diverged")
    (result_path,) = tmp_path.glob("*/*/result.json")
    assert second.test == (json.loads(result_path.read_text())["test_accuracy"], None)
    assert qcnn_jax.compare(config, tmp_path, vary, seeds=2) == comparison
    assert "Try a lower" not in capsys.readouterr().err
    assert qcnn_jax.compare_runs([tmp_path]) == comparison
    assert qcnn_jax.compare_runs([result_path.parents[1]]).rows[0].diverged_seeds == (0,)

    run = layout.get_run_directory(tmp_path, first.variant, 0)
    run.config_path.write_text(result_path.with_name("config.json").read_text())
    assert divergence.read_divergence(run) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary=model.algebra=real,sedenion", "Unknown model.algebra 'sedenion'"),
        ("--vary=model.kernel_size=3,15", "cannot run on 20x20x3"),
        ("--vary=model.algbra=real", "Did you mean model.algebra?"),
        ("--vary=model.width=1,1.0", "given twice"),
        ("--vary=model.width=1,wide", "must be a finite number"),
        ("--vary=model.width", "KEY=A,B"),
        ("--vary=data.split_seed=0,1", "the same data"),
        ("--vary=model.hidden=8,16", "model.hidden is set, but has no effect"),
        ("--vary=model.width=1,2 --config.augment.crop_aspect=2", "crop_aspect is set, but"),
        ("--vary=model.width=0.06,0.0625", "the same program on the same data"),
        ("--vary=data.train_limit=9000,9001", "the same program on the same data"),
        ("--vary=logging.every_steps=1,2", "the same program on the same data"),
        ("--vary=model.algebra=real,phm --vary=model.phm_size=2,4", "the same program"),
        ("--vary=model.width=1,2,3,4,5 --seeds=1000", "at most 4,096"),
        (
            "--vary=model.algebra=real,quaternion --config.model.width=0.01 --match=parameters",
            "allows a mismatch of 10%",
        ),
        ("--vary=seed=0,1", "--seeds"),
        ("--vary=model.width=1,2 --match=parameters", "cannot vary too"),
        ("--vary=model.width=1,2 --seeds=0", "from 1 to"),
        ("--tune=optimizer.learning_rate=0.1", "two or more distinct values"),
        ("--tune=optimizer.learning_rate=0.1,0.10,1", "two or more distinct values"),
        ("--tune=optimizer.learning_rate=0.1,-1", "must be above 0"),
        ("--tune=optimizer.name=sgd,lamb2", "Unknown optimizer.name"),
        ("--tune=optimizer.learning_rate", "--tune=KEY=A,B"),
        ("--tune=data.split_seed=0,1", "the same data"),
        ("--tune=seed=0,1", "--seeds"),
        ("--tune=model.hidden=8,16", "model.hidden is set, but has no effect"),
        ("--tune=logging.every_steps=1,2", "the same program on the same data"),
        ("--tune=model.kernel_size=3,15", "cannot run on 20x20x3"),
        ("--tune=model.kernel_size=3,5 --match=parameters", "allows a mismatch of 10%"),
        ("--tune=model.width=1,2 --vary=model.width=3,4", "cannot set it too"),
        ("--tune=model.width=1,2 --sizes=1,2", "cannot be tuned too"),
        ("--tune_seeds=2", "no effect without --tune"),
        ("--tune=model.width=1,2 --tune_seeds=0", "--tune_seeds must be from 1"),
        ("--variant=a --variant=a:model.width=1", "distinct names"),
        ("--variant=model.width=1", "NAME:KEY=VALUE"),
        ("--variant=:model.width=1", "needs a name"),
        ("--variant=a:task=regression", "the same data"),
        ("--variant=a:model.width=1 --vary=model.width=2,3", "--vary sets too"),
        ("--variant=a --variant=b:model.width=1 --match=parameters", "cannot vary too"),
        ("--variant=a:model.algebra=phm --variant=b:model.phm_size=2", "phm_size is set, but"),
        ("--sizes=1,big", "must be a finite number"),
        ("--sizes=1,1.0", "given twice"),
        ("--sizes=1,2 --vary=model.width=1,2", "cannot vary too"),
        ("--jobs=0", "--jobs"),
        ("--folds=1", "--folds must be from 2"),
        ("--folds=2 --config.data.folds=3", "cannot be set too"),
        ("--vary=model.width=1,2 --workdir=.", "would be overwritten"),
    ],
)
def test_invalid_comparison_raises_before_training(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comparison.csv").write_text("mine")
    assert main([*FLAGS, *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert read_all_files(tmp_path) == {tmp_path / "comparison.csv": b"mine"}


def test_variant_directories_are_distinct_and_valid():
    vary = parse_grid_flags(
        ["data.image_size=(8,12),16", "train.init_from=../a,../A,.._a"], "--vary"
    )
    configs = {x.name: x.config for x in variants.create_variants(create_tiny_config(), vary)}
    assert [c.data.image_size for c in configs.values()] == [(8, 12)] * 3 + [(16, 16)] * 3
    directories = {variants.format_directory_name(name).casefold() for name in configs}
    assert len(directories) == 6
    assert not any("/" in directory for directory in directories)


def test_find_matching_width_returns_nearest():
    assert matching.find_matching_width(lambda width: round(1e6 * width**2), 250_400) == 0.5
    assert matching.find_matching_width(lambda width: round(1e6 * width), 10**12) == 64


def test_saved_runs_that_differ_only_in_unread_key_get_no_verdict(finished_run, run_copy):
    config = json.loads((run_copy / "config.json").read_text())
    config["model"]["dense_dropout"] = 0.0
    (run_copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(qcnn_jax.UserError, match="agree on every setting that has an effect"):
        qcnn_jax.compare_runs([finished_run, run_copy])


def test_seed_added_to_format1_comparison_keeps_its_format(tmp_path):
    released = ROOT / "tests/released/runs/format1_muon"
    shutil.copytree(released, tmp_path / "base/seed0")
    comparison = qcnn_jax.compare(qcnn_jax.load(released).config, tmp_path, {}, seeds=2)
    assert comparison.rows[0].seeds == 2
    expected, actual = (json.loads(x.read_text()) for x in sorted(tmp_path.glob("base/*/run.json")))
    assert actual["format_version"] == 1
    assert actual["data"].items() >= expected["data"].items()
