import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import qcnn_jax
from qcnn_jax.cli import main
from qcnn_jax.config import validate_config
from qcnn_jax.data import DataSpec, load_dataset
from qcnn_jax.errors import UserError
from qcnn_jax.inference.tiling import apply_tiled
from qcnn_jax.tasks import Denoising
from tests.data.images import create_image, create_request, save_image, write_image_directory


def create_smooth_image(seed, height, width):
    return np.asarray(Image.fromarray(create_image(seed, 2, 3)).resize((width, height)))


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    root = tmp_path_factory.mktemp("denoiser")
    for n in range(20):
        save_image(
            root / "data" / f"trip{n % 2}" / f"{n}.png", create_smooth_image(n, 20 + n, 45 - n)
        )
    config = qcnn_jax.load_config("denoiser")
    config.data.dir, config.data.image_size, config.model.width = root / "data", 24, 0.25
    config.train.update(patch_size=8, epoch_size=1200, epochs=2)
    config.optimizer.learning_rate = 0.01
    return root / "run", qcnn_jax.train(config, root / "run")


def test_denoiser_learns_and_test_noise_is_independent_of_batch_size(denoiser):
    workdir, result = denoiser
    assert result["test_psnr"] > result["test_noisy_psnr"] + 5
    assert (result["test_examples"], result["steps"]) == (4, 300)
    again = qcnn_jax.evaluate(workdir, batch_size=1)
    assert again["test_psnr"] == pytest.approx(result["test_psnr"], abs=1e-3)


def test_noise_statistics_and_metrics():
    task, model_inputs = Denoising(validate_config({}), DataSpec((100, 150, 3))), []
    clean = np.full((2, 100, 150, 3), -0.2, np.float32)  # Level 102.
    offsets = np.float32([0, 20 / 255]).reshape(2, 1, 1, 1)
    batch = {"inputs": clean, "key": jax.random.split(jax.random.key(0))}
    metrics = task.compute_metrics(
        lambda noisy: model_inputs.append(noisy) or clean + offsets, batch, train=False
    )
    noisy = np.asarray(model_inputs[0])
    assert ((noisy > 0.6).mean(), (noisy < -0.7).mean()) == pytest.approx((0.15, 0.15), abs=0.005)
    assert (noisy > 0.6).all(-1).mean() == pytest.approx(0.15**3, abs=0.002)
    assert noisy[abs(noisy + 0.2) < 0.45].std() == pytest.approx(0.1, abs=0.002)
    assert abs(noisy).max() == 1
    np.testing.assert_allclose(metrics["psnr"], 10 * np.log10([12 * 255**2, 25.5**2]), rtol=1e-5)
    np.testing.assert_allclose(metrics["loss"], [0, (20 / 255) ** 2], rtol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (16, 24), (17, 90), (61, 13)])
def test_apply_tiled_matches_whole_image(size):
    def blur(x):
        padded = np.pad(x, [(3, 3), (3, 3), (0, 0)], "symmetric")
        return padded[6:, 6:] // 2 + padded[:-6, :-6] // 2

    image = create_image(0, *size)
    np.testing.assert_array_equal(apply_tiled(blur, image, (16, 24, 3)), blur(image))


def test_predict_writes_each_image_at_original_size(denoiser, tmp_path, capsys):
    inputs = [
        save_image(tmp_path / "in/a/big.jpg", create_smooth_image(0, 151, 97)),
        save_image(tmp_path / "in/big.png", create_smooth_image(1, 3, 5)[..., 0]),
    ]
    command = ["predict", f"--workdir={denoiser[0]}", f"--output={tmp_path}/out", f"{tmp_path}/in"]
    assert main(command) == main(command) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    written = {line["path"]: line["output"] for line in lines}
    assert written[str(inputs[0])] == f"{tmp_path}/out/a/big.png"
    denoised = qcnn_jax.load(denoiser[0])(inputs)
    assert [image.shape for image in denoised] == [(151, 97, 3), (3, 5, 3)]
    for path, expected in zip(inputs, denoised, strict=True):
        np.testing.assert_array_equal(Image.open(written[str(path)]), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.png", "--output=DIRECTORY"),
        ("--output=. a.png", "would be overwritten"),
        ("--output=. a.jpg", "would be overwritten"),
        ("--output=out a.jpg a.png", "would both be saved"),
    ],
)
def test_predict_never_overwrites_user_files(
    denoiser, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    paths = [save_image(tmp_path / name, create_image(0)) for name in ("a.png", "a.jpg")]
    before = {path: path.read_bytes() for path in paths}
    assert main(["predict", f"--workdir={denoiser[0]}", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def load_unlabeled_images(directory, **settings):
    data = {"name": "folder", "dir": directory, "resize": "centre", **settings}
    return load_dataset(validate_config({"data": data}).data, create_request(False))


def test_unlabeled_images_keep_supplied_splits_and_need_three(tmp_path):
    data = load_unlabeled_images(
        write_image_directory(tmp_path / "a", {"train": 9, "test": 3, "notes": 0})
    )
    assert [len(split) for split in data.splits.values()] == [8, 1, 3]
    with pytest.raises(UserError, match="Too few examples"):
        load_unlabeled_images(write_image_directory(tmp_path / "b", {"x": 2}))


def test_model_for_another_task_raises(tmp_path):
    config = qcnn_jax.load_config("demo")
    config.task = "denoising"
    with pytest.raises(UserError, match="must return images of shape"):
        qcnn_jax.train(config, tmp_path)


def test_paths_with_tilde_are_expanded(denoiser, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "home/noisy/a.png", create_image(0))
    shutil.copytree(denoiser[0], tmp_path / "home/run")
    assert main(["predict", "--workdir=~/run", "--output=~/cleaned", "~/noisy"]) == 0
    expected = qcnn_jax.load("~/run")("~/noisy/a.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "home/cleaned/a.png"), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
