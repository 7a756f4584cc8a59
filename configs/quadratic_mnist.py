"""A CNN with quadratic activations on MNIST."""

from ml_collections import ConfigDict

from qcnn_jax.config import base_config, has_variant


def get_config(variant: str = "") -> ConfigDict:
    config = base_config()
    config.model.update(name="mnist_cnn", algebra="real", hidden=(100,), norm="batch")
    config.model.activation = "quadratic_per_neuron"
    config.model.dropout = config.model.dense_dropout = 0.0
    config.data.name = "mnist"
    config.data.pixel_range = (0.0, 1.0)
    if has_variant(variant, "published"):
        config.model.update(init="uniform_modulus", norm_after=True)
        config.model.quadratic.init = "published"
        config.data.validation_fraction = 0.0
        config.train.update(epochs=40, batch_size=32, l2_penalty=0.01)
    else:
        config.augment.update(shift=1, fill="black")
        config.train.update(epochs=5, label_smoothing=0.1)
        config.optimizer.update(learning_rate=0.01, schedule="linear", warmup_fraction=0.1)
        config.optimizer.weight_decay = 0.05
    return config
