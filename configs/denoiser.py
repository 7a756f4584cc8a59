"""A grey-axis U-Net that learns from a directory of photographs to remove heavy noise."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.task = "denoising"
    config.model.algebra = "grey_axis"
    config.data.name = "folder"
    config.data.resize = "centre"
    config.data.image_size = 320
    config.data.test_fraction = 0.2
    if has_variant(variant, "published"):
        config.model.name = "dense_code_unet"
        config.model.init = "uniform_modulus"
        config.data.image_size = 256
        config.train.patch_size = 128
        config.train.epochs = 3000
        config.train.epoch_size = 3500
        config.train.batch_size = 32
        config.optimizer.learning_rate = 1e-4
    else:
        config.model.name = "unet"
        config.model.init = "glorot"
        config.augment.flip = config.augment.flip_vertical = True
        config.train.patch_size = 48
        config.train.epochs = 8
        config.train.epoch_size = 6400
        config.train.batch_size = 8
        config.optimizer.learning_rate = 0.008
        config.optimizer.schedule = "linear"
        config.optimizer.warmup_fraction = 0.05
    return config
