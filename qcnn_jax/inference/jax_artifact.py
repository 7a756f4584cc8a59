"""A trained model as a `jax.export` artifact, which runs without this package."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qcnn_jax.data.spec import Scaling
from qcnn_jax.errors import UserError
from qcnn_jax.inference.array_examples import arrange_shape, get_layout
from qcnn_jax.inference.predictors import has_channels_first_targets
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import write_atomically
from qcnn_jax.tasks.task_model import TaskModel

_PLATFORMS = ("cpu", "cuda", "tpu")
_CHUNK_SIZE = 32
# The artifact's container addresses 2 GiB.
_MAX_WEIGHT_BYTES = 2 * 10**9
_SCOPE_NAME = "qcnn_jax_export"
# An artifact of ours has one of these in its debug information. Release 0.1.0 wrote the second.
_MARKERS = (_SCOPE_NAME.encode(), b"_in_any_batch")
# The largest spacing of float32 values, in standard deviations, that needs no warning.
_MAX_SPACING = 0.01


def write_artifact(model: TaskModel, variables: Variables, path: Path) -> dict[str, Any]:
    """Writes the function from a batch of raw inputs to its predictions, and describes it."""
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"The weights take {weight_bytes / 1e9:.1f} GB, and an artifact holds at most 2 GB."
        )
    spec, layout, max_pixel = model.data, get_layout(model.data), _get_max_pixel(model)
    _check_scaling(spec.input_scaling, "inputs")
    _check_scaling(spec.target_scaling, "targets")

    # Its name is that of the artifact's function.
    def predict(inputs: Array) -> Array:
        with jax.named_scope(_SCOPE_NAME):
            if layout == "channels_first":
                inputs = jnp.moveaxis(inputs, 1, -1)
            inputs = inputs.reshape(-1, *spec.input_shape)
            if max_pixel == 1:
                inputs = 255 * inputs
            if spec.input_scaling:
                inputs = _standardize(inputs, spec.input_scaling)
            outputs = _predict_in_chunks(model, variables, inputs)
            return jnp.moveaxis(outputs, -1, 1) if has_channels_first_targets(model) else outputs

    shape = arrange_shape(spec.input_shape, layout)
    exported = jax.export.export(jax.jit(predict), platforms=_PLATFORMS)(
        jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), spec.input_dtype)
    )
    write_atomically(path, bytes(exported.serialize()))
    return {
        "input_shape": ["batch", *shape],
        "input_dtype": spec.input_dtype,
        "layout": layout,
        "input_range": max_pixel and [0, max_pixel],
        "resize": model.config.data.resize if len(spec.spatial_shape) == 2 else None,
        "output_shape": ["batch", *exported.out_avals[0].shape[1:]],
    }


def is_artifact(path: Path) -> bool:
    """Returns whether `path` is a file that `write_artifact` wrote."""
    if not path.is_file() or path.stat().st_size >= 2**31:
        return False
    try:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
    except Exception:  # Other bytes fail in the parser in many ways.
        return False
    has_marker = any(marker in exported.mlir_module_serialized for marker in _MARKERS)
    return exported.fun_name == "predict" and has_marker


def _get_max_pixel(model: TaskModel) -> int | None:
    """Returns the value of white in the artifact's inputs, or None if they are measurements."""
    spec = model.data
    if not spec.is_image:
        return None
    # Resizing gives binary images intermediate values.
    is_binary = spec.is_binary and not model.config.data.image_size
    return 1 if is_binary or spec.input_dtype == "float32" else 255


def _check_scaling(scaling: Scaling | None, name: str) -> None:
    if not scaling:
        return
    offset, scale, limits = np.abs(scaling.offset), np.array(scaling.scale), np.finfo(np.float32)
    if scale.min() < float(limits.tiny) or (offset + scale).max() > float(limits.max):
        raise UserError(
            f"The run's {name} are outside the range of float32, in which an artifact computes. "
            "Export a .safetensors file instead."
        )
    if (spacing := (offset * limits.eps / scale).max()) > _MAX_SPACING:
        log_info(
            f"The artifact's {name} are float32, which at their offset resolves only about "
            f"{spacing:.2g} standard deviations. A .safetensors export keeps float64."
        )


def _standardize(inputs: Array, scaling: Scaling) -> Array:
    """Applies `scaling` in float32, and corrects for the rounding of its offset."""
    offset, scale = (np.array(x, ndmin=inputs.ndim) for x in scaling)
    rounded = offset.astype(np.float32)
    correction = ((offset - rounded) / scale).astype(np.float32)
    return (inputs - rounded) / scale.astype(np.float32) - correction


def _predict_in_chunks(model: TaskModel, variables: Variables, inputs: Array) -> Array:
    """Predicts in chunks, then one example at a time, so the model sees static batch sizes."""
    # Otherwise XLA would spend minutes constant-folding the expansion of the weights.
    variables = lax.optimization_barrier(variables)
    output = jax.eval_shape(model.predict, variables, model.abstract_inputs)
    count = inputs.shape[0]
    # The padding proves to the tracer that a chunk fits.
    inputs = jnp.pad(inputs, [(0, _CHUNK_SIZE), *[(0, 0)] * (inputs.ndim - 1)])
    outputs = jnp.zeros((count + _CHUNK_SIZE, *output.shape[1:]), output.dtype)

    def predict_chunk(size: int, index: Array, outputs: Array) -> Array:
        chunk = model.predict(variables, lax.dynamic_slice_in_dim(inputs, index * size, size))
        return lax.dynamic_update_slice_in_dim(outputs, chunk, index * size, 0)

    chunk_count = jnp.int32(count // _CHUNK_SIZE)
    predict_full_chunk = functools.partial(predict_chunk, _CHUNK_SIZE)
    outputs = lax.fori_loop(jnp.int32(0), chunk_count, predict_full_chunk, outputs)
    predict_example = functools.partial(predict_chunk, 1)
    outputs = lax.fori_loop(chunk_count * _CHUNK_SIZE, jnp.int32(count), predict_example, outputs)
    return outputs[:count]
