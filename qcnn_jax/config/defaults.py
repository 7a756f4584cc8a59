"""Every setting and its default. `docs/settings.md` explains them.

A saved run is read over these defaults, so a new key's default must keep the behaviour that
runs had without it.
"""

from ml_collections import ConfigDict, FieldReference

from qcnn_jax.config.tracking import create_tracked_config


def base_config() -> ConfigDict:
    """Returns the default of every setting, as the starting point of a config file.

    Returns:
        A new config. It is locked, so assigning a mistyped key raises an `AttributeError`.

    Example:
        >>> config = base_config()
        >>> config.model.algebra = "real"
        >>> config.train.batch_size
        128
    """

    def allow_any_type(default: object) -> FieldReference:
        # Accepts a Path for a string, or one number for a size. `validate_config` converts it.
        return FieldReference(default, field_type=object)

    settings = {
        "seed": 0,
        "task": "classification",
        "model": {
            "name": "deep_cnn",
            "algebra": "quaternion",
            "phm_size": 4,
            "width": 1.0,
            "init": "he",
            "norm": "none",
            "colour_parts": "ijk",
            "kernel_size": 3,
            "dropout": 0.25,
            "dense_dropout": 0.5,
            "head_features": 0,
            "auxiliary_heads": False,
            "last_relu": True,
            "pool_first": False,
            "standardize": "none",
            "weights": allow_any_type(""),
            "hidden": allow_any_type((128,)),
            "activation": "relu",
            "norm_after": False,
            "quadratic": {"init": "nearly_linear", "pairing": "columns"},
            "capsules": {
                "iterations": 3,
                "bias": False,
                "detach": False,
                "primary_relu": False,
                "init_deviation": 0.0,
                "pad_to": 0,
                "decoder": True,
            },
        },
        "data": {
            "name": "cifar10",
            "dir": allow_any_type(""),
            "cache_dir": allow_any_type(""),
            "split_seed": 0,
            "validation_fraction": 0.1,
            "test_fraction": 0.1,
            "folds": 0,
            "fold": 0,
            "train_limit": 0,
            "test_limit": 0,
            "image_size": allow_any_type(()),
            "channels": 0,
            "resize": "crop",
            "skip_unreadable": False,
            "pixel_range": (-1.0, 1.0),
            "layout": "auto",
            "scaling": "auto",
            "vectors": False,
            "ignore_label": -1,
        },
        "augment": {
            "flip": False,
            "flip_vertical": False,
            "shift": 0,
            "fill": "reflect",
            "crop": 0.0,
            "crop_aspect": 4 / 3,
            "colour_jitter": 0.0,
            "rotate": False,
            "scale": 0.0,
            "noise": 0.0,
        },
        "noise": {
            "salt_and_pepper": 0.3,
            "gaussian": 0.05,
        },
        "train": {
            "epochs": 10,
            "epoch_size": 0,
            "min_epoch_size": 0,
            "patch_size": 0,
            "batch_size": 128,
            "precision": "float32",
            "label_smoothing": 0.0,
            "reconstruction_weight": 0.392,
            "auxiliary_weight": 0.3,
            "l2_penalty": 0.0,
            "class_weights": allow_any_type("none"),
            "metric": "",
            "select": "best",
            "patience": 0,
            "trainable": "all",
            "init_from": allow_any_type(""),
        },
        "optimizer": {
            "name": "adamw",
            "learning_rate": 1e-3,
            "head_rate_factor": 1.0,
            "schedule": "constant",
            "warmup_fraction": 0.0,
            "inverse_time_decay": 0.0,
            "exponential_decay": 1.0,
            "decay_epochs": 1,
            "weight_decay": 0.0,
        },
        "logging": {
            "every_steps": 50,
            "checkpoint_seconds": 120.0,
            "closing_note": "",
        },
    }
    return create_tracked_config(settings).lock()
