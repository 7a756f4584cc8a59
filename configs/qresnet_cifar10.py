"""The ResNet in quaternions, twice as wide, with quaternion batch norm, on CIFAR-10."""

from ml_collections import ConfigDict

from qcnn_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("resnet_cifar10")
    config.model.algebra = "quaternion"
    config.model.norm = "shared_variance"
    config.model.width = 2.0
    config.augment.shift = 1
    config.train.epochs = 7
    config.optimizer.update(learning_rate=0.015, weight_decay=0.08)
    return config
