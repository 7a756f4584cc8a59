"""The loop that applies a compiled function to any number of examples."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from qcnn_jax.inference.graph import find_largest_activation
from qcnn_jax.runs.state import Variables
from qcnn_jax.tasks.task_model import TaskModel

# An array for each example, or the exception that reading the example raised.
type Results = Iterator[np.ndarray | Exception]
type BatchFunction = Callable[[np.ndarray], ArrayLike]

# On a CPU, the activations of this many input values stay in the cache.
_CPU_BATCH_VALUES = 2**17
# A smaller batch spends its time reading the weights.
_MIN_CPU_BATCH_SIZE = 16
_MAX_CPU_BATCH_SIZE = 256
# A batch exceeds `train.batch_size` only while each of its activations is this small.
_MAX_ACTIVATION_VALUES = 2**22
# Each thread holds the activations of one batch.
_MAX_THREAD_COUNT = 4


class Batching(NamedTuple):
    """The largest number of examples in a batch, and the number of batches that run at once."""

    max_size: int
    thread_count: int = 1


def choose_cpu_batching(model: TaskModel, variables: Variables) -> Batching:
    """Returns batches that suit the cache, and need no more memory than training did."""
    train_size = model.config.train.batch_size
    size = min(_CPU_BATCH_VALUES // math.prod(model.data.input_shape), _MAX_CPU_BATCH_SIZE)
    if size > train_size:
        largest = find_largest_activation(model.predict, variables, model.abstract_inputs)
        size = max(min(size, _MAX_ACTIVATION_VALUES // largest), train_size)
    size = max(1 << max(size.bit_length() - 1, 0), min(train_size, _MIN_CPU_BATCH_SIZE))
    # Separate batches keep the cores busier than the parts of one small operation do.
    return Batching(size, min(os.cpu_count() or 1, _MAX_THREAD_COUNT))


def map_in_batches(
    create_function: Callable[[np.ndarray], BatchFunction],
    examples: Iterable[np.ndarray | Exception],
    batching: Batching,
) -> Results:
    """Yields the row of a function's result for each example. Exceptions keep their position.

    `create_function` takes the first batch, and returns the function of batches of that shape.
    """
    batch_size, function = 0, None

    def create_task(group: Sequence[np.ndarray | Exception]) -> Callable[[], Results]:
        nonlocal batch_size, function
        # Few batch sizes mean few compilations: a power of two, then the same to the end.
        batch_size = batch_size or min(1 << (len(group) - 1).bit_length(), batching.max_size)
        rows = [example for example in group if not isinstance(example, Exception)]
        if not rows:
            return lambda: iter(group)
        batch = np.array(rows + rows[:1] * (batch_size - len(rows)))
        function = function or create_function(batch)
        return functools.partial(_apply_to_group, function, batch, group)

    tasks = map(create_task, itertools.batched(examples, batching.max_size))
    return itertools.chain.from_iterable(_run_tasks(tasks, batching.thread_count))


def _apply_to_group(
    function: BatchFunction, batch: np.ndarray, group: Sequence[np.ndarray | Exception]
) -> Results:
    outputs = iter(np.asarray(function(batch)))
    return (example if isinstance(example, Exception) else next(outputs) for example in group)


def _run_tasks[T](tasks: Iterator[Callable[[], T]], thread_count: int) -> Iterator[T]:
    """Yields the result of each task in order. A single task runs in the calling thread."""
    first_tasks = list(itertools.islice(tasks, 2))
    if len(first_tasks) < 2:
        yield from (task() for task in first_tasks)
        return
    pool = _get_thread_pool(thread_count)
    futures = collections.deque(map(pool.submit, first_tasks))
    for task in tasks:
        futures.append(pool.submit(task))
        if len(futures) > thread_count:
            yield futures.popleft().result()
    yield from (future.result() for future in futures)


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "qcnn_predict")
