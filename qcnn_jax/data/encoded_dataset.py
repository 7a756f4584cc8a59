"""What a source of image files supplies: its examples, before any is decoded."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qcnn_jax.data.image_io import DEFAULT_SHAPE, ImageSource


class Example(NamedTuple):
    """An image to decode.

    Attributes:
        name: The name for error messages.
        source: The image.
        label: The class index, or 0. A negative label excludes the example.
        target: The mask or the target image, if the dataset has them.
    """

    name: str
    source: ImageSource
    label: int = 0
    target: ImageSource | None = None


@dataclasses.dataclass(frozen=True)
class EncodedDataset:
    """A dataset whose images are read only if the cache lacks them.

    Attributes:
        class_names: The name of each label.
        split_sizes: The example count of each split, in the order of `iterate_examples`.
        iterate_examples: Yields the examples of all splits.
        origin: The location of the images. The cache keeps one version of each origin.
        iterate_version: Yields values that change whenever the examples do.
        native_shape: The image shape to use where the config sets none. Images that are not gray
            or RGB keep their own band count.
        is_ordered: If false, each split is sorted by label and digest, so that file names do not
            affect a run.
        targets: The target of each example, if it is neither a label nor an image.
        groups: The group of each example, if the dataset has groups.
    """

    class_names: tuple[str, ...]
    split_sizes: Mapping[str, int]
    iterate_examples: Callable[[], Iterator[Example]]
    origin: str
    iterate_version: Callable[[], Iterable[object]]
    native_shape: tuple[int, ...] = DEFAULT_SHAPE
    is_ordered: bool = True
    targets: np.ndarray | None = None
    groups: np.ndarray | None = None
