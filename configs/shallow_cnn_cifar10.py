"""A real CNN of two 4x4 convolutions on CIFAR-10: 289,226 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("qcnn_cifar10", variant)
    config.model.update(name="shallow_cnn", algebra="real", kernel_size=4)
    if has_variant(variant, "published"):
        config.data.pixel_range = (0.0, 1.0)
    return config
