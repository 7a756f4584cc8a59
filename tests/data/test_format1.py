"""The expected fingerprints were computed by the release that wrote format version 1."""

import shutil

import numpy as np
import pytest
from PIL import Image

from qcnn_jax.data import format1, load_dataset, migrate_digests
from qcnn_jax.data.sources import read_source
from tests.data.images import (
    create_data_config,
    create_image,
    create_request,
    save_image,
    write_image_directory,
)

X = np.random.RandomState(0).randint(256, size=(30, 4, 5), dtype=np.uint8)
Y = np.arange(30) % 3


@pytest.mark.parametrize(
    ("counts", "labeled", "expected"),
    [
        ({"trainset/a": 6, "trainset/b": 6, "testset/a": 4, "testset/b": 4}, True, "be419df6"),
        ({"cat": 30, "dog": 4, "test": 4}, True, "ced240f3"),
        ({"train/a": 6, "train/b": 6, "Valid/a": 2}, True, "4fa36cd6"),
        ({"train": 9, "eval": 3}, False, "01a3d000"),
        ({"clean": 9, "test": 3}, False, "01a3d000"),
    ],
)
def test_directory_fingerprint_is_unchanged(tmp_path, counts, labeled, expected):
    config = create_data_config(write_image_directory(tmp_path, counts))
    dataset = load_dataset(config, create_request(labeled, format_version=1))
    assert dataset.compute_fingerprint()[:8] == expected


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": X, "y": Y - 1}, "fc00ca6f"),
        ({"x": X, "y": Y, "class_names": list("aab")}, "a046cda6"),
        ({"x": X, "y": Y.astype(str), "class_names": list("abc")}, "a675a6eb"),
        ({"x": X[:20], "y": Y[:20], "x_eval": X[20:], "y_eval": Y[20:]}, "69ffa36a"),
        (
            {"x": X, "y": Y, "x_val": X[:9], "y_val": Y[:9], "x_test": X[:9], "y_test": Y[:9]},
            "c111a8af",
        ),
    ],
)
def test_npz_fingerprint_is_unchanged(tmp_path, arrays, expected):
    np.savez(tmp_path / "data.npz", **arrays)
    config = create_data_config(tmp_path, "npz", train_limit=12, image_size=3)
    assert (
        load_dataset(config, create_request(format_version=1)).compute_fingerprint()[:8] == expected
    )


def test_format1_jpeg_digests_exclude_same_pixels_in_other_files(tmp_path, capsys):
    for index in range(20):
        with Image.open(save_image(tmp_path / f"jpeg/{index}.jpg", create_image(index))) as image:
            save_image(tmp_path / f"png/{index}.png", image)
    jpeg, png = (
        create_data_config(tmp_path / name, split_seed=seed)
        for seed, name in enumerate(["jpeg", "png"])
    )
    trained = load_dataset(jpeg, create_request(False, format_version=1)).train

    def count_leaks(config, digests):
        dataset = load_dataset(config, create_request(False), digests)
        images = trained.inputs[trained.rows]
        return sum(
            (images == image).all((1, 2, 3)).any()
            for image in dataset.test.inputs[dataset.test.rows]
        )

    assert count_leaks(jpeg, trained.digests) == 0
    assert count_leaks(png, trained.digests) > 0
    assert count_leaks(png, migrate_digests(jpeg, trained.digests, labeled=False)) == 0
    shutil.rmtree(tmp_path / "jpeg")
    np.testing.assert_array_equal(
        migrate_digests(jpeg, trained.digests, labeled=False), trained.digests
    )
    assert "recognized only as an identical file" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_quantized_digests_match_the_same_16_bit_files(tmp_path, version):
    for index in range(6):
        save_image(tmp_path / f"{index}.png", create_image(index)[..., 0] * np.uint16(200))
    config, request = create_data_config(tmp_path), create_request(False)
    old_digests = load_dataset(config, create_request(False, format_version=version)).train.digests
    source = read_source(config, request)
    dataset, digests = format1.preprocess_and_match(source, config, old_digests, request)
    assert not np.isin(dataset.train.digests, old_digests).any()
    assert np.isin(dataset.train.digests, digests).sum() == len(old_digests)


def write_sources(root):
    random = np.random.RandomState(0)
    arrays = {"x": random.uniform(size=(30, 6, 8)), "y": np.arange(30) % 3}
    np.savez(root / "data.npz", **arrays, groups=np.arange(30) // 5)
    for index in range(12):
        (root / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.randint(2**16, size=(6, 8)).astype(np.uint16)
        Image.fromarray(pixels).save(root / "images" / str(index % 2) / f"{index}.png")


@pytest.mark.parametrize(
    ("path", "name", "fingerprint", "pixel_sum"),
    [("data.npz", "npz", "d8490dc0", 25769), ("images", "folder", "3b23770a", 1441887)],
)
def test_format_2_keeps_its_8_bit_pixels_and_splits(tmp_path, path, name, fingerprint, pixel_sum):
    write_sources(tmp_path)
    config = create_data_config(tmp_path / path, name)
    dataset = load_dataset(config, create_request(format_version=2))
    assert dataset.compute_fingerprint()[:8] == fingerprint
    assert dataset.train.read(np.arange(4))["inputs"].sum() == pixel_sum
