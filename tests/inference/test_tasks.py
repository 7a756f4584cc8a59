"""Loading, `qcnn predict` and the jax.export artifact, for each task."""

import json

import jax
import numpy as np
import pytest
import tifffile
from PIL import Image

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.errors import UserError
from tests.inference.runs import COUNT, POINTWISE, create_run, draw_pixels, draw_values

SIGNALS = 50 + 3 * draw_values(9, 2)
QUATERNIONS = draw_values(4) / np.linalg.norm(draw_values(4), axis=1, keepdims=True)
LABEL_VALUES = np.array([3, 7, 200])
DENSE = {"model__name": POINTWISE}


class Ranking(qcnn_jax.tasks.Task):
    def compute_metrics(self, forward, batch, *, train):
        return {"loss": abs(forward(batch["inputs"]) - batch["targets"]).mean(-1)}

    def predict(self, forward, inputs):
        return forward(inputs).argsort(-1)


# The inputs, the targets, the settings, and the shape of one example's output.
CASES = {
    "classification": (SIGNALS, None, {}, (3,)),
    "multilabel": (SIGNALS, draw_values(4) > 0, {"task": "multilabel"}, (4,)),
    "scalar": (draw_values(), 40 + draw_values(seed=1), {"task": "regression"}, ()),
    "rotation": (draw_values(2, 2, 2, 3), QUATERNIONS, {"task": "rotation"}, (4,)),
    "custom": (SIGNALS, draw_values(3), {"task": f"{__name__}:Ranking"}, (3,)),
    "dense": (
        SIGNALS.swapaxes(1, 2),
        draw_values(3, 9),
        {"task": "regression", "data__layout": "channels_first", **DENSE},
        (3, 9),
    ),
    "mask": (
        np.random.default_rng(1).random((30, 6, 8, 3)),
        LABEL_VALUES[draw_pixels(6, 8, high=3)],
        {"task": "segmentation", **DENSE},
        (6, 8, 3),
    ),
    "binary": (draw_pixels(6, 8, high=2), None, {}, (3,)),
}


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    runs = {}

    def get_run(case):
        if case not in runs:
            x, y, settings, _ = CASES[case]
            runs[case] = create_run(tmp_path_factory.mktemp(case), x, y, **settings)
        return runs[case]

    return get_run


