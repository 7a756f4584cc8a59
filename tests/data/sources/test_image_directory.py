import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from qcnn_jax.errors import UserError
from tests.data.images import (
    count_by_class,
    create_image,
    load_path,
    save_image,
    write_image_directory,
)
from tests.data.official_files import read_all, write_files


def test_class_directories_are_split_by_class(tmp_path):
    dataset = load_path(
        write_image_directory(tmp_path, {"bus": 40, "train": 20}),
        image_size=(12, 16),
        test_fraction=0.25,
    )
    assert (dataset.class_names, dataset.input_shape) == (("bus", "train"), (12, 16, 3))
    assert count_by_class(dataset) == {"train": [27, 14], "validation": [3, 1], "test": [10, 5]}
    batch = read_all(dataset.test)
    np.testing.assert_array_equal(batch["inputs"].mean((1, 2)).argmax(1), batch["targets"])


@pytest.mark.parametrize(
    "names",
    [("train", "val", "test"), ("Train", "VALID", "Test"), ("seg_train", "validation", "testing")],
)
def test_split_directories_share_class_indices(tmp_path, names):
    train, val, test = names
    counts = {f"{train}/a": 3, f"{train}/b": 4, f"{train}/c": 5, f"{val}/b": 2, f"{val}/c": 0}
    dataset = load_path(write_image_directory(tmp_path, counts | {f"{test}/c": 1, "notes": 0}))
    assert count_by_class(dataset) == {
        "train": [3, 4, 5],
        "validation": [0, 2, 0],
        "test": [0, 0, 1],
    }


def test_missing_split_is_held_out_from_train(tmp_path):
    dataset = load_path(
        write_image_directory(tmp_path, {"train/a": 10, "train/b": 20, "val/a": 2, "val/b": 2})
    )
    assert count_by_class(dataset) == {"train": [9, 18], "validation": [2, 2], "test": [1, 2]}


def test_file_names_and_non_images_do_not_affect_dataset(tmp_path, capsys):
    clean = write_image_directory(tmp_path / "clean", {"café au lait": 10, "tea": 10})
    messy = shutil.copytree(clean, tmp_path / "messy")
    (messy / "café au lait").rename(messy / unicodedata.normalize("NFD", "café au lait"))
    for name, new in [("0.png", "zèro 0.BMP"), ("1.png", "2024/one.TIFF")]:
        with Image.open(messy / "tea" / name) as image:
            save_image(messy / "tea" / new, image)
        (messy / "tea" / name).unlink()
    for hidden in (
        ".ipynb_checkpoints/a.png",
        "tea/.thumbs/a.png",
        "__MACOSX/tea/a.png",
        "cover.png",
    ):
        save_image(messy / hidden, create_image(0))
    for name in ("tea/._2.png", "tea/Thumbs.db", "README.txt"):
        (messy / name).write_text("no image")
    write_files(messy / "runs/first", {"run.json": b"{}", ".lock": b""})
    (messy / "tea/up").symlink_to(messy)
    assert load_path(messy).compute_fingerprint() == load_path(clean).compute_fingerprint()
    assert "Skipped 8 hidden or non-image" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_identical_images_stay_in_one_split(tmp_path, seed):
    write_image_directory(tmp_path, {"train/a": 12, "train/b": 12, "val/a": 1})
    for n in range(12):
        for other in ("train/a", "train/b", *["val/a"] * (n < 6)):
            shutil.copy(tmp_path / f"train/a/{n}.png", tmp_path / other / f"copy{n}.png")

    def get_distinct_images(split):
        return {image.tobytes() for image in read_all(split)["inputs"]}

    dataset = load_path(tmp_path, split_seed=seed, test_fraction=0.3)
    assert not get_distinct_images(dataset.test) & (
        get_distinct_images(dataset.train) | get_distinct_images(dataset.validation)
    )
    dataset = load_path(
        tmp_path / "train", split_seed=seed, test_fraction=0.3, validation_fraction=0.3
    )
    assert sum(len(get_distinct_images(split)) for split in dataset.splits.values()) == 24


def test_splits_do_not_depend_on_preprocessing(tmp_path):
    write_image_directory(tmp_path, {"a": 10, "b": 10})
    for n in range(10):
        save_image(tmp_path / f"a/{n}.jpg", create_image(n, 200, 200))
    small, large = (
        load_path(tmp_path, image_size=8),
        load_path(tmp_path, image_size=90, channels=1, resize="squash"),
    )
    for name, split in small.splits.items():
        np.testing.assert_array_equal(split.rows, large.splits[name].rows)
        np.testing.assert_array_equal(split.digests, large.splits[name].digests)


