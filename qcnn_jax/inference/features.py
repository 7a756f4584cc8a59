"""Reading the activations before a model's head."""

import sys
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen
from flax.linen.module import InterceptorContext
from jax import Array

from qcnn_jax import nn
from qcnn_jax.errors import UserError
from qcnn_jax.runs.state import Variables
from qcnn_jax.tasks.task_model import TaskModel

_HEAD_NAME = "head"

# Takes the depth of a head in its model, and the positional and keyword arguments of its call.
type _Recorder = Callable[[int, Any, Any], None]


def compute_features(model: TaskModel, variables: Variables, inputs: Array) -> Array:
    """Returns the input of the outermost layer named "head", in float32.

    A capsule network's scores are the lengths of its last capsules, so those are its features.
    """
    head_inputs: dict[int, Array] = {}
    capsules: list[Array] = []

    def record_input(depth: int, args: Any, kwargs: Any) -> None:
        head_inputs.setdefault(depth, [*args, *kwargs.values()][0])

    def intercept(
        call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext
    ) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if layer.name == _HEAD_NAME:
            record_input(len(layer.path), args, kwargs)
        # Importing NNX is slow, and a model that uses it has imported it already.
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(layer, nnx.bridge.ToLinen):
            # A bound layer is Flax's copy for one pass, so the user's instance does not change.
            object.__setattr__(layer, "nnx_class", _wrap_nnx_factory(layer, record_input))
        output = call(*args, **kwargs)
        if isinstance(layer, nn.RoutedCapsules):
            capsules.append(output.reshape(len(output), -1))
        return output

    with linen.intercept_methods(intercept):
        model.predict(variables, inputs)
    if not head_inputs and not capsules:
        raise UserError(
            f'Features are the input of the layer named "{_HEAD_NAME}", and '
            f"{model.config.model.name} has none. Give its output layer that name."
        )
    features = head_inputs[min(head_inputs)] if head_inputs else capsules[-1]
    if len(features) != len(inputs):  # The model has put tiles or positions on the batch axis.
        features = features.reshape(len(inputs), -1, *features.shape[1:])
    return features.astype(jnp.float32)


def _wrap_nnx_factory(bridge: Any, record_input: _Recorder) -> Callable[..., Any]:
    """Returns a factory like that of an NNX `bridge`, whose module's heads record their input."""
    from flax import nnx

    factory, bridge_depth = bridge.nnx_class, len(bridge.path)

    def build_module(*args: Any, **kwargs: Any) -> Any:
        module = factory(*args, **kwargs)
        for path, layer in nnx.iter_modules(module):
            if path[-1:] == (_HEAD_NAME,):
                depth = bridge_depth + len(path)
                layer.__class__ = _create_recording_type(type(layer), depth, record_input)
        return module

    return build_module


def _create_recording_type(layer_type: Any, depth: int, record_input: _Recorder) -> type:
    def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        record_input(depth, args, kwargs)
        return layer_type.__call__(layer, *args, **kwargs)

    return type(layer_type.__name__, (layer_type,), {"__call__": call_layer})
