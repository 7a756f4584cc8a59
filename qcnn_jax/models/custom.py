"""Importing and building a user's model, which `model.name` gives as "module:factory"."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Set
from typing import Any

from flax import linen

from qcnn_jax.config.validation import get_defaults
from qcnn_jax.errors import UserError
from qcnn_jax.models.layer_factory import LAYER_KEYS
from qcnn_jax.runtime.imports import import_object, is_import_path

# Returns a Linen module, or an NNX module.
type Factory = Callable[..., Any]

_MISSING_RNGS_MESSAGE = (
    "The class or function of an NNX model needs a parameter named rngs, through which the run's "
    "seed reaches its weights and its dropout."
)


def import_custom_factory(name: str) -> Factory | None:
    """Imports "module:factory", also from the working directory. A built-in name gives None."""
    if not is_import_path(name):
        return None
    factory = import_object(name, "model")
    if not callable(factory):
        raise UserError(f"The model {name!r} must be a class or a function, got {factory!r}.")
    return factory


def get_custom_config_keys(factory: Factory) -> Set[str]:
    """Returns the config keys that can reach the model through the parameters of `factory`."""
    parameters = _get_signature(factory).parameters
    if "config" in parameters:
        return get_defaults().keys()
    return LAYER_KEYS | {"model.pool_first"} if "layers" in parameters else frozenset()


def build_custom_model(factory: Factory, **available: Any) -> linen.Module:
    """Calls a function or a module class with those of the `available` arguments that it names.

    A factory that names `rngs` builds an NNX module, and the result is its Linen bridge.
    """
    signature = _get_signature(factory)
    is_nnx = "rngs" in signature.parameters
    if is_nnx:
        # The methods of a `LayerFactory` create Linen layers.
        available = {name: value for name, value in available.items() if name != "layers"}
        available["rngs"] = None
    elif inspect.isclass(factory) and _is_nnx_type(factory):
        raise UserError(_MISSING_RNGS_MESSAGE)
    arguments = {name: value for name, value in available.items() if name in signature.parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        arguments["num_classes"] = available["num_classes"]
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"A model factory is called with any of {', '.join(available)} that it names: {error}."
        ) from error
    if is_nnx:
        return _bridge_nnx_factory(factory, arguments)
    model = factory(**arguments)
    if _is_nnx_type(type(model)):
        raise UserError(_MISSING_RNGS_MESSAGE)
    if not isinstance(model, linen.Module):
        raise UserError(
            "The model factory must return a flax.linen.Module or a flax.nnx.Module, not "
            f"{type(model).__name__}."
        )
    return model


def _is_nnx_type(model_type: type) -> bool:
    # Importing NNX is slow, and a model that uses it has imported it already.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(model_type, nnx.Module)


def _bridge_nnx_factory(factory: Factory, arguments: Mapping[str, Any]) -> linen.Module:
    from flax import nnx

    def build_module(rngs: nnx.Rngs) -> nnx.Module:
        module = factory(**{**arguments, "rngs": rngs})
        if not isinstance(module, nnx.Module):
            raise UserError(
                "A model factory that has a parameter named rngs must return a flax.nnx.Module, "
                f"not {type(module).__name__}."
            )
        return module

    return nnx.bridge.ToLinen(build_module)


def _get_signature(factory: Factory) -> inspect.Signature:
    if isinstance(factory, linen.Module) or _is_nnx_type(type(factory)):
        raise UserError(f"Give the class {type(factory).__name__}, or a function, not an instance.")
    if inspect.isclass(factory) and _is_nnx_type(factory):
        # The metaclass of NNX modules hides the constructor's signature.
        return inspect.signature(functools.partial(factory.__init__, None))
    return inspect.signature(factory)
