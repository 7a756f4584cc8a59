import numpy as np
import pytest

from qcnn_jax.reporting.previews import create_preview, create_thumbnail, create_traces


def test_vector_is_listed_in_its_unit():
    assert create_preview(np.array([0.00125, 12345.6], np.float32)) == "0.00125, 12,346"
    assert create_preview(np.arange(200)).endswith("14, 15 and 184 more")


@pytest.mark.parametrize("length", [161, 1001, 10_000])
def test_traces_are_bounded_and_keep_peaks(length):
    signal = np.zeros((length, 200), np.float16)
    signal[77, 0], signal[-1, 0] = 60_000, -60_000
    chart = create_preview(signal)
    x, y = chart.lines["value"].T
    assert len(x) <= 9 * 161
    assert [chart.y_ticks[i][1] for i in (0, -1)] == ["0: -60,000 to 60,000", "199: 0"]
    first_row = slice(np.isnan(x).argmax())
    peaks = x[[y[first_row].argmax(), y[first_row].argmin()]] * length - 0.5
    np.testing.assert_allclose(peaks, [77, length - 1])


def test_traces_share_range_and_omit_missing_values():
    true, predicted = np.array([[0.0], [np.nan], [2.0]]), np.array([[2.0], [4.0], [0.0]])
    chart = create_traces({"true": true, "predicted": predicted})
    assert chart.y_ticks == [(0.5, "0: 0 to 4")]
    np.testing.assert_array_equal(chart.lines["true"][:3, 1], [0.5 - 0.425, np.nan, 0.5])
    assert create_preview(np.full((500, 1), np.nan)).y_ticks == [(0.5, "0: missing")]


def test_8_bit_image_is_unchanged():
    image = np.random.default_rng(0).integers(90, 99, (5, 7, 3), np.uint8)
    np.testing.assert_array_equal(create_preview(image, is_image=True).pixels, image)


def test_bands_are_stretched_independently_of_their_unit():
    bands = np.random.default_rng(0).normal(size=(5, 7, 200))
    thumbnail = create_preview(bands * np.geomspace(1e-6, 1e6, 200) + 3)
    np.testing.assert_allclose(thumbnail.pixels, create_preview(bands).pixels, atol=1)
    assert (thumbnail.pixels.min(), thumbnail.pixels.max()) == (0, 255)
    assert thumbnail.note.endswith("in channels 0, 100, 199")


def test_thumbnail_takes_range_of_reference_and_marks_nan():
    values = np.array([[[0.0], [2.0], [np.nan]]])
    pixels = create_thumbnail(values, reference=np.array([[[-2.0], [-2.0], [2.0], [2.0]]])).pixels
    assert pixels.tolist() == [[[128] * 3, [255] * 3, [255, 0, 255]]]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((10_000, 16, 2), (250, 16, 3)), ((360, 480, 1), (180, 240, 3)), ((3, 5, 7, 4), (5, 7, 3))],
)
def test_thumbnail_size_is_bounded(shape, expected):
    assert create_preview(np.zeros(shape, np.int16)).pixels.shape == expected
