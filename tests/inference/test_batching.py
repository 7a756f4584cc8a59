import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.inference.batching import Batching, choose_cpu_batching, map_in_batches


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("count", "batch_size"), [(1, 1), (3, 4), (4, 4), (5, 4), (38, 4)])
def test_results_and_exceptions_keep_their_order(count, batch_size, thread_count):
    error, shapes = OSError("unreadable"), []
    examples = [error if 8 <= i < 13 or i == 2 else np.array([i]) for i in range(count)]

    def create_function(batch):
        shapes.append(batch.shape)
        return lambda rows: 2 * rows.reshape(batch.shape[0])

    results = map_in_batches(create_function, examples, Batching(4, thread_count))
    assert list(results) == [x if x is error else 2 * x.item() for x in examples]
    assert shapes == [(batch_size, 1)]


def test_endless_input_is_read_a_bounded_distance_ahead():
    counter = itertools.count()
    results = map_in_batches(lambda _: np.negative, map(np.array, counter), Batching(4, 2))
    assert list(itertools.islice(results, 6)) == [0, -1, -2, -3, -4, -5]
    assert next(counter) == 4 * 4


def test_error_in_worker_thread_is_raised():
    results = map_in_batches(lambda _: np.linalg.inv, np.zeros((9, 2, 2)), Batching(4, 2))
    with pytest.raises(np.linalg.LinAlgError):
        list(results)


@pytest.mark.parametrize(
    ("length", "predict", "train_batch_size", "expected"),
    [
        (1024, jnp.sin, 8, 128),
        (1024, lambda x: x[:, None, :] * x[:, :, None], 6, 6),
        (3072, jnp.sin, 512, 32),
        (2**20, jnp.sin, 64, 16),
        (2**20, jnp.sin, 3, 3),
    ],
)
def test_cpu_batch_exceeds_training_only_for_small_activations(
    length, predict, train_batch_size, expected
):
    model = SimpleNamespace(
        config=SimpleNamespace(train=SimpleNamespace(batch_size=train_batch_size)),
        data=SimpleNamespace(input_shape=(length,)),
        abstract_inputs=jax.ShapeDtypeStruct((1, length), jnp.float32),
        predict=lambda _, x: predict(x),
    )
    assert choose_cpu_batching(model, {}).max_size == expected
