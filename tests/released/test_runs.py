"""Run directories that a release wrote. `resumed/` holds what that release gave one epoch later."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import qcnn_jax
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.training.experiment import RunOrigin, load_run_dataset
from qcnn_jax.training.resume import find_origin
from tests.released.custom_model import Net
from tests.tiny import load_last_state, read_metric_lines

FIXTURES = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("runs/*")))
def workdir(request, tmp_path, monkeypatch):
    # The saved `data.dir` is relative.
    shutil.copytree(FIXTURES / "images", tmp_path / "images")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURES / "runs" / request.param, tmp_path / request.param)


def test_released_run_evaluates_reports_and_resumes(workdir):
    model = Net if workdir.name.endswith("custom") else None
    saved, lines = json.loads((workdir / "result.json").read_bytes()), read_metric_lines(workdir)
    evaluated = qcnn_jax.evaluate(workdir, model=model)
    keys = [key for key in saved if key.startswith(("test_", "checkpoint_"))]
    assert [evaluated[key] for key in keys] == pytest.approx([saved[key] for key in keys], rel=1e-4)
    assert qcnn_jax.report(workdir, model=model).exists()

    config = qcnn_jax.load(workdir, model=model).config
    assert qcnn_jax.train(config, workdir) == saved
    config.train.epochs += 1
    result = qcnn_jax.train(config, workdir)

    expected = json.loads((FIXTURES / "resumed" / f"{workdir.name}.json").read_bytes())
    assert read_metric_lines(workdir)[: len(lines)] == lines
    last_line = read_metric_lines(workdir)[-1]
    last_metrics = {key: last_line[key] for key in expected["metrics"]}
    assert last_metrics == pytest.approx(expected["metrics"], rel=1e-3)
    assert result["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-3)
    params = flatten_dict(load_last_state(workdir)["variables"]["params"], sep="/")
    norms = {path: np.linalg.norm(params[path]) for path in expected["kernel_norms"]}
    assert norms == pytest.approx(expected["kernel_norms"], rel=1e-3)
    reopened = qcnn_jax.evaluate(workdir, model=model)
    assert reopened["test_loss"] == pytest.approx(result["test_loss"], rel=1e-5)


@pytest.mark.parametrize("workdir", ["format1_jpeg"], indirect=True)
def test_init_from_released_run_never_tests_on_its_training_images(workdir, tmp_path):
    source = RunDirectory(workdir)
    config = source.read_config()
    trained = load_run_dataset(config, RunOrigin.read(source)).train
    # The same pixels in other files, which format 1 did not recognize.
    for path in Path("images").glob("*/*"):
        (tmp_path / "png" / path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.save(tmp_path / "png" / path.parent.name / f"{path.stem}.png")
    config.data.update(dir="png", split_seed=1, test_fraction=0.1, validation_fraction=0.0)
    config.train.init_from = str(workdir)
    test = load_run_dataset(config, find_origin(config, RunDirectory("new"))).test
    trained_pixels = {image.tobytes() for image in trained.inputs[trained.rows]}
    assert len(test) > 0
    assert trained_pixels.isdisjoint(image.tobytes() for image in test.inputs[test.rows])
