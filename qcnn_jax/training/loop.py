"""The training loop, which serves every model and task."""

import contextlib
import copy
import math
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from qcnn_jax.runs.state import TrainCounters, TrainState, pop_means
from qcnn_jax.runs.writer import RunWriter
from qcnn_jax.runtime import distributed
from qcnn_jax.runtime.allocator import HeapTrimmer
from qcnn_jax.runtime.console import ProgressBar, log_info, log_progress
from qcnn_jax.runtime.memory import check_program_fits_memory
from qcnn_jax.runtime.signals import defer_interrupts
from qcnn_jax.training.evaluation import Evaluator
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.input_pipeline import InputPipeline, StepChunk
from qcnn_jax.training.step import replicate

_LOG_INTERVAL_SECONDS = 10.0


class _Dispatch(NamedTuple):
    """The outcome of one call to the devices.

    Attributes:
        step_metrics: The metrics of each of its steps, in order.
        is_timed: Whether it counts toward the run's throughput.
    """

    state: TrainState
    step_metrics: list[dict[str, float]]
    example_count: int
    seconds: float
    is_timed: bool


def fit(
    experiment: Experiment,
    evaluator: Evaluator,
    writer: RunWriter,
    state: TrainState,
    counters: TrainCounters,
    start_time: float,
    min_save_seconds: float = 0,
) -> TrainCounters:
    """Trains from `counters.step` to the end, and returns the counters of the last checkpoint.

    `start_time` is the `time.monotonic()` at which the run would have begun, had it never stopped.
    An epoch that ends within `min_save_seconds` of the last checkpoint is saved only if it is the
    first, the best so far or the last.
    """
    counters, logging = copy.deepcopy(counters), experiment.config.logging
    dispatches = _compile_dispatches(experiment, evaluator, state, counters.step)
    trim_heap = HeapTrimmer()
    trim_heap()
    with (
        defer_interrupts() as signals,
        contextlib.closing(dispatches),
        writer.open_metrics(counters.step),
        contextlib.closing(_ProgressDisplay(counters.step, experiment.total_steps)) as display,
    ):
        save_time = time.monotonic()
        for dispatch in dispatches:
            epoch = counters.step // experiment.steps_per_epoch + 1
            _record_dispatch(experiment, evaluator, writer, dispatch, counters, epoch)
            writer.check_writes()
            trim_heap()
            display.update(counters.step, epoch, dispatch)

            # A signal to any process stops them all, as if each had received it.
            if stop_signal := distributed.all_reduce_max(max(signals, default=0)):
                signals.append(stop_signal)
            unsaved_seconds = distributed.all_reduce_max(time.monotonic() - save_time)
            is_epoch_end = counters.step % experiment.steps_per_epoch == 0
            is_required = (
                epoch == 1
                or counters.step == counters.best_step
                or experiment.is_finished(counters)
            )
            saves_epoch = is_epoch_end and (is_required or unsaved_seconds >= min_save_seconds)
            if saves_epoch or stop_signal or unsaved_seconds >= logging.checkpoint_seconds:
                counters.wall_seconds = time.monotonic() - start_time
                writer.save_checkpoint(dispatch.state, counters)
                save_time = time.monotonic()
            if stop_signal:
                writer.wait_for_writes()
                log_info(f"Stopped and saved at step {counters.step}. The same command resumes.")
                break
            if experiment.is_finished(counters) and counters.step < experiment.total_steps:
                log_progress(f"Stopped early: no improvement in {counters.stale_epochs} epochs.")
                break
    return counters


def _compile_dispatches(
    experiment: Experiment, evaluator: Evaluator, state: TrainState, first_step: int
) -> Generator[_Dispatch]:
    """Compiles the steps now, and returns an iterator that runs and times each dispatch."""
    train_steps = experiment.program.train_steps
    state, run = replicate((state, experiment.create_run_arguments()))
    pipeline = InputPipeline(experiment)
    chunk = pipeline.gather_chunk(first_step, step_seconds=math.inf)
    zero_steps = (chunk.batches, pipeline.resident_inputs, run, np.int32(0), np.int32(0))
    log_progress("Compiling the training step.")
    with distributed.propagate_errors():
        train_steps.start_compiling(state, *zero_steps)
        evaluator.start_compiling(state.variables)
        program = train_steps.compile(state, *zero_steps)
        check_program_fits_memory(program, experiment.config.train.batch_size, "train.batch_size")
    state, _ = jax.block_until_ready(train_steps(state, *zero_steps))

    def run_dispatches(state: TrainState, chunk: StepChunk) -> Generator[_Dispatch]:
        step_seconds = math.inf
        # A call may block until its loop of steps ends, so another thread gathers the batches.
        with ThreadPoolExecutor(max_workers=1) as executor:
            while chunk.first_step < experiment.total_steps:
                start_time, end_step = time.perf_counter(), chunk.first_step + chunk.step_count
                gathering = executor.submit(pipeline.gather_chunk, end_step, step_seconds)
                step_range = (np.int32(chunk.first_step), np.int32(chunk.step_count))
                state, logs = train_steps(
                    state, chunk.batches, pipeline.resident_inputs, run, *step_range
                )
                logs, next_chunk = jax.device_get(logs), gathering.result()
                seconds = time.perf_counter() - start_time
                step_seconds = distributed.all_reduce_max(seconds / chunk.step_count)
                step_metrics = [
                    {name: log[index].item() for name, log in logs.items()}
                    for index in range(chunk.step_count)
                ]
                # The first step also pays for page faults, so it is timed only as the last.
                is_last = end_step == experiment.total_steps
                is_timed = chunk.first_step > first_step or is_last
                yield _Dispatch(state, step_metrics, int(logs["examples"].sum()), seconds, is_timed)
                chunk = next_chunk

    return run_dispatches(state, chunk)


