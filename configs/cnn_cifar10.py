"""The deep quaternion CNN's published real baseline, with 4x4 kernels: 5,121,482 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("qcnn_cifar10", variant)
    config.model.algebra = "real"
    config.model.kernel_size = 4
    if has_variant(variant, "published"):
        config.data.pixel_range = (0.0, 1.0)
    else:
        config.model.update(dropout=0.125, dense_dropout=0.25)
        config.train.epochs = 3
    return config
