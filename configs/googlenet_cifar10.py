"""A GoogLeNet of nine blocks on CIFAR-10: 306,522 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("resnet_cifar10", variant)
    config.model.name = "googlenet"
    if not has_variant(variant, "published"):
        config.augment.shift = 0
        config.train.epochs = 4
        config.optimizer.weight_decay = 0.2
    return config
