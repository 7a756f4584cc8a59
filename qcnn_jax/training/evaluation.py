"""Evaluating a model on a whole split."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from qcnn_jax.data import Split
from qcnn_jax.errors import UserError
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.memory import check_program_fits_memory
from qcnn_jax.tasks.base import ExampleMetrics
from qcnn_jax.tasks.task_model import BATCH_AXIS, RUN_ONCE_OPTIONS
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.step import replicate, round_up_to_power_of_two

_TRIAL_EXAMPLE_COUNT = 8


class EvaluationResult(NamedTuple):
    """A checkpoint's variables, its metrics for each test example, and what `qcnn eval` prints."""

    variables: Variables
    examples: ExampleMetrics
    summary: dict[str, Any]


def check_custom_metrics(experiment: Experiment) -> None:
    """Evaluates a few examples, so that a faulty custom task fails before any training."""
    config, model, train = experiment.config, experiment.model, experiment.dataset.train
    indices = np.linspace(0, len(train) - 1, _TRIAL_EXAMPLE_COUNT).astype(int)
    # The second batch repeats the first example, whose loss must stay the same.
    batches: Any = train.read(np.stack([indices, 0 * indices]))

    def evaluate_batches(key: jax.Array) -> Any:
        evaluate_batch = functools.partial(model.compute_eval_metrics, model.init(key))
        return jax.vmap(evaluate_batch, axis_name=BATCH_AXIS)(batches)

    results = jax.jit(evaluate_batches, compiler_options=RUN_ONCE_OPTIONS)(jax.random.key(0))
    examples = {name: np.asarray(values)[0] for name, values in results.items()}
    if invalid := [name for name, x in examples.items() if x.shape[:1] != indices.shape]:
        raise UserError(f"The task {config.task} must return {invalid[0]!r} for each example.")
    losses = np.asarray(results.get("loss", np.zeros((2, 1))), float)[:, 0]
    if not model.task.mixes_examples and not np.allclose(
        losses[0], losses[1], 1e-3, equal_nan=True
    ):
        raise UserError(
            f"In the task {config.task}, an example's loss depends on the rest of its batch. Check "
            "for broadcasting, as between outputs (batch, 1) and targets (batch,). For a "
            "contrastive loss, set mixes_examples = True."
        )
    required = {"loss", model.task.metric, model.task.get_selection_metric(config)[0]}
    try:
        with warnings.catch_warnings(action="ignore"):
            missing = required - model.task.reduce_metrics(examples).keys()
    except KeyError as error:
        missing = {*error.args}
    except ValueError:  # A metric such as the area under the ROC curve needs more examples.
        return
    if missing:
        raise UserError(
            f"The task {config.task} needs the metric {min(missing)!r}, which neither its "
            "compute_metrics nor its reduce_metrics returns."
        )


class Evaluator:
    """Evaluates every example of a split exactly once."""

    def __init__(
        self, experiment: Experiment, batch_size: int, setting: str = "train.batch_size"
    ) -> None:
        """`batch_size` is rounded up to a multiple of the device count. `setting` names it."""
        self._experiment = experiment
        self._setting = setting
        self._is_memory_checked = False
        dataset, device_count = experiment.dataset, jax.device_count()
        split_size = max(len(dataset.test), len(dataset.validation))
        batch_size = min(batch_size, round_up_to_power_of_two(split_size))
        self._batch_size = math.ceil(batch_size / device_count) * device_count

    def start_compiling(self, variables: Variables) -> None:
        """Compiles the evaluation step in the background, for replicated `variables`."""
        # Not from the test split, which a tuning run does not read.
        batch = self._read_batch(self._experiment.dataset.train, start=0)
        self._experiment.program.eval_step.start_compiling(variables, batch)

    def validate(self, variables: Variables) -> dict[str, float]:
        """Returns the task's metrics on the validation split, for replicated `variables`."""
        examples = self._evaluate_split(variables, self._experiment.dataset.validation)
        return self._reduce_metrics(examples, "validation")

    def test(self, run_directory: RunDirectory, checkpoint: str = "best") -> EvaluationResult:
        """Evaluates a run's "best" or "last" checkpoint on the test split."""
        checkpoints, test = run_directory.checkpoints, self._experiment.dataset.test
        abstract_variables = self._experiment.model.abstract_variables
        step = distributed.run_on_primary_process(lambda: checkpoints.find_step(checkpoint))
        leaves = distributed.run_on_primary_process(
            lambda: jax.tree.leaves(checkpoints.restore_variables(step, abstract_variables))
        )
        variables = jax.tree.unflatten(jax.tree.structure(abstract_variables), leaves)
        examples = self._evaluate_split(replicate(variables), test)
        counts = {"test_examples": len(test), "checkpoint_step": step}
        return EvaluationResult(
            variables, examples, self._reduce_metrics(examples, "test") | counts
        )

    def _reduce_metrics(self, examples: ExampleMetrics, prefix: str) -> dict[str, float]:
        metrics = self._experiment.model.task.reduce_metrics(examples)
        return {f"{prefix}_{name}": float(value) for name, value in metrics.items()}

    def _read_batch(self, split: Split, start: int) -> dict[str, np.ndarray]:
        """Reads this process's shards. The last batch is padded with repeats."""
        indices = np.arange(self._batch_size)[distributed.get_local_slice(self._batch_size)]
        return split.read((start + indices.reshape(jax.local_device_count(), -1)) % len(split))

    def _evaluate_split(self, variables: Variables, split: Split) -> ExampleMetrics:
        eval_step = self._experiment.program.eval_step
        results = []
        for start in range(0, len(split), self._batch_size):
            batch = self._read_batch(split, start)
            if not self._is_memory_checked:
                program = eval_step.compile(variables, batch)
                check_program_fits_memory(program, self._batch_size, self._setting)
                self._is_memory_checked = True
            results.append(eval_step(variables, batch))
            # Waiting one batch behind keeps the devices busy and the memory bounded.
            jax.block_until_ready(results[-2:-1])
        results = jax.device_get(results)
        examples = {}
        for name in results[0]:
            # (processes, batches, local devices, shard size, ...)
            values = distributed.all_gather([result[name] for result in results])
            examples[name] = values.swapaxes(0, 1).reshape(-1, *values.shape[4:])[: len(split)]
        return examples
