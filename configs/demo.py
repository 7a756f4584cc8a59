"""A small quaternion CNN on generated colored shapes: offline, and done in seconds."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model.width = 0.25
    config.model.dropout = 0.125
    config.model.dense_dropout = 0.25
    config.data.name = "shapes"
    config.augment.flip = True
    config.train.epochs = 4
    # Divides over 1, 2, 3, 4, 6 or 8 devices.
    config.train.batch_size = 48
    config.optimizer.learning_rate = 2e-3
    config.logging.closing_note = (
        "Next, train on CIFAR-10 (a 170 MB download, or add --config.data.dir=DIRECTORY):\n"
        "  qcnn train --config=qcnn_cifar10 --workdir=runs/qcnn"
    )
    return config