@pytest.mark.parametrize("labeled", [True, False])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("trainset", "testset"),
        ("TrainData", "TESTDATA"),
        ("train", "eval"),
        ("trainval", "holdout"),
        ("Training Images", "held-out"),
        ("train2017", "imgTest"),
    ],
)
def test_other_split_names_supply_test_split(tmp_path, train, test, labeled):
    counts = {f"{train}/a": 3, f"{train}/b": 3, f"{test}/a": 2, f"{test}/b": 3}
    dataset = load_path(write_image_directory(tmp_path, counts), labeled=labeled)
    assert (len(dataset.train) + len(dataset.validation), len(dataset.test)) == (6, 5)


def test_eval_beside_test_is_validation(tmp_path):
    root = write_image_directory(tmp_path, {"train": 5, "eval": 3, "test": 2})
    assert [len(split) for split in load_path(root, labeled=False).splits.values()] == [5, 3, 2]


@pytest.mark.parametrize(
    "directories",
    [
        ("bus", "contest", "terrain", "train"),
        ("bullet_train", "test_tube", "trainer"),
        ("invalid", "valid"),
        ("a/images", "b/images"),
        ("a/2023", "a/2024", "b/2024", "b/2025"),
    ],
)
def test_ordinary_names_are_classes(tmp_path, directories):
    dataset = load_path(write_image_directory(tmp_path, dict.fromkeys(directories, 3)))
    assert set(dataset.class_names) == {name.partition("/")[0] for name in directories}


@pytest.mark.parametrize("name", ["train", "training_images"])
def test_unlabeled_train_beside_other_directory_is_rejected(tmp_path, name):
    with pytest.raises(UserError, match=f"named like splits, '{name}', but also images in 'Set14'"):
        load_path(write_image_directory(tmp_path, {name: 5, "Set14": 5}), labeled=False)


def test_any_class_layout_is_accepted_under_train(tmp_path):
    directories = ("control/x", "control/y", "test/x", "test/y")
    write_image_directory(tmp_path / "train", dict.fromkeys(directories, 2))
    assert load_path(tmp_path).class_names == ("control", "test")


@pytest.mark.parametrize("labeled", [True, False])
@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (("clean", "test"), "named like splits, 'test', but also images in 'clean'"),
        (("train_data", "benchmark"), "named like splits, 'train_data'"),
        (("cat", "dog", "holdout"), "named like splits, 'holdout'"),
        (("fit/a", "fit/b", "check/a", "check/b"), "'check', 'fit' have the same subdirectories"),
        (("x/a", "x/b", "x/c", "y/a", "y/b"), "have the same subdirectories"),
        (("a/images/trainset", "a/images/testset", "b"), "images contains split directories"),
        (("a", "a/eval", "b"), "a contains split directories"),
        (("train/a", "val/a", "test/a", "eval/a"), "eval is a fourth split"),
        (("train/a", "eval/a", "holdout/a"), "at most one for each other split"),
    ],
)
def test_possibly_mixed_splits_raise(tmp_path, directories, message, labeled):
    with pytest.raises(UserError, match=message):
        load_path(write_image_directory(tmp_path, dict.fromkeys(directories, 2)), labeled=labeled)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 3, "b": 3, "void": 0}, "no images of the class 'void'"),
        ({"train/cat": 3, "train/dog": 3, "test/Cat": 1}, "no images of the class 'Cat'"),
        ({"photos/a": 3, "photos/b": 3}, "two or more classes, and has only 'photos'"),
        ({"train/a": 3, "test/a": 3}, "two or more classes"),
        ({"train": 3, "test": 3}, "have no class"),
        ({"train/a": 3, "train/b": 3, "extra": 3}, "also images in .*extra"),
        ({"train/a": 3, "train/b": 3, "val/a": 1, "valid/a": 1}, "at most one for each"),
        ({"val/a": 3, "test/a": 3}, "needs one train directory"),
        ({"train/a/val": 2, "train/b": 2}, "contains split directories"),
        ({"train/a": 3, "train/b": 3, "test": 3}, "have no class.*move test out of data.dir"),
        ({"train/a": 3, "train/b": 3, "test/unknown": 3}, "unlabeled images, move them out"),
        ({"a": 1, "b": 1}, "No example is left to test on"),
    ],
)
def test_invalid_class_layout_raises(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        load_path(write_image_directory(tmp_path, counts))
