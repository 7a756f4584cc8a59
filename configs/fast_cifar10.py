"""A quaternion network and recipe for the shortest time to 78% on CIFAR-10."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.model.update(name="fast_cnn", norm="batch")
    config.data.validation_fraction = 0.0
    config.augment.flip = True
    config.train.update(epochs=3, label_smoothing=0.2)
    config.optimizer.update(name="quick_muon", learning_rate=0.03, weight_decay=0.1)
    config.optimizer.update(schedule="linear", warmup_fraction=0.03)
    if has_variant(variant, "long"):
        config.model.name = "deep_fast_cnn"
        config.data.validation_fraction = 0.02
        config.augment.shift = 2
        config.train.update(epochs=12, select="last")
        config.optimizer.update(name="muon", learning_rate=0.015, weight_decay=0.08)
    return config
