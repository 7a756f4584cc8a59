"""The 15-scene network with batch norm and dropout: 75,165 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import has_variant, load_config


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("scenes_shallow", variant)
    config.model.norm = "batch"
    config.optimizer.name = "adamw"
    if has_variant(variant, "published"):
        config.augment.flip = config.augment.flip_vertical = True
        # The plain images and a flipped copy, which here holds no validation image.
        config.train.epoch_size = 2550
    else:
        config.model.update(dropout=0.05, dense_dropout=0.5)
        config.augment.shift = 6
        config.train.patience = 40
        config.optimizer.update(learning_rate=0.01, weight_decay=0.3)
    return config
