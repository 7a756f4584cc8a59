"""The deep quaternion CNN on CIFAR-10: 2,032,650 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    if has_variant(variant, "published"):
        config.model.init = "published"
        config.model.colour_parts = "rij"
        config.data.validation_fraction = 0.0
        config.train.epochs = 80
        config.train.batch_size = 32
        config.optimizer.name = "rmsprop"
        config.optimizer.learning_rate = 1e-4
        config.optimizer.weight_decay = 1e-6
    else:
        config.model.init = "glorot"
        config.data.validation_fraction = 0.05
        config.data.pixel_range = (-2.0, 2.0)
        config.augment.flip = True
        config.train.epochs = 8
        config.train.batch_size = 64
        config.train.label_smoothing = 0.1
        config.optimizer.learning_rate = 1.5e-3
        config.optimizer.schedule = "linear"
        config.optimizer.warmup_fraction = 0.1
        config.optimizer.weight_decay = 0.05
    return config
