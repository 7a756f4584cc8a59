"""CapsNet with dynamic routing on Fashion-MNIST: 8,215,568 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("capsnet_mnist", variant)
    config.data.name = "fashion_mnist"
    if not has_variant(variant, "published"):
        config.augment.shift = 1
        config.train.epochs = 5
        config.optimizer.update(name="muon", learning_rate=2e-3)
    return config
