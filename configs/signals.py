"""A residual network for multichannel signals, in arrays of shape (examples, time, channels)."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, parse_variants
from qcnn_jax.errors import UserError


def get_config(variant: str = "") -> ConfigDict:
    if len(parse_variants(variant, "equivariant", "transformer")) > 1:
        raise UserError(f"The variant {variant!r} names two models. Choose one.")
    config = base_config()
    config.data.name = "npz"
    config.train.update(min_epoch_size=2048, label_smoothing=0.1)
    config.optimizer.update(name="muon", learning_rate=0.01, weight_decay=0.2)
    if variant == "equivariant":
        config.model.update(name="equivariant_cnn", kernel_size=5)
        config.data.update(vectors=True, validation_fraction=0.0)
        config.augment.update(shift=15, scale=0.01)
        config.train.update(epochs=20, batch_size=64)
        config.optimizer.update(weight_decay=0.3, schedule="cosine", warmup_fraction=0.15)
    else:
        config.model.update(name="signal_resnet", norm="batch", init="glorot")
        config.augment.shift = 8
        config.train.update(epochs=12, batch_size=32, select="last")
        config.optimizer.update(schedule="linear", warmup_fraction=0.1)
    if variant == "transformer":
        config.model.update(name="signal_transformer", norm="batch", init="glorot", dropout=0.0)
        config.train.update(epochs=10, batch_size=64)
    return config
