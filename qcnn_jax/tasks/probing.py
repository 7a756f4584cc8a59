"""What a model computes, found by running or lowering it on synthetic inputs.

A run does not store a custom model's code. It stores a fingerprint instead: the shapes of the
variables, and the outputs for variables and inputs drawn by NumPy's frozen `RandomState`.
Fingerprints are compared with a tolerance, so they survive other devices and library versions.
If the libraries are the same and the lowered program is not, the code was edited, and the
comparison is stricter.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from flax.traverse_util import flatten_dict, path_aware_map
from jax import Array

from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.imports import is_import_path
from qcnn_jax.runtime.program_cache import hash_computation
from qcnn_jax.tasks.task_model import BATCH_AXIS, RUN_ONCE_OPTIONS, TaskModel

type Fingerprint = Mapping[str, Any]

_BATCH_SIZE = 4
_SAMPLES_PER_ARRAY = 64
# Relative error in float32. Batch statistics and ReLU's derivative amplify rounding.
_TOLERANCES = {
    "outputs": 5e-4,
    "large_outputs": 5e-2,
    "initializers": 5e-4,
    "task": 5e-3,
    "training": 5e-3,
    "gradients": 5e-2,
}
_HALF_PRECISION_TOLERANCE = 0.1
# Enough keys that a mask with a low rate and one value per example is drawn at least once.
_KEY_COUNT = 32


def compute_fingerprint(model: TaskModel, *, training: bool = True) -> Fingerprint:
    """Returns the JSON fingerprint of `model`, with or without the parts for `training`."""
    model = model.with_config(update_config(model.config, {"seed": 0}))
    variables, inputs = _create_inputs(model)
    flat_variables, apply = flatten_dict(variables), _compile(model.apply)
    outputs = apply(variables, inputs)[0]
    # Large activations reach the limits of functions such as relu6 and clip.
    large_params = jax.tree.map(lambda x: x if x.ndim > 1 else 8 * x, variables["params"])
    large_outputs = apply(variables | {"params": large_params}, 32 * inputs)[0]
    fingerprint = {
        "shapes": {"/".join(map(str, path)): list(x.shape) for path, x in flat_variables.items()},
        "half_precision": _uses_half_precision(model),
        "libraries": _hash_libraries(),
        "program": hash_program(model),
        "is_finite": all(jnp.isfinite(x).all() for x in jax.tree.leaves(outputs)),
        "outputs": _sample_values(outputs),
        "large_outputs": _sample_values(large_outputs),
    }
    if is_import_path(model.config.task):
        fingerprint["task"] = _sample_task(model, variables, inputs)
    if not training:
        return fingerprint

    def compute_loss(params: Any, key: Array) -> tuple[Array, Any]:
        output, updated = _apply_in_shards(model, variables | {"params": params}, inputs, key, 1)
        terms = [jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(output)]
        return jnp.stack(terms).sum(), (output, updated)

    compute_gradients = _compile(jax.grad(compute_loss, has_aux=True))
    gradients, results = zip(
        *(compute_gradients(variables["params"], jax.random.key(seed)) for seed in range(4)),
        strict=True,
    )
    initial_variables = _compile(model.init)(jax.random.key(0))
    return fingerprint | {
        "random_streams": _sample_random_streams(),
        "initializers": [float(np.mean(np.abs(x))) for x in jax.tree.leaves(initial_variables)],
        "training": _sample_values([output for output, _ in results])
        + _sample_values(results[0][1], count=4),
        "gradients": [float(np.linalg.norm(x)) for x in jax.tree.leaves(gradients[0])],
    }


def find_fingerprint_difference(saved: Fingerprint, current: Fingerprint) -> str | None:
    """Describes the first difference between the parts that both fingerprints have, if any."""
    for path in sorted(saved["shapes"] | current["shapes"]):
        before, after = (x["shapes"].get(path, "absent") for x in (saved, current))
        if before != after:
            return f"{path} was {before} and is now {after}"
    if saved["half_precision"] != current["half_precision"]:
        return "its precision differs"
    descriptions = {"outputs": "its outputs differ"}
    if "task" in saved and "task" in current:
        descriptions["task"] = "the loss or the predictions of its task differ"
    has_same_libraries = saved["libraries"] == current["libraries"]
    is_edited = has_same_libraries and saved["program"] != current["program"]
    if is_edited and not saved["is_finite"]:
        return "its program differs"
    if is_edited:
        descriptions["large_outputs"] = "its outputs differ for large activations"
    # A library upgrade may change the random streams, which makes these parts incomparable.
    streams = [x.get("random_streams") for x in (saved, current)]
    if all(streams) and _is_close(*streams, tolerance=1e-4):
        descriptions |= {
            "initializers": "its initializers differ",
            "training": "its outputs differ in training mode",
            "gradients": "its gradients differ",
        }
    for part, description in descriptions.items():
        tolerance = _get_tolerance(part, half_precision=saved["half_precision"] and not is_edited)
        if not _is_close(saved[part], current[part], tolerance=tolerance):
            return description
    return None


def check_shard_independence(model: TaskModel) -> None:
    """Raises `UserError` if splitting a training batch over devices changes the outputs."""
    variables, inputs = _create_inputs(model)
    apply_in_shards = _compile(functools.partial(_apply_in_shards, model), static_argnums=3)
    tolerance = _get_tolerance("training", half_precision=_uses_half_precision(model))
    for seed in range(_KEY_COUNT):
        whole, split = (
            _sample_values(apply_in_shards(variables, inputs, jax.random.key(seed), count)[0])
            for count in (1, 2)
        )
        if not _is_close(whole, split, tolerance=tolerance):
            raise UserError(
                f"{model.config.model.name} would train differently on {jax.device_count()} "
                "devices than on one: it draws random values or takes batch statistics on each "
                f'device separately. Draw with ops.example_keys(key, len(x), "{BATCH_AXIS}"), '
                f'average with jax.lax.pmean(x, "{BATCH_AXIS}"), use broadcast_dropout=True in '
                "attention, or train on one device."
            )


def follows_class_order(model: TaskModel, class_axes: Mapping[tuple[Any, ...], list[int]]) -> bool:
    """Returns whether each class owns one contiguous block along the variables' `class_axes`."""

    def rotate_classes(path: tuple[Any, ...], value: Array) -> Array:
        for axis in class_axes.get(path, ()):
            value = jnp.roll(value, value.shape[axis] // len(model.data.class_names), axis)
        return value

    variables, inputs = _create_inputs(model)
    pixels = np.random.RandomState(0).randint(256, size=inputs.shape, dtype=np.uint8)
    pixels = inputs if model.data.input_scaling else pixels
    predict = _compile(model.predict)
    scores = predict(variables, pixels)
    rotated_scores = predict(dict(path_aware_map(rotate_classes, variables)), pixels)
    expected = np.roll(scores, 1, axis=-1)
    return _is_close(expected - scores, rotated_scores - scores, tolerance=0.1)


def hash_program(model: TaskModel) -> str:
    """Hashes the lowered initialization, training pass and prediction. It varies by JAX version."""

    def run_model(variables: Variables, inputs: Array, key: Array) -> Any:
        metrics = model.compute_mapped_metrics(variables, inputs, key)
        return model.init(key), metrics, model.predict(variables, inputs)

    arguments = (model.abstract_variables, model.abstract_inputs, jax.random.key(0))
    return hash_computation(jax.jit(run_model).lower(*arguments))


@functools.cache
def _hash_libraries() -> str:
    """Hashes all that the lowered program depends on, besides the model's own code."""
    digest = hashlib.sha256(
        f"{jax.__version__} {flax.__version__} {jax.default_backend()}".encode()
    )
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = jax.jit(function, compiler_options=RUN_ONCE_OPTIONS, **options)
    return jax.default_matmul_precision("highest")(compiled)


def _create_inputs(model: TaskModel) -> tuple[Variables, np.ndarray]:
    """Returns variables at a scale that keeps activations near 1, and scaled inputs."""

    def draw_variable(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> Array:
        name_hash = hashlib.sha256(ascii(path).encode()).digest()
        random = np.random.RandomState(list(name_hash))
        if path[0] != "params" or path[-1] == "scale" or (leaf.ndim < 2 and path[-1] != "bias"):
            # Variances and exponents must be positive, and covariance matrices positive definite.
            values = random.uniform(0.5, 1.5, leaf.shape)
            if path[-1] == "covariance":
                values *= np.eye(leaf.shape[-1])
            elif path[-1] == "mean":
                values = 0.2 * (values - 1)
        else:
            stddev = math.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.1
            values = random.normal(0, stddev, leaf.shape)
        return jnp.asarray(np.asarray(values, leaf.dtype))

    low, high = model.config.data.pixel_range
    random = np.random.RandomState(0)
    # A contrast for each example and channel keeps the inputs distinct after global pooling.
    contrast = random.uniform(0.2, 1, (_BATCH_SIZE, model.data.input_shape[-1]))
    contrast = np.expand_dims(contrast, tuple(range(1, len(model.data.input_shape))))
    pixels = contrast * random.uniform(size=(_BATCH_SIZE, *model.data.input_shape))
    inputs = (low + (high - low) * pixels).astype(np.float32)
    return dict(path_aware_map(draw_variable, model.abstract_variables)), inputs


def _sample_task(model: TaskModel, variables: Variables, inputs: np.ndarray) -> list[float]:
    """Returns the task's losses and predictions, each on a scale at which none hides another."""
    data, random = model.data, np.random.RandomState(1)
    targets = random.uniform(0, 2, (_BATCH_SIZE, *data.target_shape)).astype(data.target_dtype)

    def run_task(variables: Variables) -> list[Array]:
        def forward(inputs: Array, **options: Any) -> Any:
            return model.apply(variables, inputs, **options)[0]

        def compute_losses(batch: Mapping[str, Array]) -> list[Array]:
            modes = (False, True)
            return [model.task.compute_metrics(forward, batch, train=x)["loss"] for x in modes]

        keys = jax.random.split(jax.random.key(0), _BATCH_SIZE)
        batch: Any = {"inputs": inputs[None], "targets": targets[None], "key": keys[None]}
        losses = jax.vmap(compute_losses, axis_name=BATCH_AXIS)(batch)
        return [*losses, model.task.predict(forward, jnp.asarray(inputs))]

    return np.arcsinh(_sample_values(_compile(run_task)(variables), _BATCH_SIZE)).tolist()


def _apply_in_shards(
    model: TaskModel, variables: Variables, inputs: Any, key: Array, shard_count: int
) -> tuple[Any, Variables]:
    """Applies the module in training mode, as `shard_count` devices would."""
    apply_shard = functools.partial(model.apply, variables, train=True, key=key)
    shards = inputs.reshape(shard_count, -1, *inputs.shape[1:])
    return jax.vmap(apply_shard, axis_name=BATCH_AXIS)(shards)


def _uses_half_precision(model: TaskModel) -> bool:
    program = str(jax.make_jaxpr(model.predict)(model.abstract_variables, model.abstract_inputs))
    return "f16[" in program


def _get_tolerance(part: str, *, half_precision: bool) -> float:
    if half_precision and part != "initializers":
        return _HALF_PRECISION_TOLERANCE
    return _TOLERANCES[part]


def _sample_values(tree: Any, count: int = _SAMPLES_PER_ARRAY) -> list[float]:
    """Returns up to `count` evenly spaced values of each array of `tree`."""
    samples: list[float] = []
    for leaf in jax.tree.leaves(tree):
        values = np.nan_to_num(np.asarray(leaf, np.float32).ravel())
        indices = np.linspace(0, values.size - 1, min(count, values.size)).astype(int)
        samples += values[indices].tolist()
    return samples


def _sample_random_streams() -> list[float]:
    """Returns values that change if JAX's generator or Flax's derivation of keys does."""
    module = linen.Sequential([linen.Dense(8), linen.Dropout(0.5, deterministic=False)])
    return _sample_values(_compile(module.init_with_output)(jax.random.key(0), np.ones((4, 2))))


def _is_close(*pair: Any, tolerance: float) -> bool:
    expected, actual = (np.nan_to_num(np.array(values, float)) for values in pair)
    if expected.shape != actual.shape:
        return False
    return bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))
