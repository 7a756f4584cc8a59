"""Prediction prepares its inputs as evaluation does."""

import jax.numpy as jnp
import numpy as np
import pytest
import tifffile

from qcnn_jax.config import validate_config
from qcnn_jax.data import DataRequest, load_dataset
from qcnn_jax.errors import UserError
from qcnn_jax.inference.inputs import InputReader
from qcnn_jax.models.registry import ANY_RANK
from tests.inference.runs import COUNT, create_run, draw_pixels, draw_values

COMPLEX = draw_values(9, 2) + 1j * draw_values(9, 2, seed=1)
FRACTIONS = np.random.default_rng(0).random((30, 6, 8, 3))
CASES = {
    "scalars": (draw_values(), {}),
    "table": ((100 * draw_values(5)).astype(np.int16), {}),
    "large_offset": (1e12 + draw_values(9, 2), {"layout": "channels_last"}),
    "channels_first": (draw_values(2, 9), {"layout": "channels_first"}),
    "no_channels": (draw_values(9).astype(np.float16), {"layout": "no_channels"}),
    "complex": (COMPLEX, {"layout": "channels_last"}),
    "complex_no_channels": (COMPLEX[..., 0], {"layout": "no_channels"}),
    "vectors": (draw_values(9, 6), {"vectors": True}),
    "volumes": (draw_values(3, 4, 5, 2), {"layout": "channels_last"}),
    "bands": (draw_values(6, 8, 5), {}),
    "selected_bands": (draw_values(6, 8, 5), {"channels": 2}),
    "resized_bands": (draw_values(5, 6, 8), {"layout": "channels_first", "image_size": (4, 5)}),
    "uint16": (257 * draw_pixels(6, 8, 3).astype(np.uint16), {}),
    "pixels": (draw_pixels(6, 8, 3), {}),
    "pixels_as_floats": (draw_pixels(6, 8, 3) / 255, {}),
    "pixels_first": (draw_pixels(3, 6, 8), {"image_size": (4, 5)}),
    "narrow_pixels_first": (draw_pixels(3, 6, 4), {"layout": "channels_first", "image_size": 5}),
    "standardized_pixels": (draw_pixels(6, 8, 3), {"scaling": "standardize"}),
    "gray_to_rgb": (draw_pixels(6, 8), {"channels": 3}),
    "booleans": (draw_pixels(6, 8, high=2).astype(bool), {}),
    "binary": (draw_pixels(6, 8, high=2), {}),
    "resized_binary": (draw_pixels(6, 8, high=2).astype(int), {"image_size": (4, 5)}),
    "fractions": (FRACTIONS, {}),
    "resized_fractions": (FRACTIONS, {"image_size": (4, 5), "resize": "squash"}),
    "fractions_to_gray": (FRACTIONS, {"channels": 1, "pixel_range": (0, 1)}),
}


def create_reader(x, settings):
    """Returns the reader of a run on `x`, and the test inputs as evaluation reads them."""
    config = validate_config({"data": {"name": "npz", **settings}}).data
    y = np.arange(len(x)) % 2
    arrays = {"x_train": x[:-COUNT], "y_train": y[:-COUNT]}
    arrays |= {"x_test": x[-COUNT:], "y_test": y[-COUNT:]}
    dataset = load_dataset(config, DataRequest(spatial_ranks=ANY_RANK, arrays=arrays))
    expected = dataset.test.read(np.arange(COUNT))["inputs"]
    return InputReader(dataset.spec, config, quantizes=False), expected


def prepare_inputs(reader, inputs):
    examples, is_single = reader.list_examples(inputs)
    rows = list(reader.prepare_examples(examples))
    return rows[0] if is_single else np.array(rows)


