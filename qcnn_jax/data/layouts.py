"""Which axis of a user's array holds its channels."""

from collections.abc import Sequence

import numpy as np

from qcnn_jax.errors import UserError

IMAGE_CHANNELS = (1, 3, 4)
# A first axis shorter than this, or a last axis longer than that, suggests channels-first data.
_MIN_LENGTH = 16
_MAX_CHANNELS = 200
_REMEDY = (
    "Set data.layout to channels_last for (count, *space, channels), channels_first for "
    "(count, channels, *space), or no_channels for (count, *space)."
)


def move_channels_last(array: np.ndarray, layout: str) -> np.ndarray:
    """Returns a view (count, *space, channels) of an `array` in that `data.layout`."""
    if layout == "no_channels" or array.ndim == 1:
        return array[..., None]
    return np.moveaxis(array, 1, -1) if layout == "channels_first" else array


def check_spatial_rank(
    name: str, shape: tuple[int, ...], layout: str, spatial_ranks: Sequence[int]
) -> None:
    """Raises `UserError` unless an array of `shape` in `layout` has one of `spatial_ranks`."""
    rank = len(shape) - 1 if layout == "no_channels" else max(len(shape) - 2, 0)
    if rank not in spatial_ranks:
        raise UserError(
            f"{name} must have shape (count, *space, channels) with "
            f"{' or '.join(map(str, sorted(spatial_ranks)))} spatial axes for this model, but "
            f"{shape} has {rank} as {layout}. Choose another model.name (mlp takes any shape), or "
            "set data.layout."
        )


def infer_layout(
    name: str,
    shape: tuple[int, ...],
    spatial_ranks: Sequence[int],
    *,
    pixel_dtype: str | None,
    mask_shape: tuple[int, ...] | None,
) -> str:
    """Returns the layout of an array of `shape`. Raises `UserError` if that is ambiguous.

    Args:
        name: The array's name, for errors.
        shape: Its shape, with examples on the first axis.
        spatial_ranks: Those that the model takes, the preferred one first.
        pixel_dtype: The type that would hold its values as pixels, if they are in their range.
        mask_shape: The shape of one example's mask, if it has one.
    """
    axes = shape[1:]
    by_mask = {axes[1:]: "channels_first", axes[:-1]: "channels_last", axes: "no_channels"}
    if mask_shape in by_mask:
        return by_mask[mask_shape]
    if len(axes) - 1 not in spatial_ranks:
        return "no_channels" if len(axes) in spatial_ranks else "channels_last"
    if len(axes) == 2 and spatial_ranks[0] == 2:
        # The model takes both grayscale images and signals.
        is_square = axes[0] == axes[1]
        if pixel_dtype == "uint8" or (pixel_dtype and is_square):
            return "no_channels"
        if pixel_dtype or is_square:
            raise UserError(f"{name} of shape {shape} could be signals or images. {_REMEDY}")
    is_square = len(axes) > 2 and len(set(axes[:-1])) == 1
    if len(axes) < 2 or is_square or (len(axes) == 3 and axes[-1] in IMAGE_CHANNELS):
        return "channels_last"
    if len(axes) == 3 and pixel_dtype and axes[0] in IMAGE_CHANNELS:
        return "channels_first"
    if axes[-1] > axes[0] and (axes[0] < _MIN_LENGTH or axes[-1] > _MAX_CHANNELS):
        raise UserError(
            f"{name} of shape {shape} could have {axes[-1]:,} channels or {axes[0]:,}. {_REMEDY}"
        )
    return "channels_last"
