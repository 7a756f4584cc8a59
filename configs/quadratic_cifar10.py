"""A CNN with quadratic activations on CIFAR-10."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("quadratic_mnist", variant)
    config.model.update(name="cifar_cnn", hidden=(64,), activation="quadratic")
    config.data.name = "cifar10"
    if has_variant(variant, "published"):
        config.train.epochs = 150
    else:
        config.augment.update(flip=True, fill="reflect")
        config.train.epochs = 5
    return config
