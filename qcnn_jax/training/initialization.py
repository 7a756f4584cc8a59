"""The initial state of a run: random, pretrained, or from the weights of another run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map

from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.models.pretrained import load_pretrained_variables
from qcnn_jax.runs.model_file import open_saved_run
from qcnn_jax.runs.saved_run import SavedRun
from qcnn_jax.runs.state import TrainState, Variables
from qcnn_jax.runtime.console import log_info
from qcnn_jax.tasks.probing import follows_class_order
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.experiment import Experiment

type _Path = tuple[Any, ...]


def create_initial_state(experiment: Experiment) -> TrainState:
    """Returns the state before the first step."""
    config = experiment.config
    state = experiment.program.initialize_state(experiment.create_keys()[0])
    variables = state.variables
    if config.train.init_from:
        source = open_saved_run(config.train.init_from)
        variables = _transfer_variables(source, experiment.model, variables)
    elif config.model.weights:
        variables = load_pretrained_variables(variables, config.model.weights)
    return state._replace(variables=variables)


def _transfer_variables(source: SavedRun, model: TaskModel, initial: Variables) -> Variables:
    """Returns the best variables of `source`, with the weights of each class matched by name.

    A class that `source` lacks keeps its `initial` weights.
    """
    source_classes = source.read_manifest()["data"]["class_names"]
    saved = {
        _format_path(path): x for path, x in flatten_dict(source.load_variables("best")).items()
    }
    has_same_classes = source_classes == list(model.data.class_names)
    matches_classes = source_classes and model.data.class_names and not has_same_classes
    class_axes = _find_class_axes(model) if matches_classes else {}
    replaces_head = not has_same_classes and not class_axes
    if has_same_classes and not source_classes and "head" in initial["params"]:
        has_same_task = source.read_config().task == model.config.task
        replaces_head = not has_same_task or _has_other_head(saved, initial)
    if replaces_head and "head" not in initial["params"]:
        raise UserError(
            f"{source.path} was trained on other classes, or on the same in another order. To "
            "match them, each class needs its own contiguous block of the output weights, sized by "
            'num_classes. Otherwise, name the output layer "head" to initialize it anew.'
        )

    def raise_mismatch(name: str, saved_shape: object, shape: object) -> None:
        raise UserError(
            f"The weights of train.init_from={source.path} do not fit this model: {name} is "
            f"{saved_shape} there and {shape} here."
        )

    def transfer_variable(path: _Path, value: Any) -> Any:
        name = _format_path(path)
        saved_value = saved.pop(name, None)
        if replaces_head and path[1] == "head":
            return value
        expected_shape = list(value.shape)
        for axis in class_axes.get(path, ()):
            expected_shape[axis] = (
                value.shape[axis] // len(model.data.class_names) * len(source_classes)
            )
        if saved_value is None or list(saved_value.shape) != expected_shape:
            raise_mismatch(name, getattr(saved_value, "shape", "absent"), value.shape)
        if path not in class_axes:
            return saved_value
        return _copy_classes(
            saved_value, source_classes, value, model.data.class_names, class_axes[path]
        )

    variables = path_aware_map(transfer_variable, initial)
    for name, saved_value in saved.items():
        raise_mismatch(name, saved_value.shape, "absent")
    new_classes = [name for name in model.data.class_names if name not in source_classes]
    if replaces_head:
        log_info(f"{source.path} had other classes or targets, so the head is initialized anew.")
    elif new_classes:
        log_info(f"The head is initialized anew for {format_truncated_list(new_classes)}.")
    return dict(variables)


def _format_path(path: _Path) -> str:
    return "/".join(map(str, path))


def _has_other_head(saved: dict[str, Any], variables: Variables) -> bool:
    """Returns whether a variable of the layer named "head" has another shape in `saved`."""
    return any(
        path[1] == "head" and np.shape(saved.get(_format_path(path), value)) != value.shape
        for path, value in flatten_dict(variables).items()
    )


def _find_class_axes(model: TaskModel) -> dict[_Path, list[int]]:
    """Returns the axes of the variables that have one contiguous block for each class."""
    count = len(model.data.class_names)
    data = dataclasses.replace(model.data, class_names=(*model.data.class_names, ""))
    try:
        larger = dataclasses.replace(model, data=data).abstract_variables
    except UserError:  # Its number of outputs is fixed.
        return {}
    larger_leaves, class_axes = flatten_dict(larger), {}
    for path, leaf in flatten_dict(model.abstract_variables).items():
        sizes = zip(leaf.shape, larger_leaves.get(path, leaf).shape, strict=True)
        if axes := [axis for axis, (a, b) in enumerate(sizes) if a * (count + 1) == b * count]:
            class_axes[path] = axes
    if class_axes and model.factory and not follows_class_order(model, class_axes):
        return {}
    return class_axes


def _copy_classes(
    source: np.ndarray,
    source_classes: Sequence[str],
    target: np.ndarray,
    target_classes: Sequence[str],
    axes: Sequence[int],
) -> np.ndarray:
    """Returns `target` with the block of each shared class along `axes` taken from `source`."""
    source_labels = {name: label for label, name in enumerate(source_classes)}
    shared = [
        (source_labels[x], label) for label, x in enumerate(target_classes) if x in source_labels
    ]
    source_indices, target_indices = (
        [np.arange(size) for size in x.shape] for x in (source, target)
    )
    for axis in axes:
        block_size = target.shape[axis] // len(target_classes)
        starts = block_size * np.array(shared, int).reshape(-1, 2).T
        indices = (starts[..., None] + np.arange(block_size)).reshape(2, -1)
        source_indices[axis], target_indices[axis] = indices
    result = np.array(target)
    result[np.ix_(*target_indices)] = source[np.ix_(*source_indices)]
    return result
