"""The examples of each training step, as a pure function of the seed and the step."""

import functools
import math

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Split


def _get_fixed_epoch_size(example_count: int, config: ConfigDict) -> int:
    """Returns the examples in an epoch, or 0 if an epoch is one pass over the data."""
    minimum = config.min_epoch_size if config.min_epoch_size > example_count else 0
    return config.epoch_size or minimum


def count_steps_per_epoch(example_count: int, config: ConfigDict) -> int:
    """Counts an epoch's batches, including a partial one. `config` is the train section."""
    epoch_size = _get_fixed_epoch_size(example_count, config) or example_count
    return math.ceil(epoch_size / config.batch_size)


@functools.lru_cache(maxsize=2)
def _get_permutation(example_count: int, seed: int, pass_index: int) -> np.ndarray:
    return np.random.RandomState([seed, pass_index]).permutation(example_count)


def get_training_batch(
    split: Split, config: ConfigDict, seed: int, step: int, local_slice: slice = np.s_[:]
) -> dict[str, np.ndarray]:
    """Returns the fields of `Split.read`, and a "weight", for the examples of a zero-based step.

    A partial last batch is padded with the epoch's first examples, at weight 0. With a fixed
    epoch size, shuffled passes follow each other regardless of epoch boundaries, so no
    batch is partial. Only `local_slice` of the batch is read.
    """
    example_count, batch_size = len(split), config.batch_size
    if _get_fixed_epoch_size(example_count, config):
        pass_indices, offsets = np.divmod(step * batch_size + np.arange(batch_size), example_count)
        indices = np.concatenate(
            [
                _get_permutation(example_count, seed, index)[offsets[pass_indices == index]]
                for index in np.unique(pass_indices)
            ]
        )
    else:
        epoch, batch_index = divmod(step, count_steps_per_epoch(example_count, config))
        offsets = batch_index * batch_size + np.arange(batch_size)
        indices = _get_permutation(example_count, seed, epoch)[offsets % example_count]
    batch = split.read(indices[local_slice])
    if config.patch_size:
        space = split.inputs.shape[1:-1]
        max_corner = np.maximum(np.subtract(space, config.patch_size), 0)
        random = np.random.RandomState([seed, step, 1])
        corners = random.randint(0, max_corner + 1, (batch_size, len(space)), np.int64)
        is_dense = split.spec and split.spec.has_dense_targets
        for name in ("inputs", "targets") if is_dense else ("inputs",):
            batch[name] = _crop_patches(batch[name], config.patch_size, corners[local_slice])
    return batch | {"weight": (offsets[local_slice] < example_count).astype(np.float32)}


def _crop_patches(values: np.ndarray, size: int, corners: np.ndarray) -> np.ndarray:
    """Crops a patch from each example on the host, so that only the patches are transferred."""
    pairs = zip(values, corners, strict=True)
    return np.stack([x[*(slice(start, start + size) for start in corner)] for x, corner in pairs])
