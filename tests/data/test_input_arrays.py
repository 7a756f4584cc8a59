import json

import numpy as np
import pytest

from qcnn_jax.data import DataRequest, DataSpec, TargetKind, dataset, load_dataset
from qcnn_jax.data.sources import resolve_source_name
from qcnn_jax.errors import UserError
from tests.data.arrays import create_signals, load_arrays, read_inputs
from tests.data.images import create_data_config

X = create_signals(40, 17, 6)
ANY_RANK = (2, 1, 3, 0)
FRACTIONS = np.random.default_rng(0).uniform(size=(40, 9, 11, 3))


@pytest.mark.parametrize(
    ("shape", "ranks", "layout", "expected"),
    [
        ((), ANY_RANK, "auto", (1,)),
        ((7,), ANY_RANK, "auto", (7,)),
        ((30,), (1, 2, 3), "auto", (30, 1)),
        ((16, 200), (1,), "auto", (16, 200)),
        ((30, 6), ANY_RANK, "auto", (30, 6)),
        ((30, 20), (2,), "auto", (30, 20, 1)),
        ((3, 3, 204), ANY_RANK, "auto", (3, 3, 204)),
        ((5, 6, 7, 2), ANY_RANK, "auto", (5, 6, 7, 2)),
        ((6, 30), (1,), "channels_first", (30, 6)),
        ((6, 30), (1,), "channels_last", (6, 30)),
        ((5, 6, 7), ANY_RANK, "no_channels", (5, 6, 7, 1)),
    ],
)
def test_layout_gives_input_shape(shape, ranks, layout, expected):
    arrays = {"x": create_signals(12, *shape)}
    assert load_arrays(arrays, ranks=ranks, layout=layout).input_shape == expected


@pytest.mark.parametrize(
    ("x", "ranks"),
    [
        (create_signals(12, 6, 128), (1,)),
        (create_signals(12, 64, 500), (1,)),
        (create_signals(12, 13, 20, 20), (2,)),
        (create_signals(12, 20, 20), ANY_RANK),
        (FRACTIONS[..., 0], ANY_RANK),
    ],
)
def test_ambiguous_layout_names_the_setting(x, ranks):
    with pytest.raises(UserError, match="Set data.layout to channels_last"):
        load_arrays({"x": x}, ranks=ranks)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e50, 0), (1, 1e9), (3, -40)])
def test_standardized_inputs_do_not_depend_on_unit(scale, offset):
    expected, actual = (load_arrays({"x": x}) for x in (X, X * scale + offset))
    np.testing.assert_allclose(read_inputs(actual.test), read_inputs(expected.test), atol=2e-6)


def test_statistics_come_from_training_split_in_any_chunks(monkeypatch):
    monkeypatch.setattr(dataset, "_CHUNK_SIZE", 300)
    x = X * np.arange(6) + 0.1
    loaded = load_arrays({"x": x, "x_test": X[:4] * 1e3, "y_test": np.arange(4) % 2})
    train = x[loaded.train.rows].reshape(-1, 6)
    offset, scale = loaded.spec.input_scaling
    np.testing.assert_allclose(offset, train.mean(0), rtol=1e-12)
    np.testing.assert_allclose(scale[1:], train.std(0)[1:], rtol=1e-12)
    assert abs(read_inputs(loaded.train)[..., 0]).max() < 1e-6  # A constant channel.
    assert DataSpec.from_json(json.loads(json.dumps(loaded.spec.to_json()))) == loaded.spec


def test_vectors_share_one_scale_and_keep_their_mean():
    x = X * np.arange(1, 7) + 5
    loaded = load_arrays({"x": x}, vectors=True)
    vectors = x[loaded.train.rows].reshape(-1, 2, 3)
    expected = vectors / np.sqrt(np.square(vectors).mean((0, 2), keepdims=True))
    np.testing.assert_allclose(read_inputs(loaded.train).reshape(-1, 2, 3), expected, rtol=1e-6)
    with pytest.raises(UserError, match="multiple of 3 channels, but the inputs have 5"):
        load_arrays({"x": X[..., :5]}, vectors=True)


@pytest.mark.parametrize("dtype", ["float16", ">f4", "int8", "uint16", "int64"])
def test_numeric_type_changes_nothing(dtype):
    x = abs(X * 20).round()
    expected, actual = (load_arrays({"x": array}) for array in (x, x.astype(dtype)))
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    np.testing.assert_array_equal(read_inputs(actual.train), read_inputs(expected.train))


def test_complex_channel_becomes_two():
    expected, actual = (load_arrays({"x": x}) for x in (X, X[..., ::2] + 1j * X[..., 1::2]))
    np.testing.assert_array_equal(read_inputs(actual.train), read_inputs(expected.train))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_binary_images_equal_their_floats(dtype):
    x = FRACTIONS.round()
    expected, actual = (load_arrays({"x": array}, ranks=(2,)) for array in (x, x.astype(dtype)))
    assert set(np.unique(read_inputs(actual.train))) == {0, 255}
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_fractions_of_255_are_8_bit_images(dtype):
    pixels = (FRACTIONS * 255).astype(np.uint8)
    loaded = load_arrays({"x": (pixels / 255).astype(dtype)}, ranks=(2,))
    np.testing.assert_array_equal(read_inputs(loaded.train), pixels[loaded.train.rows], strict=True)


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_float_images_are_never_quantized(scale):
    loaded = load_arrays({"x": FRACTIONS * scale}, ranks=(2,))
    train = FRACTIONS[loaded.train.rows]
    expected = (train - train.mean((0, 1, 2))) / train.std((0, 1, 2))
    np.testing.assert_allclose(read_inputs(loaded.train), expected, atol=1e-5)


def test_run_that_needs_pixels_keeps_their_range_or_raises():
    def load(x):
        request = DataRequest(TargetKind.NONE, needs_pixels=True, arrays={"x": x})
        return load_dataset(create_data_config("", "npz"), request)

    train = load(FRACTIONS).train
    np.testing.assert_allclose(read_inputs(train), 255 * FRACTIONS[train.rows], rtol=1e-6)
    with pytest.raises(UserError, match="needs pixels"):
        load(FRACTIONS - 0.5)


def test_npy_directory_is_mapped_and_equals_npz(tmp_path):
    arrays = {"x": X.swapaxes(1, 2), "y": np.arange(40) % 2, "groups": np.arange(40) // 4}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    config = create_data_config(tmp_path, "npz", layout="channels_first")
    loaded = load_dataset(config, DataRequest(spatial_ranks=(1,)))
    assert isinstance(loaded.train.inputs, np.memmap)
    assert loaded.compute_fingerprint() == load_arrays(arrays | {"x": X}).compute_fingerprint()
    assert resolve_source_name(create_data_config(tmp_path, "auto")) == "npz"


def test_non_finite_input_is_located_across_chunks(monkeypatch):
    monkeypatch.setattr(dataset, "_CHUNK_SIZE", 300)
    x = X.copy()
    x[31, 4, 5] = np.nan
    with pytest.raises(UserError, match=r"x\[31, 4, 5\] is nan"):
        load_arrays({"x": x})
