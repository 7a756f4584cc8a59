"""The base class of the NNX layers that have parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Dtype, Initializer
from jax import Array

from qcnn_jax.ops.affine import count_features
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import Shape


class Layer(nnx.Module):
    """Creates named parameters, and checks each input against the layer's number of channels."""

    def _create_params(
        self,
        channels: int,
        specs: Mapping[str, tuple[Initializer, Shape] | None],
        dtype: Dtype | None,
        param_dtype: Dtype,
        rngs: nnx.Rngs,
    ) -> None:
        """Sets one attribute for each of `specs`: a parameter, or None without a spec."""
        self._channels = channels
        self._param_names = tuple(specs)
        self.dtype = dtype
        self.param_dtype = param_dtype
        for name, spec in specs.items():
            if spec is None:
                setattr(self, name, nnx.data(None))
            else:
                init, shape = spec
                setattr(self, name, nnx.Param(init(rngs.params(), shape, param_dtype)))

    def _count_features(self, size: int, groups: int = 1, **channels: int) -> Shape:
        return count_features(type(self).__name__, channels, size, groups)

    def _get_params(self) -> list[Any]:
        """Returns the value of each parameter, or None for a missing one."""
        params = (getattr(self, name) for name in self._param_names)
        return [None if param is None else param[...] for param in params]

    def _get_dtype(self, x: Array) -> Dtype:
        """Validates the input `x`, and returns the dtype of the result."""
        if x.shape[-1:] != (self._channels,):
            raise ValueError(
                f"{type(self).__name__} was built for {self._channels} input channels, got an "
                f"input of shape {x.shape}."
            )
        return canonicalize_dtype(promote_to_float(x), *self._get_params(), dtype=self.dtype)

    def _promote_with_params(self, x: Array) -> list[Array]:
        """Returns `x` and the parameters in the dtype of the result. A missing one stays None."""
        dtype = self._get_dtype(x)
        return jax.tree.map(lambda array: jnp.asarray(array, dtype), [x, *self._get_params()])
