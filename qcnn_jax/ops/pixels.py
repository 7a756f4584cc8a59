"""Encoding of pixels as features of several channels."""

import jax.numpy as jnp
from jax import Array

COLOUR_PARTS = ("ijk", "rij")


def encode_pixels(images: Array, parts: str = "ijk") -> Array:
    """Encodes each grayscale, RGB or RGBA pixel as one quaternion.

    Args:
        images: Pixels of shape `(..., C)`, where C is 1, 3 or 4.
        parts: The components that hold red, green and blue: `"ijk"` or `"rij"`. A grayscale value
            fills all three. The remaining component holds alpha, or zero.

    Returns:
        An array of shape `(..., 4)`, in the dtype of `images`.

    Examples:
        >>> ops.encode_pixels(jnp.array([10, 20, 30])).tolist()
        [0, 10, 20, 30]
    """
    channels = images.shape[-1]
    if channels not in (1, 3, 4):
        raise ValueError(f"images must have 1, 3 or 4 channels to be quaternions, got {channels}.")
    if parts not in COLOUR_PARTS:
        raise ValueError(f"parts must be one of {COLOUR_PARTS}, got {parts!r}.")
    color = jnp.broadcast_to(images[..., :3], (*images.shape[:-1], 3))
    alpha = images[..., 3:] if channels == 4 else jnp.zeros_like(images[..., :1])
    return jnp.concatenate([alpha, color] if parts == "ijk" else [color, alpha], axis=-1)


def group_pixels(images: Array, size: int = 3) -> Array:
    """Encodes each pixel as whole features of `size` channels, as a grey-axis or PHM layer needs.

    Args:
        images: Pixels of shape `(..., C)`.
        size: Number of channels per feature.

    Returns:
        An array in the dtype of `images`, whose last axis is C rounded up to a multiple of `size`.
        A grayscale value fills one feature. Other pixels are padded with zeros.
    """
    if images.shape[-1] == 1:
        return jnp.broadcast_to(images, (*images.shape[:-1], size))
    return jnp.pad(images, [(0, 0)] * (images.ndim - 1) + [(0, -images.shape[-1] % size)])
