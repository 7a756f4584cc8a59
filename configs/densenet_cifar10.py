"""A DenseNet of sixteen layers on CIFAR-10: 272,714 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("resnet_cifar10", variant)
    config.model.name = "densenet"
    if not has_variant(variant, "published"):
        config.augment.shift = 1
        config.train.epochs = 5
        config.optimizer.weight_decay = 0.17
    return config
