import numpy as np
import pytest
from PIL import Image

from qcnn_jax.data import DataRequest, TargetKind, load_dataset
from qcnn_jax.errors import UserError
from tests.data.images import (
    create_data_config,
    create_image,
    decode_path,
    encode_tiff,
    read_split,
    save_image,
)

MASK, VALUES = TargetKind.MASK, TargetKind.VALUES
LABELS = np.random.default_rng(0).integers(3, size=(6, 8), dtype=np.uint8)
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]


def write_pairs(root, input_pattern, target_pattern, splits=("",)):
    """Writes three pairs for each split. An image and its target have one unique value."""
    for split_index, split in enumerate(splits):
        for index in range(3):
            pixels = np.full((6, 8), 10 * split_index + index, np.uint8)
            for pattern in (input_pattern, target_pattern):
                save_image(root / pattern.format(n=index + 9, s=split), pixels)
    return root


def write_targets(root, targets, directory="masks"):
    for index, target in enumerate(targets):
        save_image(root / f"images/{index}.png", create_image(index, 6, 8))
        if isinstance(target, bytes):
            (root / directory).mkdir(exist_ok=True)
            (root / f"{directory}/{index}.tif").write_bytes(target)
        else:
            save_image(root / f"{directory}/{index}.png", target)
    return root


def create_palette_image(indices, palette=PALETTE):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("kind", "input_pattern", "target_pattern"),
    [
        (MASK, "images/{s}/{n}.bmp", "masks/{s}/{n}.png"),
        (MASK, "{s}/images/{n}.png", "{s}/labels/{n}.png"),
        (MASK, "{s}/{n}.png", "{s}annot/{n}.png"),
        (MASK, "{s}/a{n}.png", "{s}_labels/a{n}_L.png"),
        (MASK, "{s}_images/{n}.png", "{s}_masks/{n}_mask.tif"),
        (MASK, "img_dir/{s}/img{n}.png", "ann_dir/{s}/mask{n}.png"),
        (MASK, "JPEGImages/{s}/{n}.png", "SegmentationClass/{s}/{n}.png"),
        (MASK, "leftImg8bit/{s}/c/{n}_leftImg8bit.png", "gtFine/{s}/c/{n}_gtFine_labelIds.png"),
        (MASK, "images/{s}/city{n}/0.png", "annotations/{s}/city{n}/0.png"),
        (MASK, "images/{s}/{s}{n}.png", "masks/{s}{n}.png"),
        (MASK, "{s}/case{n}/images/0.png", "{s}/case{n}/masks/0.png"),
        (MASK, "{s}/{n}.png", "{s}/{n}_mask.png"),
        (MASK, "{s}/case{n}/scan_{n}.png", "{s}/case{n}/scan_{n}_mask.png"),
        (MASK, "data/seg_{s}/Image/{n}.png", "data/seg_{s}/Ground Truth/{n}.png"),
        (VALUES, "inputs/{s}/{n}.png", "targets/{s}/{n}.png"),
        (VALUES, "{s}/blurred/{n}.png", "{s}/sharp/{n}.png"),
        (VALUES, "{s}/{n}_input.png", "{s}/{n}_target.png"),
    ],
)
@pytest.mark.parametrize("splits", [("train",), ("train", "val", "test")])
def test_layouts_pair_each_image_with_its_target(
    tmp_path, kind, input_pattern, target_pattern, splits
):
    dataset = decode_path(write_pairs(tmp_path, input_pattern, target_pattern, splits), kind)
    assert (len(dataset.splits), dataset.input_shape) == (len(splits), (6, 8, 3))
    for index, split in enumerate(dataset.splits.values()):
        inputs, targets = read_split(split)
        assert sorted(inputs[:, 0, 0, 0]) == [10 * index, 10 * index + 1, 10 * index + 2]
        np.testing.assert_array_equal(targets, inputs[..., 0] if kind is MASK else inputs[..., :1])


