import os

import numpy as np
import pytest

from qcnn_jax.data import SOURCES, get_source, load_dataset
from tests.data.images import (
    create_data_config,
    create_request,
    load_path,
    save_image,
    write_image_directory,
)
from tests.data.official_files import create_cifar_files, read_all, write_files

GRAY = np.random.default_rng(0).integers(256, size=(24, 6, 8), dtype=np.uint8)
RGB = np.stack([GRAY] * 3, axis=-1)
LABELS = np.arange(24) % 2
ARRAYS = {
    "gray": GRAY,
    "rgb": RGB,
    "rgba": np.concatenate([RGB, np.full_like(RGB[..., :1], 255)], axis=-1),
    "float_channels_first": np.moveaxis(RGB, 3, 1).astype(np.float16) / 255,
}
CONTAINERS = [*ARRAYS, "png"]


def write_container(root, container):
    """Writes the same images in the form `container`, and returns their data config."""
    if container == "png":
        for index, (image, label) in enumerate(zip(GRAY, LABELS, strict=True)):
            save_image(root / f"png/{label}/{index}.png", image)
        return create_data_config(root / "png", image_size=(6, 8))
    np.savez(root / f"{container}.npz", x=ARRAYS[container], y=LABELS)
    return create_data_config(root / f"{container}.npz", "npz")


def get_identities(split):
    return {image[..., 0].tobytes() for image in read_all(split)["inputs"]}


@pytest.mark.parametrize("format_version", [1, 3])
@pytest.mark.parametrize("first", CONTAINERS)
def test_pretrained_images_are_never_held_out_in_any_container(tmp_path, first, format_version):
    pretrained = load_dataset(
        write_container(tmp_path, first), create_request(format_version=format_version)
    ).train
    for second in CONTAINERS:
        config = write_container(tmp_path, second)
        config.split_seed = 1
        dataset = load_dataset(config, pretrained_digests=pretrained.digests)
        held_out = get_identities(dataset.validation) | get_identities(dataset.test)
        assert len(held_out) == 4
        assert not held_out & get_identities(pretrained)


@pytest.mark.parametrize("container", ["gray", "png"])
def test_resize_is_unused_unless_size_changes(tmp_path, container):
    config = write_container(tmp_path, container)
    config.channels = 4
    assert "data.resize" in load_dataset(config).unused_keys
    config.image_size = (4, 4)
    assert "data.resize" not in load_dataset(config).unused_keys


@pytest.mark.parametrize("name", ["folder", "npz", "cifar10"])
def test_paths_may_contain_tilde_and_special_characters(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    directory = os.fsdecode(b"a [1]*?\xff")
    root = write_image_directory(tmp_path / directory / "data", {"a": 3, "b": 3})
    np.savez(write_files(root, create_cifar_files()[0]) / "data.npz", x=GRAY, y=LABELS)
    dataset = load_path(f"~/{directory}/data", name, cache_dir=f"~/{directory}", image_size=4)
    assert read_all(dataset.train)["inputs"].shape[1:3] == (4, 4)
    assert (tmp_path / directory / "decoded").is_dir()


def test_sources_declare_their_keys():
    optional = {"data.dir", "data.test_fraction", "data.skip_unreadable"}
    assert get_source("cifar10").config_keys & optional == {"data.dir"}
    assert get_source("spirals").config_keys & optional == {"data.test_fraction"}
    assert get_source("tf_flowers") is SOURCES["tfds"]
    assert {"data.layout", "data.vectors"} <= get_source("npz").config_keys
    assert get_source("folder").config_keys == get_source("csv").config_keys
