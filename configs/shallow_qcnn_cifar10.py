"""A quaternion CNN of two convolutions on CIFAR-10: 235,530 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("qcnn_cifar10", variant)
    config.model.name = "shallow_cnn"
    if has_variant(variant, "published"):
        # The published count, 2,788,608, is reached only with 512 outputs for the 10 classes.
        config.model.head_features = 512
    return config