def run_predict(capsys, run, *arguments):
    capsys.readouterr()
    assert main(["predict", *run.flags, *map(str, arguments)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("case", CASES)
def test_loaded_model_and_artifact_match_evaluation(get_run, tmp_path, case):
    run, x, shape = get_run(case), CASES[case][0][-COUNT:], CASES[case][3]
    model, expected = run.load(), run.predict_test_split()
    expected = expected.swapaxes(1, 2) if case == "dense" else expected
    assert model(x).shape == (COUNT, *shape)
    assert model(x[:0]).shape == (0, *shape)
    np.testing.assert_allclose(model(x), expected, atol=1e-5)
    np.testing.assert_allclose(model(x[5]), expected[5], atol=1e-5)

    description = qcnn_jax.export(run.path, tmp_path / "model.jax", **run.code)
    assert description["input_shape"] == ["batch", *x.shape[1:]]
    assert description["output_shape"] == ["batch", *shape]
    assert description["input_range"] == ([0, 1] if case in ("mask", "binary") else None)
    artifact = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    outputs = artifact.call(x.astype(description["input_dtype"]))
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_large_offsets_cost_no_precision(tmp_path, capsys):
    x, y = np.round(8 * draw_values(5)), draw_values(2, seed=1)
    plain = create_run(tmp_path / "plain", x, y, task="regression").load()(x)
    shifted = create_run(tmp_path / "y", x, y + 1e10, task="regression")
    np.testing.assert_allclose(shifted.load()(x) - 1e10, plain, atol=1e-4)

    shifted = create_run(tmp_path / "x", x + 1e7, y, task="regression")
    qcnn_jax.export(shifted.path, tmp_path / "model.jax")
    assert "inputs are float32" in capsys.readouterr().err
    artifact = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    np.testing.assert_allclose(artifact.call(np.float32(x + 1e7)), plain, atol=1e-4)


@pytest.mark.parametrize("case", ["classification", "multilabel", "scalar", "mask"])
def test_command_prints_one_line_per_row(get_run, tmp_path, capsys, case):
    run, path = get_run(case), tmp_path / "x.npy"
    np.save(path, CASES[case][0][-COUNT:])
    lines = run_predict(capsys, run, path)
    assert [(line.pop("path"), line.pop("index")) for line in lines] == [
        (str(path), index) for index in range(COUNT)
    ]
    for line, output in zip(lines, run.predict_test_split(), strict=True):
        if case == "classification":
            assert line == {
                "label": str(output.argmax()),
                "score": pytest.approx(output.max(), 1e-4),
            }
        elif case == "multilabel":
            assert line["labels"] == [str(index) for index in np.flatnonzero(output > 0.5)]
            np.testing.assert_allclose([line["scores"][name] for name in "0123"], output, atol=1e-5)
        elif case == "scalar":
            assert line == {"value": pytest.approx(output)}
        else:
            assert line == {"mask": LABEL_VALUES[output.argmax(-1)].tolist()}


def test_command_selects_the_inputs_of_an_archive(get_run, tmp_path, capsys):
    run = get_run("classification")
    np.savez(tmp_path / "one.npz", x=SIGNALS[:3], y=np.arange(3))
    np.savez(tmp_path / "two.npz", x_train=SIGNALS[:3], x_test=SIGNALS[:2])
    assert len(run_predict(capsys, run, tmp_path / "one.npz", tmp_path / "two.npz:x_test")) == 5
    (tmp_path / "bad.npy").write_text("no array")
    np.save(tmp_path / "empty.npy", SIGNALS[:0])
    for arguments, message in {
        "two.npz": "two.npz:NAME",
        "two.npz:x_tset": "Did you mean x_test?",
        "bad.npy": "corrupt",
        "empty.npy": "holds no examples",
        "absent.npy": "No such file",
        "photo.jpg": "takes no images",
        "one.npz --output=out": "Omit --output",
    }.items():
        assert main(["predict", *run.flags, *f"{tmp_path}/{arguments}".split()]) == 1
        output, errors = capsys.readouterr()
        assert message in errors
        assert not output


def test_rows_are_saved_as_one_array_that_is_never_overwritten(get_run, tmp_path, capsys):
    run, x = get_run("dense"), CASES["dense"][0]
    np.save(tmp_path / "x.npy", x)
    (line,) = run_predict(capsys, run, tmp_path / "x.npy", f"--output={tmp_path}/out")
    assert line["shape"] == [30, 3, 9]
    np.testing.assert_array_equal(np.load(line["output"]), run.load()(x))
    for directory in (tmp_path, tmp_path / "out"):
        assert main(["predict", *run.flags, f"{tmp_path}/x.npy", f"--output={directory}"]) == 1
        assert "would be overwritten" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x)


def test_stream_yields_an_exception_for_an_invalid_example(get_run):
    model = get_run("classification").load()
    first, wrong_shape, last = model.stream([SIGNALS[0], SIGNALS[1, :5], SIGNALS[2]])
    assert isinstance(wrong_shape, UserError)
    assert [first, last] == [pytest.approx(x, abs=1e-5) for x in model.predict(SIGNALS[[0, 2]])]


@pytest.mark.parametrize("resize", ["crop", "squash", "centre"])
@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_saved_output_covers_the_image_and_is_aligned_with_it(tmp_path, capsys, task, resize):
    y = LABEL_VALUES[draw_pixels(12, 16, high=3)]
    y = y if task == "segmentation" else draw_values(12, 16, 2)
    settings = {"task": task, "data__resize": resize, **DENSE}
    run = create_run(tmp_path / "run", draw_pixels(12, 16, 3), y, **settings)
    model, colors = run.load(), draw_pixels(3)
    # The prediction for a block of one color is that for an image of that color.
    flat = model.predict(np.broadcast_to(colors[:, None, None], (30, 12, 16, 3)))[:, 0, 0]
    other = np.argmax(abs(flat - flat[0].astype(float)).reshape(30, -1).sum(1))
    assert np.any(flat[0] != flat[other])
    blocks = np.array([[0, other, 0, 0], [other, 0, other, other]])
    Image.fromarray(colors[blocks].repeat(30, 0).repeat(45, 1)).save(tmp_path / "a.png")

    arguments = (tmp_path / "a.png", f"--output={tmp_path}/out")
    (line,) = run_predict(capsys, run, *arguments)
    is_mask = task == "segmentation"
    saved = np.asarray(Image.open(line["output"])) if is_mask else tifffile.imread(line["output"])
    assert saved.shape == (60, 180, *y.shape[3:])
    np.testing.assert_allclose(saved[15::30, 22::45], flat[blocks], atol=0.1)
    np.testing.assert_allclose(saved, model.predict(tmp_path / "a.png"), atol=1e-6)
    assert model(tmp_path / "a.png").shape[:2] == (12, 16)
    if resize == "crop":
        assert run_predict(capsys, run, *arguments) == [line]
        assert main(["predict", *run.flags, str(arguments[0])]) == 1
        assert "--output=DIRECTORY" in capsys.readouterr().err


@pytest.mark.parametrize("targets", [draw_pixels(6, 8, 3), draw_pixels(6, 8) * np.uint16(200)])
def test_predicted_image_has_the_format_of_the_target_images(tmp_path, capsys, targets):
    for name, images in {"inputs": draw_pixels(6, 8, 3), "targets": targets}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / f"data/{name}/{index}.png")
    data = {"data__name": "folder", "data__dir": tmp_path / "data", "data__image_size": (6, 8)}
    run = create_run(tmp_path / "run", task="regression", **data, **DENSE)
    path = tmp_path / "data/inputs/0.png"
    run_predict(capsys, run, path, f"--output={tmp_path}/out")
    expected = np.rint(run.load()(path)).clip(0, np.iinfo(targets.dtype).max).astype(targets.dtype)
    saved = np.asarray(Image.open(tmp_path / "out/0.png"))
    np.testing.assert_array_equal(saved, expected.squeeze(), strict=True)
