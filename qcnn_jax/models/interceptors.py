"""Adapts Flax's layers in a custom model: fast on a CPU, and independent of the device count."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen
from flax.linen.module import InterceptorContext
from jax import Array

from qcnn_jax import nn, ops
from qcnn_jax.models import layer_factory
from qcnn_jax.models.layer_calls import attach_interceptors
from qcnn_jax.nn.normalization import RunningNorm

_BATCH_NORMS = (linen.BatchNorm, RunningNorm)
# The layers of this package that draw one mask for each example across their `axis_name`.
_STOCHASTIC_LAYERS = (nn.QuaternionDropout, nn.Attention)
# The layers that behave differently in training and in evaluation.
TRAIN_FLAG_LAYERS = (*_BATCH_NORMS, nn.QuaternionDropout, linen.Dropout, layer_factory.Dropout)
# The usual names of a module's train flag -> its value during training.
_TRAIN_FLAGS = {
    **dict.fromkeys(("train", "training", "is_train", "is_training"), True),
    **dict.fromkeys(("deterministic", "use_running_average"), False),
}


def get_train_flags(names: Collection[str], *, train: bool) -> dict[str, bool]:
    """Returns the value of each train flag among the parameter `names`."""
    return {name: value == train for name, value in _TRAIN_FLAGS.items() if name in names}


def intercept_flax_layers(
    *, train: bool, axis_name: str | None, legacy: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which Flax's convolution runs on `ops.conv`.

    Args:
        train: The mode of bridged NNX modules.
        axis_name: The mapped axis that the batch is split over. Batch norms take their statistics
            across it, and dropout draws by each example's index across it.
        legacy: Adapts only what format version 1 did, so that such a run resumes as it began.
    """

    def intercept(
        call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext
    ) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if axis_name and _is_flax_dropout(context, include_subclasses=not legacy):
            return _call_linen_dropout(layer, axis_name, *args, **kwargs)
        if _is_nnx_bridge(layer) and not legacy:
            method = kwargs.get("nnx_method") or "__call__"
            adapted = functools.partial(_call_nnx_module, layer, method, train, axis_name)
            return call(*args, **kwargs | {"nnx_method": adapted})
        # A bound layer is Flax's copy for one pass, so the user's instance does not change.
        if axis_name and isinstance(layer, (*_BATCH_NORMS, *_STOCHASTIC_LAYERS)):
            if layer.axis_name is None:
                object.__setattr__(layer, "axis_name", axis_name)
            elif isinstance(layer, _BATCH_NORMS) and not legacy:
                object.__setattr__(layer, "axis_name", _add_axis(layer.axis_name, axis_name))
        # Winograd tiles would carry rounding errors from the positions that a mask hides.
        if isinstance(layer, linen.Conv) and layer.mask is None and not layer.conv_general_dilated:
            object.__setattr__(layer, "conv_general_dilated", _convolve)
        return call(*args, **kwargs)

    return linen.intercept_methods(intercept)


def _add_axis(axis_names: Any, axis_name: str) -> tuple[Any, ...]:
    names = axis_names if isinstance(axis_names, tuple | list) else [axis_names]
    return (*(name for name in names if name not in (None, axis_name)), axis_name)


def _is_flax_dropout(context: InterceptorContext, *, include_subclasses: bool) -> bool:
    """Returns whether the intercepted method is Flax's dropout, not a subclass's override of it."""
    if not include_subclasses:
        return type(context.module) is linen.Dropout
    method: Any = context.orig_method
    return inspect.unwrap(method.func) is inspect.unwrap(linen.Dropout.__call__)


def _apply_dropout(layer: Any, x: Array, key: Array, axis_name: str) -> Array:
    """Applies a Linen or NNX dropout `layer` with one key for each example."""
    broadcast_axes = {axis % x.ndim for axis in layer.broadcast_dims}
    if not broadcast_axes:
        return ops.dropout(x, ops.example_keys(key, len(x), axis_name), layer.rate)
    mask_shape = [1 if axis in broadcast_axes else size for axis, size in enumerate(x.shape)]
    keys = ops.example_keys(key, mask_shape[0], None if 0 in broadcast_axes else axis_name)
    return x * ops.dropout(jnp.ones(mask_shape, x.dtype), keys, layer.rate)


def _call_linen_dropout(
    layer: Any,
    axis_name: str,
    inputs: Array,
    deterministic: bool | None = None,
    rng: Array | None = None,
) -> Array:
    if linen.merge_param("deterministic", layer.deterministic, deterministic) or layer.rate == 0:
        return inputs
    key = layer.make_rng(layer.rng_collection) if rng is None else rng
    return _apply_dropout(layer, inputs, key, axis_name)


def _is_nnx_bridge(layer: linen.Module) -> bool:
    # Importing NNX is slow, and a model that uses it has imported it already.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(layer, nnx.bridge.ToLinen)


def _call_nnx_module(
    bridge: linen.Module,
    method: str | Callable[..., Any],
    train: bool,
    axis_name: str | None,
    module: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls an NNX `module` in the given mode. Its `bridge` builds it anew for each call."""
    from flax import nnx

    from qcnn_jax.nnx.normalization import RunningNorm as NnxRunningNorm

    if train:
        module.train()
    else:
        module.eval()
    for path, layer in nnx.iter_modules(module):
        if isinstance(layer, nnx.Conv) and layer.mask is None:
            layer.conv_general_dilated = _convolve  # type: ignore[assignment]
        if axis_name and isinstance(layer, nnx.BatchNorm | NnxRunningNorm):
            layer.axis_name = _add_axis(layer.axis_name, axis_name)  # type: ignore[assignment]
        if axis_name and isinstance(layer, nnx.Dropout):
            layer.__class__ = _create_nnx_dropout_type(layer.__class__, axis_name)
        if path:
            attach_interceptors((*bridge.path, *path), layer)
    function = getattr(type(module), method) if isinstance(method, str) else method
    signature = inspect.signature(function)
    given = signature.bind_partial(module, *args, **kwargs).arguments
    missing_names = signature.parameters.keys() - given.keys()
    kwargs |= get_train_flags(missing_names, train=train)
    if "rngs" in missing_names:
        # Evaluation has no random streams.
        keys = {
            name: bridge.make_rng(name) for name in ("default", "dropout") if bridge.has_rng(name)
        }
        kwargs["rngs"] = nnx.Rngs(**{"default": 0} | keys)
    return function(module, *args, **kwargs)


@functools.cache
def _create_nnx_dropout_type(layer_type: type, axis_name: str) -> type:
    """Returns a subclass of `layer_type` in which NNX's own `__call__` draws for each example."""
    from flax import nnx

    class PerExampleDropout(nnx.Dropout):
        def __call__(
            self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None
        ) -> Array:
            if deterministic or self.rate == 0:
                return inputs
            source = self.rngs if rngs is None else rngs
            if isinstance(source, nnx.Rngs):
                source = source[self.rng_collection]
            return _apply_dropout(self, inputs, source() if callable(source) else source, axis_name)

    if layer_type is nnx.Dropout:
        return PerExampleDropout
    return type(layer_type.__name__, (layer_type, PerExampleDropout), {})


def _convolve(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Array:
    """`ops.conv` with the signature of `lax.conv_general_dilated`."""
    return ops.conv(
        x,
        kernel,
        strides=strides,
        padding=padding,
        dilation=options["rhs_dilation"],
        input_dilation=options["lhs_dilation"],
        groups=options["feature_group_count"],
        precision=options["precision"],
    )
