import io
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.config import list_presets
from qcnn_jax.data import load_dataset
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from tests.data.images import write_image_directory
from tests.tiny import create_experiment

CLASSES = ('<b>"x"', "café", "z z")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A directory of images, and a run of the `photos` preset on it with its result."""
    root = tmp_path_factory.mktemp("photos")
    counts = {f"{split}/{name}": n for split, n in (("train", 20), ("test", 7)) for name in CLASSES}
    config = qcnn_jax.load_config("photos")
    config.data.dir, config.data.image_size = write_image_directory(root / "data", counts), (16, 24)
    config.model.width, config.train.batch_size, config.train.epochs = 0.125, 8, 6
    return root / "data", root / "run", qcnn_jax.train(config, root / "run")


def test_predictions_match_evaluation(photos):
    data, workdir, result = photos
    model, paths = qcnn_jax.load(workdir), sorted(data.glob("test/*/*"))
    assert model.class_names == CLASSES
    labels, probabilities = np.repeat([0, 1, 2], 7), model(paths)
    assert (probabilities.argmax(1) == labels).mean() == result["test_accuracy"] > 0.8
    loss = -np.log(probabilities[np.arange(21), labels]).mean()
    assert loss == pytest.approx(result["test_loss"], rel=1e-4)


def test_class_names_are_escaped_in_report(photos):
    page = (photos[1] / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&#34;x&#34;" in page
    assert "café" in page
    assert '<b>"x' not in page


def test_all_image_sources_give_equal_scores(photos):
    model, path = qcnn_jax.load(photos[1]), photos[0] / "test/café/3.png"
    expected = model(path)
    with Image.open(path) as image:
        pixels = np.asarray(image)
        for form in (
            str(path),
            path.read_bytes(),
            image,
            pixels,
            pixels / 255,
            pixels.transpose(2, 0, 1),
            io.BytesIO(path.read_bytes()),
        ):
            np.testing.assert_array_equal(model(form), expected)
    np.testing.assert_allclose(model(np.stack([pixels] * 3)), [expected] * 3, atol=1e-5)
    assert model.predict(path) == {"label": "café", "score": expected.max()}
    assert model([]).shape == (0, 3)
    with pytest.raises(UserError, match="absent.png: No such file"):
        model([path, "absent.png"])
    with pytest.raises(UserError, match="shape"):
        model(np.zeros((2, 5, 16, 24), np.uint8))


def test_predict_continues_after_unreadable_file_and_exits_nonzero(photos, tmp_path, capsys):
    data, workdir, _ = photos
    directory, single = shutil.copytree(data / "test", tmp_path / "in"), data / "train/z z/0.png"
    (directory / "bad.jpg").write_text("no image")
    (directory / "notes.txt").touch()
    assert main(["predict", f"--workdir={workdir}", str(single), "absent", str(directory)]) == 1
    output, errors = capsys.readouterr()
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line.pop("path") for line in lines] == [
        *map(str, [single, *sorted(directory.glob("*/*"))])
    ]
    expected = qcnn_jax.load(workdir).predict([single, *sorted(directory.glob("*/*"))])
    assert lines == [pytest.approx(prediction, abs=1e-5) for prediction in expected]
    assert "bad.jpg: " in errors
    assert "2 of 24 images could not be read" in errors


def test_init_from_excludes_pretraining_images_from_held_out_splits(photos, tmp_path):
    data, first, _ = photos
    grown = write_image_directory(tmp_path / "grown", dict.fromkeys(CLASSES, 0))
    for split in ("train", "test"):
        for path in data.glob(f"{split}/*/*"):
            shutil.copy(path, grown / path.parent.name / f"{split}{path.name}")
    config = qcnn_jax.load(first).config
    config.data.dir, config.data.image_size, config.data.split_seed = grown, 16, 5
    config.train.init_from, config.train.epochs = first, 1
    result = qcnn_jax.train(config, tmp_path / "run")

    directory, trained = (
        RunDirectory(tmp_path / "run"),
        load_dataset(RunDirectory(first).read_config().data).train,
    )
    assert np.isin(load_dataset(directory.read_config().data).test.digests, trained.digests).any()
    used = load_dataset(
        directory.read_config().data, pretrained_digests=directory.read_trained_digests("before")
    )
    assert used.compute_fingerprint() == directory.read_manifest()["data"]["fingerprint"]
    assert not np.isin([*used.test.digests, *used.validation.digests], trained.digests).any()
    assert qcnn_jax.evaluate(tmp_path / "run")["test_loss"] == result["test_loss"]


@pytest.mark.parametrize(
    "preset", sorted(set(list_presets()) - {"signals", "orientation", "segmentation"})
)
def test_every_image_preset_accepts_image_directory(photos, preset):
    config = qcnn_jax.load_config(preset)
    config.data.name, config.data.dir = "folder", photos[0]
    experiment = create_experiment(qcnn_jax.config.validate_config(config))
    model = experiment.model
    output = jax.eval_shape(model.predict, model.abstract_variables, model.abstract_inputs)
    assert output.shape == (model.abstract_inputs.shape if preset == "denoiser" else (1, 3))
