"""A ResNet of nine blocks on CIFAR-10: 282,458 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.model.name = "resnet"
    config.model.algebra = "real"
    config.model.standardize = "cifar10"
    config.augment.flip = True
    config.train.select = "last"
    if has_variant(variant, "published"):
        config.model.norm = "layer"
        config.model.init = "published"
        config.data.validation_fraction = 0.2
        config.augment.crop = 0.2
        config.augment.crop_aspect = 1.1
        config.train.epochs = 50
        config.optimizer.learning_rate = 3e-4
        config.optimizer.weight_decay = 1e-4
    else:
        config.model.norm = "batch"
        config.model.pool_first = True
        config.data.validation_fraction = 0.02
        config.augment.shift = 2
        config.train.epochs = 15
        config.train.batch_size = 64
        config.train.label_smoothing = 0.1
        config.optimizer.name = "muon"
        config.optimizer.learning_rate = 0.01
        config.optimizer.schedule = "linear"
        config.optimizer.warmup_fraction = 0.03
        config.optimizer.weight_decay = 0.07
    return config