def _record_dispatch(
    experiment: Experiment,
    evaluator: Evaluator,
    writer: RunWriter,
    dispatch: _Dispatch,
    counters: TrainCounters,
    epoch: int,
) -> None:
    """Adds each step to `counters`, validates at the end of an epoch, and logs the metrics."""
    if dispatch.is_timed:
        counters.timed_examples += dispatch.example_count
        counters.timed_seconds += dispatch.seconds
    for step_metrics in dispatch.step_metrics:
        metrics = dict(step_metrics)
        learning_rate = metrics.pop("learning_rate")
        counters.add_step(metrics, example_count=int(metrics.pop("examples")))
        _check_finite(metrics["loss"], "loss", counters.step, writer)
        epoch_metrics = {}
        if counters.step % experiment.steps_per_epoch == 0:
            epoch_metrics = pop_means(counters.epoch_sums, "epoch")
            if experiment.dataset.validation:
                epoch_metrics |= evaluator.validate(dispatch.state.variables)
                for name in sorted(epoch_metrics, key=lambda name: name != "validation_loss"):
                    description = name.replace("_", " ")
                    _check_finite(epoch_metrics[name], description, counters.step, writer)
                _update_best(experiment, counters, epoch_metrics)
            summary = ", ".join(
                f"{name.removeprefix('epoch_')} {value:.4f}"
                for name, value in epoch_metrics.items()
            )
            log_progress(f"Epoch {epoch}/{experiment.config.train.epochs}: {summary}")
        if epoch_metrics or counters.step % experiment.config.logging.every_steps == 0:
            means = pop_means(counters.sums, "train")
            line = means | {"learning_rate": learning_rate} | epoch_metrics
            writer.write_metrics(counters.step, epoch, line)


def _update_best(
    experiment: Experiment, counters: TrainCounters, metrics: dict[str, float]
) -> None:
    """A tie selects the later weights, but does not reset the count for early stopping."""
    name, higher_is_better = experiment.model.task.get_selection_metric(experiment.config)
    value, best = metrics[f"validation_{name}"], counters.best_metric
    is_selected = best is None or (value >= best if higher_is_better else value <= best)
    has_improved = is_selected and value != best
    counters.stale_epochs = 0 if has_improved else counters.stale_epochs + 1
    if experiment.config.train.select == "last":
        counters.best_metric = value
    elif is_selected:
        counters.best_step, counters.best_metric = counters.step, value


def _check_finite(value: float, name: str, step: int, writer: RunWriter) -> None:
    if not math.isfinite(value):
        writer.raise_divergence(f"The {name} is not finite ({value}) at step {step}.")


class _ProgressDisplay:
    """Shows the loss, the speed and the remaining time: as a bar on a terminal, else as lines."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step = first_step
        self._total_steps = total_steps
        self._start_time = time.monotonic()
        self._log_time = -math.inf
        self._bar = ProgressBar(
            total=total_steps,
            initial=first_step,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            leave=False,
        )

    def update(self, step: int, epoch: int, dispatch: _Dispatch) -> None:
        """Shows the state after `dispatch`, which ended at `step`."""
        now = time.monotonic()
        step_seconds = (now - self._start_time) / (step - self._first_step)
        remaining = ProgressBar.format_interval(step_seconds * (self._total_steps - step))
        loss = np.mean([metrics["loss"] for metrics in dispatch.step_metrics])
        text = (
            f"epoch {epoch}, step {step}/{self._total_steps}, loss {loss:.4f}, "
            f"{dispatch.example_count / dispatch.seconds:,.0f} examples/s, {remaining} left"
        )
        if not self._bar.disable:
            self._bar.n = step
            self._bar.set_description_str(text)
        elif now - self._log_time >= _LOG_INTERVAL_SECONDS:
            self._log_time = now
            log_progress(text)

    def close(self) -> None:
        """Removes the bar."""
        self._bar.close()
