"""A network for a directory of photographs, trained from scratch at 64 to 224 pixels."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model.name = "photo_cnn"
    config.model.norm = "batch"
    config.model.init = "glorot"
    config.model.dense_dropout = 0.125
    config.data.name = "folder"
    config.data.image_size = 64
    config.augment.flip = True
    config.augment.crop = 0.5
    config.augment.colour_jitter = 0.2
    config.train.epochs = 20
    config.train.batch_size = 32
    config.train.label_smoothing = 0.1
    config.optimizer.learning_rate = 3e-3
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_fraction = 0.1
    config.optimizer.weight_decay = 0.05
    return config
