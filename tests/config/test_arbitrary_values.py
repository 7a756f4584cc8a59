"""Any value of any setting is accepted or raises a UserError."""

import json

import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.config import (
    apply_override,
    base_config,
    flatten_config,
    update_config,
    validate_config,
)
from qcnn_jax.errors import UserError
from qcnn_jax.training.trainer import prepare_config

TEXTS = [
    *("", " ", "0", "-1", "1", "3", "0.5", "1e-320", "1e39", "1e400", "nan", "-inf", "1j", "0x10"),
    *("true", "None", "...", "b'a'", "()", "(1,)", "(2,1)", "(1,2,3)", "((1,2),)", "{1:2}", "{1}"),
    *("[1,2]", "(-1e39,1e39)", "9" * 18, "9" * 5000, "-" + "9" * 400, "0x" + "f" * 5000),
    *("(" * 500, "-" * 100_000 + "1", "a\0b", "\udcff", "é\n", "~nobody_at_all/x", "x" * 100_000),
]
VALUES = [None, b"a", [], {}, [[1]], 1j, np.arange(3), np.float16(0.5), np.int8(2), -(10**400)]


def test_any_value_round_trips_through_json_or_raises():
    config, accepted = base_config(), 0
    for key, default in flatten_config(base_config()).items():
        for value in (*TEXTS, *VALUES):
            try:
                if isinstance(value, str):
                    apply_override(config, key, value)
                else:
                    config = validate_config({key: value})
            except UserError as error:
                assert key in str(error)  # noqa: PT017
                assert len(str(error)) < 400  # noqa: PT017
            else:
                accepted += 1
                types = {type(default), tuple} if key == "train.class_weights" else {type(default)}
                assert type(flatten_config(config)[key]) in types
        assert validate_config(json.loads(json.dumps(config.to_dict(), allow_nan=False))) == config
    assert accepted > 300


# A path or a note is any string, and a TFDS name is resolved when the data is loaded.
FREE_TEXT_KEYS = {"data.name", "data.dir", "data.cache_dir", "model.weights", "train.init_from"}
FREE_TEXT_KEYS |= {"logging.closing_note"}
STRING_KEYS = [key for key, value in flatten_config(base_config()).items() if type(value) is str]


@pytest.mark.parametrize("key", STRING_KEYS)
def test_invalid_string_setting_raises_user_error(key, tmp_path):
    control = prepare_config(
        update_config(base_config(), {key: flatten_config(base_config())[key]})
    )
    assert control == base_config()
    for text in ("\udcff", "~nobody_at_all/x", "x" * 1000, "../.."):
        if key in FREE_TEXT_KEYS:
            config = prepare_config(update_config(base_config(), {key: text}))
            assert flatten_config(config)[key].endswith(text)
        else:
            with pytest.raises(UserError, match=key):
                qcnn_jax.train(update_config(qcnn_jax.load_config("demo"), {key: text}), tmp_path)
    assert not list(tmp_path.iterdir())
