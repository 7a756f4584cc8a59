import copy
import pickle

import pytest

from qcnn_jax.config import (
    apply_override,
    base_config,
    flatten_config,
    get_assigned_keys,
    load_config,
    update_config,
    validate_config,
)
from qcnn_jax.errors import UserError
from tests.tiny import ROOT


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("seed", "7", 7),
        ("model.width", "2", 2.0),
        ("optimizer.learning_rate", "3E-4", 3e-4),
        ("augment.flip", "TRUE", True),
        ("augment.flip", "false", False),
        ("data.pixel_range", "(0, 1)", (0.0, 1.0)),
        ("data.pixel_range", "-2,2", (-2.0, 2.0)),
        ("data.dir", "123", "123"),
        ("data.image_size", "64", (64, 64)),
        ("data.image_size", "(48,64)", (48, 64)),
    ],
)
def test_overrides_take_the_type_of_the_default(key, text, value):
    config = base_config()
    apply_override(config, key, text)
    assert repr(flatten_config(config)[key]) == repr(value)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("train.epoch", "3", "Did you mean train.epochs"),
        ("train.epochs", "2.5", "an integer"),
        ("train.epochs", "0", "between 1 and"),
        ("train.epochs", "true", "an integer"),
        ("data.train_limit", "-1", "0 or more"),
        ("optimizer.learning_rate", "nan", "finite number"),
        ("optimizer.learning_rate", "1e999", "finite number"),
        ("model.dropout", "1", "below 1"),
        ("augment.flip", "maybe", "true or false"),
        ("data.pixel_range", "abc", "parentheses"),
        ("data.image_size", "(1,2,3)", "one or two integers"),
        ("data.image_size", "100000", "to 2,048"),
        ("data.pixel_range", "(1,0)", "increasing"),
    ],
)
def test_invalid_override_raises(key, text, message):
    with pytest.raises(UserError, match=message):
        apply_override(base_config(), key, text)


def test_configs_are_locked():
    with pytest.raises(AttributeError, match="epochs"):
        load_config("demo").train.epoch = 3
    with pytest.raises(UserError, match="Unknown config key 'train.epoch'"):
        validate_config({"train": {"epoch": 3}})


def test_path_and_scalar_size_are_converted(tmp_path):
    config = load_config("photos")
    config.data.dir, config.data.image_size = tmp_path, 96
    data = validate_config(config).data
    assert (data.dir, data.image_size) == (str(tmp_path), (96, 96))


def test_preset_loads_by_name_or_path():
    by_file = load_config(f"{ROOT}/configs/qcnn_cifar10.py:published")
    assert by_file == load_config("qcnn_cifar10:published") != load_config("qcnn_cifar10")


def test_published_recipe():
    settings = flatten_config(load_config("qcnn_cifar10:published"))
    expected = {
        "model.colour_parts": "rij",
        "data.pixel_range": (-1, 1),
        "data.validation_fraction": 0,
        "augment.flip": False,
        "augment.shift": 0,
        "train.epochs": 80,
        "train.batch_size": 32,
        "train.label_smoothing": 0,
        "optimizer.name": "rmsprop",
        "optimizer.schedule": "constant",
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 1e-6,
    }
    assert {key: settings[key] for key in expected} == expected
    assert load_config("cnn_cifar10:published").data.pixel_range == (0, 1)
    assert load_config("qcnn_cifar10").model.colour_parts == "ijk"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("qcnn_cifar", "Did you mean qcnn_cifar10"),
        ("qcnn_cifar10:publish", "only :published"),
        ("demo:published", "no variants"),
    ],
)
def test_unknown_preset_or_variant_raises(spec, message):
    with pytest.raises(UserError, match=message):
        load_config(spec)


def test_unknown_key_in_config_file_raises(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from qcnn_jax import load_config\n"
        "def get_config():\n"
        "    config = load_config('demo')\n"
        "    config.train.epoch = 3\n"
        "    return config\n"
    )
    with pytest.raises(UserError, match="mine.py failed.*epoch"):
        load_config(path)


def test_assigned_keys_exclude_preset_values_and_survive_copies():
    config = load_config("demo")
    assert get_assigned_keys(config) == set()
    config.model.capsules.bias = False
    config.train.update(epochs=2)
    expected = {"model.capsules.bias", "train.epochs"}
    for other in (
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
        validate_config(config),
    ):
        assert get_assigned_keys(other) == expected
    assert get_assigned_keys(update_config(config, {"seed": 0})) == expected | {"seed"}
    assert get_assigned_keys(config) == expected
    assert get_assigned_keys({"seed": 0, "model": {"hidden": [128], "width": 2}}) == {"model.width"}