@pytest.mark.parametrize("case", CASES)
def test_arrays_are_prepared_as_in_evaluation(case):
    x, settings = CASES[case]
    reader, expected = create_reader(x, settings)
    x = x[-COUNT:]
    for inputs, rows in ((x, expected), (list(x), expected), (x[:1], expected[:1])):
        np.testing.assert_array_equal(prepare_inputs(reader, inputs), rows, strict=True)
    np.testing.assert_array_equal(prepare_inputs(reader, x[2]), expected[2], strict=True)
    np.testing.assert_array_equal(list(reader.prepare_examples(iter(x))), expected)
    np.testing.assert_allclose(prepare_inputs(reader, x.tolist()), expected, atol=1e-3)


def test_jax_arrays_and_npy_paths_are_accepted(tmp_path):
    x = np.round(8 * draw_values(9, 2))
    reader, expected = create_reader(x, {"layout": "channels_last"})
    np.save(tmp_path / "x.npy", x[-COUNT:].astype(">f4"))
    for inputs in (jnp.asarray(x[-COUNT:], jnp.bfloat16), tmp_path / "x.npy"):
        np.testing.assert_array_equal(prepare_inputs(reader, inputs), expected)


def test_dark_image_has_the_scale_of_its_batch():
    reader, _ = create_reader(*CASES["pixels"])
    images = np.stack([np.ones((6, 8, 3)), np.full((6, 8, 3), 200.0)])
    np.testing.assert_array_equal(prepare_inputs(reader, images), images)


def test_float_run_keeps_the_scale_of_values_just_above_one():
    reader, _ = create_reader(*CASES["fractions"])
    low, middle, high = (prepare_inputs(reader, np.full((6, 8, 3), x)) for x in (0.5, 0.8, 1.1))
    np.testing.assert_allclose(high - middle, middle - low, rtol=1e-4)


def replace_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("case", "inputs", "message"),
    [
        ("vectors", replace_value(draw_values(9, 6), (21, 4, 2), np.nan), r"\[21, 4, 2\] is nan"),
        ("channels_first", replace_value(np.ones((2, 9)), (1, 7), np.inf), r"\[1, 7\] is inf"),
        ("vectors", replace_value(draw_values(9, 6), 21, 1e300), r"\[21\] has the value 1e\+300"),
        ("vectors", draw_values(6, 9), r"\(30, 6, 9\), but the model takes \(9, 6\)"),
        ("channels_first", draw_values(9, 2), r"\(count, 2, 9\) for several \(channels_first\)"),
        ("vectors", [np.ones((9, 6)), np.ones((8, 6))], "examples of one shape"),
        ("vectors", ["a", "b"], "must hold numbers"),
        ("vectors", None, "not None"),
        ("complex", COMPLEX.real, r"takes \(9, 4\)"),
        ("bands", draw_values(7, 8, 5), r"takes \(6, 8, 5\)"),
        ("bands", draw_values(6, 8, 6), r"takes \(6, 8, 5\)"),
        ("pixels", 2 * FRACTIONS, "floats from 0 to 1"),
        ("fractions", 2 * FRACTIONS - 1, "floats from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_inputs_raise(case, inputs, message):
    reader, _ = create_reader(*CASES[case])
    with pytest.raises(UserError, match=message):
        prepare_inputs(reader, inputs)


@pytest.mark.parametrize(("dtype", "band_count"), [("uint16", 3), ("uint16", 5), ("float32", 2)])
def test_tiff_files_and_their_arrays_match_evaluation(tmp_path, dtype, band_count):
    images = np.random.default_rng(0).integers(2**16, size=(12, 9, 11, band_count)).astype(dtype)
    paths = [tmp_path / f"data/{'train' if n > 1 else 'test'}/{n % 2}/{n}.tif" for n in range(12)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        photometric = "rgb" if band_count == 3 else "minisblack"
        tifffile.imwrite(path, image, photometric=photometric, planarconfig="contig")
    run = create_run(
        tmp_path / "run", data__name="folder", data__dir=tmp_path / "data", data__image_size=(4, 5)
    )
    model, expected = run.load(), run.predict_test_split()
    np.testing.assert_allclose(model(paths[:2]), expected, atol=1e-6)
    np.testing.assert_allclose(model(images[:2]), expected, atol=1e-5)
