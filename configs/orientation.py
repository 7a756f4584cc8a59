"""A residual network that estimates a sensor's orientation from signals of 3-D vectors."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.task = "rotation"
    config.data.update(name="npz", vectors=True, validation_fraction=0.0)
    if has_variant(variant, "equivariant"):
        config.model.update(name="equivariant_cnn", kernel_size=5)
        config.train.update(epochs=20, min_epoch_size=2048, batch_size=64)
        config.optimizer.update(learning_rate=0.01, weight_decay=0.1)
        config.optimizer.update(schedule="cosine", warmup_fraction=0.15)
    else:
        config.model.update(name="bilinear_resnet", width=1.5, kernel_size=1)
        config.model.update(norm="batch", init="glorot")
        config.train.update(epochs=16, min_epoch_size=12_800, batch_size=32)
        config.optimizer.update(name="muon", learning_rate=0.02, weight_decay=0.2)
        config.optimizer.update(schedule="linear", warmup_fraction=0.1)
    return config
