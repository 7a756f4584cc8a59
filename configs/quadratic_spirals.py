"""Three dense layers with quadratic activations on two generated spirals."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("quadratic_mnist", variant)
    config.model.update(name="mlp", hidden=(64, 64, 64))
    config.data.update(name="spirals", pixel_range=(-2.0, 2.0), test_fraction=0.25)
    if has_variant(variant, "published"):
        config.train.epochs = 1000
    else:
        config.augment.shift = 0
        config.train.update(epochs=10, epoch_size=12_800, label_smoothing=0.0)
    return config