@pytest.mark.parametrize(
    ("extra_files", "message"),
    [
        (["images/extra.png"], r"1 image\(s\) have no mask.*extra.png"),
        (["masks/extra.png"], r"1 mask\(s\) have no image.*extra.png"),
        (["images/9.bmp"], "9.bmp and .*9.png have the same name"),
        (["labels/9.png"], "labels/9.png and .*masks/9.png have the same name"),
        (["test/1.png"], r"1 image\(s\) have no mask.*test/1.png"),
        (["test/images/1.png", "test/masks/1.png"], "test/images/1.png is in a split directory"),
        (["images/train/test/1.png"], "is a test directory inside the train split"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, extra_files, message):
    write_pairs(tmp_path, "images/{n}.png", "masks/{n}.png")
    for name in extra_files:
        save_image(tmp_path / name, LABELS)
    with pytest.raises(UserError, match=message):
        decode_path(tmp_path, MASK)


def test_directory_without_targets_is_refused(tmp_path):
    write_pairs(tmp_path, "cat/{n}.png", "dog/{n}.png")
    with pytest.raises(UserError, match="Found no mask.*DIR/masks/NAME.png"):
        decode_path(tmp_path, MASK)
    for kind in (VALUES, TargetKind.INDICATORS):
        with pytest.raises(UserError, match="data.name=csv"):
            decode_path(tmp_path, kind)


def test_other_directories_are_skipped_and_named(tmp_path, capsys):
    save_image(write_pairs(tmp_path, "images/{n}.png", "masks/{n}.png") / "previews/9.png", LABELS)
    assert len(decode_path(tmp_path, MASK).train) == 3
    assert "previews" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (create_palette_image(LABELS), LABELS),
        (LABELS * np.uint16(1000), LABELS * np.uint16(1000)),
        (np.dstack([LABELS * 100] * 3), LABELS * 100),
        (Image.fromarray(LABELS).convert("RGBA"), LABELS),
        (LABELS > 0, LABELS > 0),
        (encode_tiff(LABELS.astype(np.int16) - 1), LABELS - 1.0),
        (encode_tiff(LABELS.astype(np.float32)), LABELS),
    ],
    ids=["palette", "16-bit", "rgb", "rgba", "1-bit", "signed", "float"],
)
def test_masks_keep_their_label_values(tmp_path, mask, expected):
    dataset = decode_path(write_targets(tmp_path, [LABELS * 0, mask]), MASK, image_size=(12, 16))
    assert dataset.train.targets.dtype.kind in "iu"
    np.testing.assert_array_equal(dataset.train.targets[1], expected.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (LABELS.T, "1.png: it is 6x8, but its mask .*masks/1.png is 8x6"),
        (create_palette_image(LABELS).convert("RGB"), r"masks/1.png: it is color-coded, with \["),
        (np.dstack([LABELS * 0, LABELS]), "labels are in the alpha channel"),
        (encode_tiff(LABELS + np.float32(0.5)), r"\.5 is not a 32-bit integer label"),
        (b"not an image", "its mask .*1.tif: corrupt"),
        (create_palette_image(LABELS, PALETTE[3:] + PALETTE[:3]), "same palette"),
    ],
    ids=["size", "color", "alpha", "fraction", "corrupt", "palette"],
)
def test_unusable_masks_are_named(tmp_path, mask, message):
    with pytest.raises(UserError, match=message):
        decode_path(write_targets(tmp_path, [create_palette_image(LABELS), mask]), MASK)


def test_jpeg_masks_are_refused(tmp_path):
    with pytest.raises(UserError, match="JPEG compression alters label values"):
        decode_path(write_pairs(tmp_path, "images/{n}.png", "masks/{n}.jpg"), MASK)


def test_changed_mask_is_decoded_again(tmp_path):
    before = decode_path(write_targets(tmp_path, [LABELS]), MASK)
    save_image(tmp_path / "masks/0.png", LABELS + 1)
    after = decode_path(tmp_path, MASK)
    np.testing.assert_array_equal(after.train.targets[0], LABELS + 1)
    assert after.compute_fingerprint() != before.compute_fingerprint()


def test_target_images_keep_their_unit(tmp_path):
    depth = LABELS * np.uint16(1500)
    dataset = decode_path(write_targets(tmp_path / "a", [depth], "depth"), VALUES)
    np.testing.assert_array_equal(dataset.train.targets[0], depth[..., None])
    sparse = np.where(LABELS, LABELS / np.float32(7), np.nan)
    dataset = decode_path(write_targets(tmp_path / "b", [encode_tiff(sparse)], "targets"), VALUES)
    np.testing.assert_array_equal(dataset.train.targets[0], sparse[..., None])
    with pytest.raises(UserError, match="0.png has 1 band.*16-bit.*1.png has 1 band.*8-bit"):
        decode_path(write_targets(tmp_path / "c", [depth, LABELS], "targets"), VALUES)


def test_gray_target_among_color_targets_is_repeated(tmp_path):
    color = create_image(0, 6, 8)
    dataset = decode_path(write_targets(tmp_path, [LABELS, color], "targets"), VALUES)
    np.testing.assert_array_equal(dataset.train.targets[:], [np.dstack([LABELS] * 3), color])


@pytest.mark.parametrize(
    ("size", "expected"),
    [((360, 480), (180, 240)), ((256, 100), (256, 100)), ((513, 100), (171, 33))],
)
def test_default_size_is_a_fraction_of_the_first_training_image(tmp_path, size, expected):
    write_pairs(tmp_path, "{s}/images/{n}.png", "{s}/masks/{n}.png", ("test",))
    for directory in ("images", "masks"):
        save_image(tmp_path / f"train/{directory}/0.png", np.zeros(size, np.uint8))
    dataset = decode_path(tmp_path, MASK)
    assert (dataset.input_shape, dataset.test.targets.shape[1:]) == ((*expected, 3), expected)


@pytest.mark.parametrize("kind", [MASK, VALUES])
def test_loaded_batches_have_prepared_targets(tmp_path, kind):
    config = create_data_config(write_targets(tmp_path, [LABELS * 100] * 5, "labels"))
    dataset = load_dataset(config, DataRequest(kind))
    targets = dataset.test.read(np.arange(1))["targets"][0]
    if kind is MASK:
        assert dataset.class_names == ("0", "100", "200")
        np.testing.assert_array_equal(targets, LABELS)
    else:
        expected = (LABELS - LABELS.mean()) / LABELS.std()
        np.testing.assert_allclose(targets[..., 0], expected, atol=1e-5)
