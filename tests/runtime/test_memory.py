import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.errors import UserError
from qcnn_jax.runtime import memory
from qcnn_jax.training import loop
from tests.tiny import create_tiny_config


@pytest.mark.parametrize(
    ("batch_size", "available_bytes"),
    [(1_000_000, 10**9), (400, 10**6)],
    ids=["pixels", "activations"],
)
def test_oversized_training_batch_raises(tmp_path, monkeypatch, batch_size, available_bytes):
    monkeypatch.setattr(memory, "get_device_memory", lambda: available_bytes)
    with pytest.raises(UserError, match=f"batch of {batch_size:,} needs .*Lower train.batch_size"):
        qcnn_jax.train(create_tiny_config({"train.batch_size": batch_size}), tmp_path)


def test_oversized_evaluation_batch_raises(finished_run, monkeypatch):
    monkeypatch.setattr(memory, "get_device_memory", lambda: 10**4)
    with pytest.raises(UserError, match="Lower the --batch_size"):
        qcnn_jax.evaluate(finished_run, batch_size=40)


@pytest.mark.parametrize("allocate", [np.ones, jax.numpy.ones], ids=["host", "device"])
def test_failed_allocation_names_settings_to_lower(tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(loop, "InputPipeline", lambda *_: np.asarray(allocate((2**24, 2**24))))
    with pytest.raises(UserError, match="Out of memory. Lower train.batch_size"):
        qcnn_jax.train(create_tiny_config(), tmp_path)


def test_oversized_images_raise_before_any_is_decoded(tmp_path, monkeypatch):
    config = create_tiny_config({"data.image_size": 128, "data.cache_dir": tmp_path / "cache"})
    # Enough for the parameters and the pixels, but not for the activations.
    monkeypatch.setattr(memory, "get_device_memory", lambda: 7 * 10**6)
    with pytest.raises(UserError, match="batch of 16 needs .*data.image_size"):
        qcnn_jax.train(config, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_cgroup_limits_include_parent_groups(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._read_cgroup_limits(tmp_path)) == [1000]
