"""The .safetensors export."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.model_file import ModelFile
from qcnn_jax.runtime.files import read_json, write_json
from qcnn_jax.tasks.probing import compute_fingerprint
from qcnn_jax.training.experiment import Experiment, load_run_dataset
from qcnn_jax.training.initialization import create_initial_state
from qcnn_jax.training.resume import find_origin
from tests.inference.runs import POINTWISE, create_run, draw_pixels, draw_values
from tests.tiny import ROOT

X = 50 + draw_values(9, 2)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run whose directory is gone, and its export."""
    root = tmp_path_factory.mktemp("private")
    paths = dict.fromkeys(("data__dir", "data__cache_dir", "train__init_from"), root / "secret")
    run = create_run(root / "run", X, **paths)
    qcnn_jax.export(run.path, root / "model.safetensors")
    shutil.rmtree(run.path)
    return run, root / "model.safetensors"


def test_file_predicts_and_exports_without_its_run(exported, tmp_path, capsys):
    run, path = exported
    np.testing.assert_allclose(qcnn_jax.load(path)(X[-7:]), run.predict_test_split(), atol=1e-6)
    np.save(tmp_path / "x.npy", X)
    assert main(["predict", f"--workdir={path}", f"{tmp_path}/x.npy"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(X)
    command = ["export", f"--workdir={path}", f"--output={tmp_path}/copy.safetensors"]
    assert main(command) == main(command) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["class_names"] == ["0", "1", "2"]
    assert (tmp_path / "copy.safetensors").read_bytes() == path.read_bytes()


def test_file_has_named_tensors_and_no_local_path(exported):
    run, path = exported
    kernel = safetensors.numpy.load_file(path)["params/head/kernel"]
    np.testing.assert_array_equal(kernel, run.variables["params"]["head"]["kernel"])
    assert b"secret" not in path.read_bytes()
    assert path.parent.name.encode() not in path.read_bytes()


def test_scalars_transposed_arrays_and_bfloat16_are_preserved(exported, tmp_path):
    values = {"scalar": np.float32(2), "view": X[0].T, "half": X[0].astype(jnp.bfloat16)}
    path = tmp_path / "other.safetensors"
    ModelFile(path).write(ModelFile(exported[1]), "last", {"params": values}, np.zeros(0, "u8"))
    for checkpoint in ("best", "last"):
        for name, value in ModelFile(path).load_variables(checkpoint)["params"].items():
            np.testing.assert_array_equal(value, values[name], strict=True)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_init_from_takes_weights_and_keeps_trained_examples_out_of_held_out_splits(
    exported, tmp_path, task
):
    run, path = exported
    changes = {"train.init_from": path, "data.test_fraction": 0.4, "task": task}
    config = update_config(qcnn_jax.load(path).config, changes)
    origin = find_origin(config, RunDirectory(tmp_path))
    arrays = {"x": np.concatenate([X, X + 1]), "y": np.arange(60) % 3}
    dataset = load_run_dataset(config, origin, arrays)
    trained = run.experiment.dataset.train.digests
    assert np.isin(trained, dataset.train.digests).all()
    assert not np.isin([*dataset.test.digests, *dataset.validation.digests], trained).any()
    params = create_initial_state(Experiment.create(config, origin, dataset)).variables["params"]
    for name in ("dense0", "head") if task == "classification" else ("dense0",):
        np.testing.assert_equal(params[name], run.variables["params"][name])


def test_init_from_initializes_the_head_anew_for_other_targets(tmp_path):
    source = create_run(tmp_path / "source", X, draw_values(6), task="regression")
    targets = {
        "regression": draw_values(5),
        "classification": None,
        "rotation": np.eye(4)[[0] * 30],
    }
    for task, y in targets.items():
        target = create_run(tmp_path / task, X, y, task=task, train__init_from=source.path)
        params = create_initial_state(target.experiment).variables["params"]
        np.testing.assert_equal(params["dense0"], source.variables["params"]["dense0"])
        assert params["head"]["bias"].shape == target.variables["params"]["head"]["bias"].shape
        assert not np.any(params["head"]["bias"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval", "needs a run directory"),
        ("report", "needs a run directory"),
        ("predict --checkpoint=last x.npy", "Omit --checkpoint"),
    ],
)
def test_commands_that_need_a_run_raise(exported, capsys, arguments, message):
    assert main([*arguments.split(), f"--workdir={exported[1]}"]) == 1
    assert message in capsys.readouterr().err


def test_corrupt_file_raises(exported, tmp_path):
    content, path = exported[1].read_bytes(), tmp_path / "model.safetensors"
    offsets = np.random.default_rng(0).integers(len(content), size=60)
    flipped = [content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in offsets]
    for corrupt in (b"", content[:-1], content[:100], *flipped):
        path.write_bytes(corrupt)
        with pytest.raises(UserError, match="corrupt|not written by"):
            qcnn_jax.load(path)
    with pytest.raises(UserError, match="does not exist"):
        qcnn_jax.load(tmp_path / "absent.safetensors")


@pytest.mark.parametrize("content", [b"notes", safetensors.numpy.save({"weight": X})], ids=len)
def test_foreign_file_is_neither_opened_nor_overwritten(exported, tmp_path, content):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match="corrupt|not written by"):
        qcnn_jax.load(path)
    with pytest.raises(UserError, match="not an earlier export"):
        qcnn_jax.export(exported[1], path)
    assert path.read_bytes() == content


def test_custom_code_is_imported_only_on_request_and_must_be_unchanged(tmp_path):
    run = create_run(tmp_path / "run", X[:, 0], model__name=POINTWISE)
    fingerprint = compute_fingerprint(run.experiment.model, training=False)
    write_json(run.path / "run.json", read_json(run.path / "run.json") | {"model": fingerprint})
    qcnn_jax.export(run.path, path := tmp_path / "model.safetensors", model=POINTWISE)
    with pytest.raises(UserError, match="imported only on request"):
        qcnn_jax.load(path)
    with pytest.raises(UserError, match="has changed"):
        qcnn_jax.load(path, model="tests.inference.test_features:Nested")


def test_released_run_keeps_its_format_and_predictions(tmp_path):
    source, path = ROOT / "tests/released/runs/format1_batch_norm", tmp_path / "model.safetensors"
    qcnn_jax.export(source, path)
    assert ModelFile(path).read_manifest()["format_version"] == 1
    images = draw_pixels(20, 20, 3)[:2]
    np.testing.assert_array_equal(qcnn_jax.load(path)(images), qcnn_jax.load(source)(images))
