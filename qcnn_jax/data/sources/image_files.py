"""The dataset of a list of image files, as a directory or a manifest supplies it."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.encoded_dataset import EncodedDataset, Example
from qcnn_jax.data.image_io import DEFAULT_SHAPE, get_original_pixels, open_image

# The default limit on the longer side of an image with a dense target.
_MAX_DENSE_SIDE = 256


def create_file_dataset(
    examples: Mapping[str, Sequence[Example]],
    config: ConfigDict,
    origin: str,
    class_names: tuple[str, ...] = (),
    targets: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> EncodedDataset:
    """Returns the dataset of each split's `examples`, whose sources and targets are paths."""

    def iterate_examples() -> Iterator[Example]:
        return itertools.chain.from_iterable(examples.values())

    def iterate_version() -> Iterator[object]:
        for _, path, label, target in iterate_examples():
            yield path, label, _get_file_version(path), target, _get_file_version(target)

    needs_size = examples["train"][0].target is not None and not config.image_size
    return EncodedDataset(
        class_names,
        {split: len(split_examples) for split, split_examples in examples.items()},
        iterate_examples,
        origin,
        iterate_version,
        native_shape=_find_dense_shape(examples["train"]) if needs_size else DEFAULT_SHAPE,
        is_ordered=False,
        targets=targets,
        groups=groups,
    )


def _get_file_version(path: object) -> tuple[int, ...]:
    if not isinstance(path, str):
        return ()
    try:
        stat = os.stat(path)
    except OSError:  # Decoding reports the file as unreadable.
        return ()
    # ctime reveals a replaced file even if its size and mtime were preserved.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _find_dense_shape(examples: Sequence[Example]) -> tuple[int, ...]:
    """Returns the first image's size, divided by the least integer that meets the limit."""
    for example in examples:
        with contextlib.suppress(Exception):  # Decoding reports the file as unreadable.
            size = get_original_pixels(open_image(example.source)).shape[:2]
            divisor = math.ceil(max(size) / _MAX_DENSE_SIDE)
            return (*(max(side // divisor, 1) for side in size), DEFAULT_SHAPE[2])
    return DEFAULT_SHAPE
