"""Loading arrays from memory, as a run of a model of any spatial rank would."""

import numpy as np

from qcnn_jax.data import DataRequest, TargetKind, load_dataset
from tests.data.images import create_data_config


def create_signals(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def load_arrays(arrays, kind=TargetKind.CLASS, ranks=(1, 2, 3, 0), **settings):
    if kind is TargetKind.CLASS and "x" in arrays:
        arrays = {"y": np.arange(len(arrays["x"])) % 2} | arrays
    config = create_data_config("", "npz", **settings)
    return load_dataset(config, DataRequest(kind, ranks, arrays=arrays))


def read_inputs(split):
    return split.read(np.arange(len(split)))["inputs"]


def read_targets(split):
    return split.read(np.arange(len(split)))["targets"]
