"""Interception of the call of each layer of a model, in Linen and in bridged NNX modules alike."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from flax import linen

# A layer's attribute names and list indices, which are also the path of its variables.
type LayerPath = tuple[Hashable, ...]
# (the layer's path, the layer, its bound call, its arguments, its keyword arguments) -> its output.
type LayerInterceptor = Callable[[LayerPath, Any, Callable[..., Any], Any, Any], Any]

_interceptors: contextvars.ContextVar[tuple[LayerInterceptor, ...]] = contextvars.ContextVar(
    "layer_interceptors", default=()
)


@contextlib.contextmanager
def intercept_layer_calls(interceptor: LayerInterceptor) -> Iterator[None]:
    """Routes each layer's `__call__` through `interceptor`, while a `TaskModel` runs its module."""

    def intercept_linen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        return interceptor(context.module.path, context.module, call, args, kwargs)

    token = _interceptors.set((*_interceptors.get(), interceptor))
    try:
        with linen.intercept_methods(intercept_linen):
            yield
    finally:
        _interceptors.reset(token)


def attach_interceptors(path: LayerPath, layer: Any) -> None:
    """Applies the active interceptors to an NNX `layer`. NNX has no interception of its own."""
    for interceptor in _interceptors.get() if callable(layer) else ():
        layer.__class__ = _create_intercepted_type(type(layer), path, interceptor)


def _create_intercepted_type(
    layer_type: Any, path: LayerPath, interceptor: LayerInterceptor
) -> type:
    @functools.wraps(layer_type.__call__)
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interceptor(path, layer, functools.partial(layer_type.__call__, layer), args, kwargs)

    return type(layer_type.__name__, (layer_type,), {"__call__": call})
