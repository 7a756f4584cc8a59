"""A U-Net that labels each position of an image, a signal or a volume."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.task = "segmentation"
    config.model.update(name="segmentation_unet", norm="batch", init="glorot")
    config.data.name = "auto"
    config.augment.update(flip=True, crop=0.3, colour_jitter=0.2)
    config.train.update(epochs=32, min_epoch_size=128, batch_size=4, patch_size=256)
    config.train.class_weights = "sqrt_balanced"
    config.optimizer.update(name="muon", learning_rate=0.008, weight_decay=0.1)
    config.optimizer.update(schedule="linear", warmup_fraction=0.05)
    return config
