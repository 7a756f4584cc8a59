import os
import pickle

import jax
import numpy as np
import pytest

from qcnn_jax.comparison import capacity
from qcnn_jax.comparison.capacity import JobCost, Machine, choose_worker_count
from qcnn_jax.comparison.shared_arrays import open_shared_arrays, share_arrays
from qcnn_jax.errors import UserError

TINY, LONG = JobCost(0.8, 0.01, 2**30), JobCost(2, 10_000, 2**30, 2**30)


@pytest.mark.parametrize(
    ("machine", "costs", "expected"),
    [
        (Machine(64, 2**40), [TINY] * 6, 1),
        (Machine(2, 2**40), [TINY] * 100, 2),
        (Machine(64, 2**40), [LONG], 1),
        (Machine(64, 2**40), [LONG] * 4, 4),
        (Machine(2, 2**40), [LONG] * 10, 2),
        # A core would be idle during the last run.
        (Machine(2, 2**40), [LONG] * 3, 1),
        (Machine(8, 2**40), [LONG, TINY, TINY], 1),
        (Machine(16, 9 * 2**30), [LONG] * 16, 4),
        (Machine(16, 2**20), [LONG] * 16, 1),
        (Machine(64, 2**40, (0,)), [LONG] * 8, 1),
        (Machine(64, 2**40, (0, 1, 2, 3)), [LONG] * 8, 4),
    ],
)
def test_worker_count_follows_work_cores_memory_and_gpus(machine, costs, expected):
    assert choose_worker_count(machine, costs) == expected


def test_workers_start_for_later_batches_and_are_kept_for_a_small_one():
    machine = Machine(2, 2**40)
    assert choose_worker_count(machine, [TINY] * 6, batch_fraction=0.05) == 2
    assert choose_worker_count(machine._replace(memory_bytes=0), [TINY], current_count=2) == 2


@pytest.mark.parametrize("jobs", [0, -1, 257, 1.5, "2"])
def test_invalid_job_count_is_rejected(jobs):
    with pytest.raises(UserError, match=f"--jobs must be from 1 to 256, got {jobs!r}"):
        capacity.check_job_count(jobs)


def test_backend_starts_without_preallocation_and_restores_the_environment(monkeypatch):
    name, values = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.delenv(name)
    monkeypatch.setattr(jax, "devices", lambda: values.append(os.environ[name]))
    capacity.initialize_backend_for_workers()
    assert values == ["false"]
    assert name not in os.environ


def test_arrays_are_shared_as_memory_maps(tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 7, 5))
    np.save(tmp_path / "x.npy", np.asfortranarray(values))
    mapped, edited = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in "rc")
    edited[0] = 0
    arrays = {
        "transposed": values.T,
        "mapped": mapped,
        "view": mapped[100:],
        "edited": edited,
        "bfloat16": jax.numpy.asarray(values, "bfloat16"),
        "labels": np.array(["walking", "sitting"] * 500),
        "objects": np.array(["a", None]),
        "empty": [],
    }
    with share_arrays(arrays) as shared:
        content = pickle.dumps(shared)
        assert len(content) < 2000
        opened = open_shared_arrays(pickle.loads(content))
        for name, array in arrays.items():
            np.testing.assert_array_equal(np.asarray(opened[name]), np.asarray(array), strict=True)
    assert os.path.samefile(opened["mapped"].filename, tmp_path / "x.npy")
    assert not os.path.exists(opened["view"].filename)
