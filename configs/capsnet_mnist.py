"""CapsNet with dynamic routing on MNIST: 8,215,568 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.task = "capsules"
    config.model.name = "capsnet"
    config.model.algebra = "real"
    config.model.kernel_size = 9
    config.model.init = "uniform_modulus"
    config.data.name = "mnist"
    config.data.pixel_range = (0.0, 1.0)
    config.train.select = "last"
    if has_variant(variant, "published"):
        config.model.capsules.update(bias=True, detach=True, primary_relu=True, init_deviation=0.01)
        config.data.validation_fraction = 1 / 12
        config.train.epochs = 50
    else:
        config.data.validation_fraction = 0.025
        config.augment.shift = 2
        config.augment.fill = "black"
        config.train.epochs = 8
        config.optimizer.learning_rate = 1.5e-3
        config.optimizer.schedule = "linear"
        config.optimizer.warmup_fraction = 0.05
    return config
