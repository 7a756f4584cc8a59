import jax
import numpy as np
import pytest
from PIL import Image

import qcnn_jax
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.models import CapsuleOutput
from qcnn_jax.tasks import CapsuleClassification
from qcnn_jax.tasks.task_model import TaskModel
from tests.data.images import create_image, write_image_directory
from tests.tiny import read_metric_lines


def create_small_config(directory):
    config = qcnn_jax.load_config("capsnet_mnist")
    config.data.update(name="folder", dir=directory, image_size=(12, 18), validation_fraction=0.1)
    config.model.update(width=0.125, kernel_size=5, algebra="quaternion")
    config.train.update(batch_size=8, epochs=6)
    config.optimizer.learning_rate = 0.005
    return config


def test_capsnet_learns_image_directory_and_writes_visualizations(tmp_path):
    data, workdir = (
        write_image_directory(tmp_path / "data", dict.fromkeys("abc", 30)),
        tmp_path / "run",
    )
    result = qcnn_jax.train(create_small_config(data), workdir)
    assert result["test_accuracy"] > 0.8
    assert result["checkpoint_step"] == result["steps"]
    line = read_metric_lines(workdir)[-1]
    assert result["validation_accuracy"] == line["validation_accuracy"]
    parts = line["train_margin_loss"] + 0.392 * line["train_reconstruction_loss"]
    assert line["train_loss"] == pytest.approx(parts, rel=1e-5)
    assert b"train_reconstruction_loss" in next(workdir.glob("events.*")).read_bytes()

    assert Image.open(workdir / "task_pictures/reconstructions.png").size == (9 * 20, 2 * 14)
    perturbed = np.asarray(Image.open(workdir / "task_pictures/capsule_dimensions.png"))
    perturbed = perturbed.reshape(16, 14, 11, 20, 3).swapaxes(1, 2)
    assert (perturbed[:, 5] == perturbed[0, 5]).all()
    assert (perturbed[:, 0] != perturbed[:, 10]).any((1, 2, 3)).all()
    assert qcnn_jax.load(workdir).predict(data / "b/0.png")["label"] == "b"


def test_evaluation_decodes_without_labels():
    model = TaskModel(create_small_config(""), DataSpec((6, 18, 3), tuple("abc")))
    variables = jax.jit(model.init)(jax.random.key(0))
    batch = {
        "inputs": np.stack([create_image(0, 6, 18)] * 3),
        "targets": np.arange(3),
        "id": np.arange(3),
    }
    metrics = jax.device_get(jax.jit(model.compute_eval_metrics)(variables, batch))
    assert np.ptp(metrics["reconstruction_loss"]) < 1e-7 < np.ptp(metrics["margin_loss"])


@pytest.mark.parametrize("size", [(28, 28, 1), (50, 70, 3)])
def test_reconstruction_weight_is_independent_of_size_and_pixel_range(size):
    config = qcnn_jax.load_config("capsnet_mnist")
    config.data.pixel_range = (-1.0, 3.0)

    def forward(images, labels):
        return CapsuleOutput(np.eye(2, dtype="f")[labels], np.full((1, *size), 0.75))

    batch = {"inputs": np.zeros((1, *size)), "targets": np.array([1])}
    task = CapsuleClassification(config, DataSpec(size, ("a", "b")))
    loss = task.compute_metrics(forward, batch, train=True)["loss"]
    assert loss[0] == pytest.approx(0.0005 * 784 * 0.5**2)


def test_oversized_model_raises_before_data_is_read(tmp_path):
    config = qcnn_jax.load_config("capsnet_mnist")
    config.data.update(image_size=2048, dir=tmp_path / "absent")
    with pytest.raises(UserError, match=r"at least 12,7\d\d,\d+,\d+ parameters, .* GB to train"):
        qcnn_jax.train(config, tmp_path / "run")
    assert not list(tmp_path.iterdir())
