"""The choices of `model.algebra`, each with its pixel encoder and initializers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from flax.linen import initializers
from flax.typing import Initializer
from jax import Array
from ml_collections import ConfigDict

from qcnn_jax import nn, ops
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.nn.initializers import grey_axis, polar_glorot, polar_he, uniform_modulus
from qcnn_jax.runtime.imports import import_object, is_import_path


@dataclasses.dataclass(frozen=True)
class InitSpec:
    """One choice of `model.init`.

    Attributes:
        conv: Initializes convolution kernels.
        dense: Initializes dense kernels, if they differ.
        random_bias: Whether biases are uniform in ±1 / sqrt(fan in), rather than zero.
    """

    conv: Initializer
    dense: Initializer | None = None
    random_bias: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class AlgebraSpec:
    """One choice of `model.algebra`.

    Attributes:
        algebra: The algebra of the linear layers.
        encode: Turns pixels into features, by copying channels and adding zeros.
        inits: The choices of `model.init`. Every built-in algebra has the same names.
    """

    algebra: nn.Algebra
    encode: Callable[[Array], Array]
    inits: Mapping[str, InitSpec]


_REAL_INITS = {
    "he": InitSpec(initializers.he_normal()),
    "he_uniform": InitSpec(initializers.he_uniform()),
    "glorot": InitSpec(initializers.glorot_normal()),
    "uniform_modulus": InitSpec(initializers.glorot_uniform()),
    # PyTorch's default.
    "published": InitSpec(
        initializers.variance_scaling(1 / 3, "fan_in", "uniform"), random_bias=True
    ),
}
_QUATERNION_INITS = {
    "he": InitSpec(polar_he()),
    "he_uniform": InitSpec(initializers.he_uniform()),
    "glorot": InitSpec(polar_glorot()),
    "uniform_modulus": InitSpec(uniform_modulus()),
    "published": InitSpec(uniform_modulus(), polar_he()),
}
_GREY_AXIS_INITS = {name: InitSpec(grey_axis(init.conv)) for name, init in _REAL_INITS.items()}
_GREY_AXIS_INITS["published"] = InitSpec(grey_axis())

REAL_SPEC = AlgebraSpec(nn.algebras.REAL, lambda images: images, _REAL_INITS)


def _create_spec(
    algebra: nn.Algebra, inits: Mapping[str, InitSpec], config: ConfigDict
) -> AlgebraSpec:
    if algebra.size == 4:
        return AlgebraSpec(
            algebra, functools.partial(ops.encode_pixels, parts=config.colour_parts), inits
        )
    return AlgebraSpec(algebra, functools.partial(ops.group_pixels, size=algebra.size), inits)


def _derive_spec(algebra: nn.Algebra, config: ConfigDict) -> AlgebraSpec:
    """Returns the spec with the algebra's own initializers as "he", and the real ones' gains."""
    algebras = {"he": algebra}
    if algebra.convert_init(_REAL_INITS["he"].conv):
        algebras = {name: algebra.match_gain(x.conv) for name, x in _REAL_INITS.items()} | algebras
    elif config.init != "he":
        raise UserError(
            f"model.algebra={config.algebra} has no convert_init, so it supports only its own "
            f"initializer, model.init=he. Got model.init={config.init}."
        )
    inits = {
        name: dataclasses.replace(_REAL_INITS[name], conv=variant.kernel_init)
        for name, variant in algebras.items()
    }
    # The selected variant also has the initializers of any extra weights.
    return _create_spec(get_choice(algebras, config.init, "model.init"), inits, config)


# The config's model section -> the algebra's spec.
ALGEBRAS: dict[str, Callable[[ConfigDict], AlgebraSpec]] = {
    "real": lambda _: REAL_SPEC,
    "quaternion": functools.partial(_create_spec, nn.algebras.HAMILTON, _QUATERNION_INITS),
    "grey_axis": functools.partial(_create_spec, nn.algebras.GREY_AXIS, _GREY_AXIS_INITS),
    "phm": lambda config: _create_spec(nn.algebras.phm(config.phm_size), _REAL_INITS, config),
    "complex": functools.partial(_derive_spec, nn.algebras.COMPLEX),
    "tessarine": functools.partial(_derive_spec, nn.algebras.TESSARINE),
    "coquaternion": functools.partial(_derive_spec, nn.algebras.COQUATERNION),
    "dual_quaternion": functools.partial(_derive_spec, nn.algebras.DUAL_QUATERNION),
    "octonion": functools.partial(_derive_spec, nn.algebras.OCTONION),
    "rotation": functools.partial(_derive_spec, nn.algebras.ROTATION),
}


def get_algebra_spec(config: ConfigDict) -> AlgebraSpec:
    """Returns the spec that the config's model section selects. It imports a custom algebra."""
    if not is_import_path(config.algebra):
        return get_choice(ALGEBRAS, config.algebra, "model.algebra")(config)
    return _derive_spec(_import_algebra(config.algebra), config)


def _import_algebra(name: str) -> nn.Algebra:
    algebra = import_object(name, "algebra")
    if callable(algebra):
        try:
            algebra = algebra()
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot create model.algebra={name}: {error}") from error
    if not isinstance(algebra, nn.Algebra):
        raise UserError(
            f"model.algebra={name} must be a qcnn_jax.nn.Algebra, or a function without "
            f"parameters that returns one. Got {type(algebra).__name__}."
        )
    return algebra
