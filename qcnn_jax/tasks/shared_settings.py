"""The part of a config and of a data spec that a built-in model's compiled steps depend on."""

import dataclasses

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from qcnn_jax.config import flatten_config
from qcnn_jax.data import DataSpec
from qcnn_jax.data.spec import Scaling

# These act on the host, or reach a program through its arguments and their shapes.
_RUN_KEY_PREFIXES = (
    *("seed", "data.", "optimizer.", "logging.", "train.epochs", "train.epoch_size"),
    *("train.min_epoch_size", "train.batch_size", "train.metric", "train.select"),
    *("train.patience", "train.init_from"),
)
_TRACED_DATA_KEYS = ("data.pixel_range", "data.vectors")
_EMPTY_SCALING = Scaling((), ())


def remove_run_settings(config: ConfigDict) -> ConfigDict:
    """Returns `config` without the keys in which runs of one program may differ."""
    settings = {
        key: value
        for key, value in flatten_config(config).items()
        if key in _TRACED_DATA_KEYS or not key.startswith(_RUN_KEY_PREFIXES)
    }
    return ConfigDict(unflatten_dict(settings, sep=".")).lock()


def remove_statistics(data: DataSpec, config: ConfigDict) -> DataSpec:
    """Returns `data` without the values that are computed from a training split."""
    # Color jitter converts standardized inputs back to pixels, on the device.
    if data.input_scaling and not config.augment.colour_jitter:
        data = dataclasses.replace(data, input_scaling=_EMPTY_SCALING)
    if data.target_scaling:
        data = dataclasses.replace(data, target_scaling=_EMPTY_SCALING)
    return dataclasses.replace(data, class_frequencies=())
