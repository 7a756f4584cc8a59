"""An ImageNet ResNet-18 with a new head, fine-tuned on a directory of images."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.model.update(name="resnet18", algebra="real", norm="batch", init="published")
    config.model.weights = "timm/resnet18.a1_in1k"
    config.data.update(name="folder", image_size=224, resize="squash", validation_fraction=0.15)
    config.augment.flip = True
    config.train.batch_size = 32
    if has_variant(variant, "published"):
        config.augment.flip_vertical = True
        config.train.update(epochs=25, epoch_size=2550)
        config.optimizer.update(exponential_decay=0.1, decay_epochs=7)
    else:
        config.augment.crop = 0.5
        config.train.update(epochs=7, label_smoothing=0.1, select="last")
        # With a low learning rate for the head, the body would adapt to its random weights.
        config.optimizer.update(learning_rate=6e-4, head_rate_factor=20.0)
        config.optimizer.update(schedule="linear", warmup_fraction=0.1, weight_decay=0.05)
    return config
