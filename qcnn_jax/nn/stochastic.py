"""Dropout of whole quaternions."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from qcnn_jax import ops
from qcnn_jax.ops.arrays import promote_to_float


class QuaternionDropout(nn.Module):
    """Drops whole quaternions by `ops.quaternion_dropout`, with one random key per example.

    Attributes:
        rate: Probability of dropping a quaternion, from 0 to 1.
        deterministic: Whether to return the input unchanged. It can be passed to the call instead.
        rng_collection: Name of the random stream.
        axis_name: The mapped axis that the batch is split over, if its devices share one key.

    Examples:
        >>> layer = nn.QuaternionDropout(0.5, deterministic=False)
        >>> y = layer.apply({}, jnp.ones((8, 40)), rngs={"dropout": jax.random.key(0)})
        >>> np.unique(ops.magnitude(y)).tolist()
        [0.0, 4.0]
    """

    rate: float
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    axis_name: str | None = None

    def __call__(self, x: Array, deterministic: bool | None = None) -> Array:
        """Applies dropout.

        Args:
            x: Input of shape `(..., 4n)`.
            deterministic: Replaces the attribute, if that is None.

        Returns:
            An array with the shape of `x`.
        """
        if nn.merge_param("deterministic", self.deterministic, deterministic) or self.rate == 0:
            return x
        if self.rate == 1:
            # As in Flax, this needs no random stream.
            return jnp.zeros_like(promote_to_float(x))
        batch = jnp.atleast_2d(x)
        axis_name = None if self.is_initializing() else self.axis_name
        keys = ops.example_keys(self.make_rng(self.rng_collection), len(batch), axis_name)
        return ops.quaternion_dropout(batch, keys, self.rate).reshape(x.shape)
