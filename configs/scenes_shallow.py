"""Three convolutions on 15 scenes, in grey at 64x64: 75,023 parameters."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.model.name = "scene_cnn"
    config.model.algebra = "real"
    config.model.init = "he_uniform"
    config.model.dropout = config.model.dense_dropout = 0.0
    config.data.update(name="folder", image_size=64, channels=1, resize="squash")
    config.data.validation_fraction = 0.15
    config.train.batch_size = 32
    if has_variant(variant, "published"):
        config.model.last_relu = False
        config.data.pixel_range = (0.0, 1.0)
        config.train.epochs = 25
        config.optimizer.update(name="momentum", exponential_decay=0.1, decay_epochs=7)
    else:
        config.augment.update(flip=True, shift=4)
        config.train.update(epochs=100, patience=30, label_smoothing=0.1)
        config.optimizer.update(learning_rate=3e-3, exponential_decay=0.97, weight_decay=0.05)
    return config
