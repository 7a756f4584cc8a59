"""The path from the config's data section to a dataset: read, preprocess, split, standardize."""

import numpy as np
from ml_collections import ConfigDict

from qcnn_jax.data import format1
from qcnn_jax.data.dataset import NO_DIGESTS, Dataset
from qcnn_jax.data.folds import select_fold
from qcnn_jax.data.image_cache import preprocess_dataset
from qcnn_jax.data.request import DataRequest
from qcnn_jax.data.sources import read_source
from qcnn_jax.data.splits import apply_splits
from qcnn_jax.data.standardization import attach_spec
from qcnn_jax.data.targets import validate_targets

_DEFAULT_REQUEST = DataRequest()


def load_dataset(
    config: ConfigDict,
    request: DataRequest = _DEFAULT_REQUEST,
    pretrained_digests: np.ndarray = NO_DIGESTS,
) -> Dataset:
    """Reads, preprocesses and splits a dataset.

    Args:
        config: The config's data section.
        request: The needs of the run's task and model.
        pretrained_digests: The digests, of either format version, of the images that the initial
            weights were trained on. These images are kept out of validation and test.

    Returns:
        Splits that have no example in common, except in format version 1.
    """
    if request.format_version == 1:
        return attach_spec(
            format1.load_dataset(config, request, pretrained_digests), config, request
        )
    source = read_source(config, request)
    if pretrained_digests.size:
        dataset, pretrained_digests = format1.preprocess_and_match(
            source, config, pretrained_digests, request
        )
    else:
        dataset, _ = preprocess_dataset(source, config, request)
    dataset = validate_targets(dataset, config, request.target_kind)
    dataset = select_fold(dataset, config, pretrained_digests)
    return attach_spec(apply_splits(dataset, config, pretrained_digests), config, request)
