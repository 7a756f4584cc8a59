"""The grey-axis CNN of Zhu et al. on CIFAR-10: 2,506,378 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import load_config, parse_variants


def get_config(variant: str = "") -> ConfigDict:
    variants = parse_variants(variant, "published", "baseline")
    config = load_config("qcnn_cifar10:published" if "published" in variants else "qcnn_cifar10")
    config.model.name = "grey_axis_cnn"
    config.model.algebra = "grey_axis"
    config.model.init = "uniform_modulus"
    if "baseline" in variants:
        # A real channel for each of its features of three.
        config.model.algebra = "real"
        config.model.width = 1 / 3
    if "published" in variants:
        config.data.pixel_range = (0.0, 1.0)
        config.augment.flip = True
        config.augment.shift = 3
        config.augment.fill = "edge"
        config.train.epochs = 30
        config.optimizer.name = "keras_rmsprop"
        config.optimizer.weight_decay = 0.0
        config.optimizer.inverse_time_decay = 1e-6
    else:
        config.model.dropout = 0.125
        config.model.dense_dropout = 0.25
        config.train.epochs = 8 if "baseline" in variants else 4
        config.optimizer.learning_rate = 2e-3
    return config
