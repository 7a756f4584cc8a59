"""Generated datasets, which need no download: colored shapes, and points in the plane."""

from collections.abc import Callable

import numpy as np

from qcnn_jax.data.dataset import Dataset, Split

_COLORS = ("red", "green", "blue")
_SHAPES = ("disc", "ring", "cross")
_IMAGE_SIZE = 20


def _draw_shapes(count: int, seed: int) -> Split:
    random = np.random.RandomState(seed)
    labels = np.arange(count) % (len(_COLORS) * len(_SHAPES))
    color, shape = np.divmod(labels, len(_SHAPES))

    center = random.uniform(0.35 * _IMAGE_SIZE, 0.65 * _IMAGE_SIZE, (2, count, 1, 1))
    radius = random.uniform(0.2 * _IMAGE_SIZE, 0.33 * _IMAGE_SIZE, (count, 1, 1))
    y, x = np.abs(np.indices((_IMAGE_SIZE, _IMAGE_SIZE))[:, None] - center) / radius
    squared_distance = x * x + y * y
    disc, ring = squared_distance < 1, (squared_distance < 1) & (squared_distance > 0.35)
    cross = (np.minimum(x, y) < 0.3) & (np.maximum(x, y) < 1)
    inside = np.choose(shape[:, None, None], [disc, ring, cross])

    foreground = random.uniform(20, 110, (count, 1, 1, 3)) + 120 * np.eye(3)[color, None, None]
    background = random.uniform(20, 130, (count, 1, 1, 3))
    images = np.where(inside[..., None], foreground, background)
    images += random.randint(-50, 51, images.shape, np.int32)
    return Split.from_arrays(images.clip(0, 255).astype(np.uint8), labels)


def generate_shapes() -> Dataset:
    """Returns a fixed dataset of noisy 20x20 images of three shapes in three colors."""
    names = tuple(f"{color} {shape}" for color in _COLORS for shape in _SHAPES)
    return Dataset(names, train=_draw_shapes(5400, seed=0), test=_draw_shapes(900, seed=1))


# Pixel values 0 and 255 represent the coordinates -_EXTENT and +_EXTENT.
_EXTENT = 14
_POINT_COUNT = 2000

# (label, position along the curve from 0 to 1, standard normal noise) -> x + iy.
type _Curve = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
CURVES: dict[str, _Curve] = {
    "spirals": lambda label, position, noise: (
        (1.5 + 10.5 * position + 0.14 * noise) * np.exp(1j * np.pi * (label - 3.5 * position))
    ),
    "circles": lambda label, position, noise: (
        (3 + 6 * label + noise) * np.exp(2j * np.pi * position)
    ),
    "overlapping_circles": lambda label, position, noise: (
        (6 + noise) * np.exp(2j * np.pi * position) + 6 * label - 3
    ),
}


def generate_points(curve: _Curve) -> Dataset:
    """Returns a fixed dataset of distinct points, each a 1x2 grayscale image of x and y."""
    random, labels = np.random.RandomState(0), np.arange(2 * _POINT_COUNT) % 2
    points = curve(labels, random.uniform(size=labels.shape), random.normal(size=labels.shape))
    levels = (np.stack([points.real, points.imag], -1) / _EXTENT + 1) * 127.5
    pixels = levels.round().clip(0, 255).astype(np.uint8)
    indices = np.sort(np.unique(pixels, axis=0, return_index=True)[1])[:_POINT_COUNT]
    return Dataset(
        ("first", "second"), Split.from_arrays(pixels[indices, None, :, None], labels[indices])
    )
