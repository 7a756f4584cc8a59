"""A model's layers, with their parameter and multiply-add counts."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from qcnn_jax.models.executed_products import count_executed_products
from qcnn_jax.models.layer_calls import LayerPath, intercept_layer_calls

# The names of the input arrays of the counted layers, in the order of their signatures.
_INPUT_NAMES = ("carry", "x", "inputs", "y", "inputs_q", "inputs_k", "inputs_kv")


@dataclasses.dataclass
class LayerSummary:
    """A layer with parameters or multiply-adds. Those and its output are for one example.

    Attributes:
        multiply_adds: The real products of the layer's definition.
        executed_multiply_adds: Those of the algorithm that computes a batch, with its transforms
            of inputs and weights, divided by the batch size.
    """

    name: str
    kind: str
    output: tuple[int, ...]
    parameters: int = 0
    multiply_adds: int = 0
    executed_multiply_adds: int = 0


def _count_conv(layer: Any, position_count: int, in_channels: int, out_channels: int) -> int:
    tap_count = int(np.prod(layer.kernel_size))
    groups = getattr(layer, "feature_group_count", 1)
    return position_count * tap_count * in_channels * out_channels // groups


def _count_rows(x: Any) -> int:
    return math.prod(x.shape[:-1])


def _count_attention(layer: Any, y: Any, query: Any, key: Any = None) -> int:
    """Counts the scores and the weighted sums. The projections are layers of their own."""
    key_count = (query if key is None else key).shape[-2]
    return 2 * _count_rows(y) * key_count * (layer.qkv_features or query.shape[-1])


def _count_cell(layer: Any, y: Any, carry: Any, x: Any) -> int:
    return layer.gate_count * _count_rows(x) * layer.features * (x.shape[-1] + layer.features)


def _count_general_dense(layer: Any, y: Any, x: Any) -> int:
    return y.size * math.prod(x.shape[axis] for axis in np.atleast_1d(layer.axis))


# The name of a class in Linen, in NNX or in this package -> (the layer, its first output, its
# inputs) -> its real products by definition, whichever algorithm computes them.
_COUNTERS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("Dense", "Linear"), lambda _, y, x: y.size * x.shape[-1]),
    **dict.fromkeys(("DenseGeneral", "LinearGeneral"), _count_general_dense),
    "Conv": lambda layer, y, x: _count_conv(layer, _count_rows(y), x.shape[-1], y.shape[-1]),
    "ConvTranspose": lambda layer, y, x: _count_conv(
        layer, _count_rows(x), x.shape[-1], y.shape[-1]
    ),
    **dict.fromkeys(
        ("Attention", "MultiHeadDotProductAttention", "MultiHeadAttention"), _count_attention
    ),
    "GatedCell": _count_cell,
    # The votes, each iteration's sum, and the agreements between iterations.
    "RoutedCapsules": lambda layer, y, x: (
        y.size * x.shape[-2] * (x.shape[-1] + 2 * layer.iterations - 1)
    ),
    # An equivariant layer connects each component only to the same component.
    **dict.fromkeys(
        ("EquivariantDense", "EquivariantLinear"), lambda _, y, x: y.size * x.shape[-1] // 4
    ),
    "EquivariantConv": lambda layer, y, x: _count_conv(
        layer, _count_rows(y), x.shape[-1] // 4, y.shape[-1]
    ),
    "EquivariantGate": lambda _, y, x: y.size * x.shape[-1] // 8,
    "HamiltonProduct": lambda _, y, x, right=None: (
        y.size * (4 + (x.shape[-1] // 4 if right is None else 0))
    ),
    "VectorReadout": lambda _, y, x: y.size * x.shape[-1] // 4,
    "RotationReadout": lambda _, y, x: 6 * x.size // 4,
}


def _list_library_classes(layer: Any) -> list[str]:
    """Returns the names of the classes of `layer`, without importing NNX, which is slow."""
    prefixes = ("flax.", "qcnn_jax.nn")
    return [cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith(prefixes)]


def _list_inputs(args: Any, kwargs: Any) -> list[Any]:
    """Returns the arguments of a call, then its keyword arguments that are input arrays."""
    return [*args, *(kwargs[name] for name in _INPUT_NAMES if name in kwargs)]


def _count_multiply_adds(layer: Any, inputs: list[Any], y: Any) -> int:
    for name in _list_library_classes(layer):
        if counter := _COUNTERS.get(name):
            input_count = len(inspect.signature(counter).parameters) - 2
            return counter(layer, y, *inputs[:input_count])
    return 0


def _count_time_steps(layer: Any, inputs: list[Any]) -> int:
    """Returns the number of times that a Linen or NNX `RNN` calls its cell, or else 0."""
    if "RNN" not in _list_library_classes(layer):
        return 0
    return inputs[0].shape[0 if layer.time_major else -1 - layer.cell.num_feature_axes]


def _get_first_leaf(tree: Any) -> Any:
    return next(iter(jax.tree.leaves(tree)), None)


def summarize_layers(
    init: Callable[[], Any], forward: Callable[[Any, Any], Any], batch: jax.ShapeDtypeStruct
) -> list[LayerSummary]:
    """Traces a model and lists its layers.

    Args:
        init: Creates the model's variables from one example.
        forward: Applies the model to its variables and a batch.
        batch: The inputs for which the executed multiply-adds are counted.
    """
    layers: dict[LayerPath, LayerSummary] = {}
    # The path of each running layer -> its number of time steps if it is an RNN, or else 0.
    active_layers: dict[LayerPath, int] = {}

    def record_layer(
        path: LayerPath, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        # A layer may call its parent class's method, which is the same work.
        if path in active_layers:
            return call(*args, **kwargs)
        inputs = _list_inputs(args, kwargs)
        active_layers[path] = _count_time_steps(layer, inputs)
        output = call(*args, **kwargs)
        del active_layers[path]
        y = _get_first_leaf(output)
        name = "/".join(map(str, path))
        summary = layers.setdefault(
            path, LayerSummary(name, type(layer).__name__, getattr(y, "shape", ())[1:])
        )
        count = _count_multiply_adds(layer, inputs, y)
        if step_count := max(active_layers.values(), default=0):
            # A scan may trace its cell several times.
            summary.multiply_adds = step_count * count
        else:
            summary.multiply_adds += count
        return output

    with intercept_layer_calls(record_layer):
        # A new function, so that JAX traces it again.
        variables = jax.eval_shape(lambda: init())
    for (*path, _), leaf in flatten_dict(variables["params"]).items():
        unlisted = LayerSummary("/".join(map(str, path)), "", ())
        layers.setdefault(tuple(path), unlisted).parameters += sum(
            a.size for a in jax.tree.leaves(leaf)
        )
    for path, count in count_executed_products(forward, variables, batch).items():
        # Normalization and activations are in neither count.
        if path in layers and layers[path].multiply_adds:
            layers[path].executed_multiply_adds = count // batch.shape[0]
    return [layer for layer in layers.values() if layer.parameters or layer.multiply_adds]
