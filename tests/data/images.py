"""Small images and image directories."""

import io

import numpy as np
import tifffile
from PIL import Image

from qcnn_jax.config import validate_config
from qcnn_jax.data import DataRequest, TargetKind, load_dataset
from qcnn_jax.data.image_cache import preprocess_dataset
from qcnn_jax.data.sources import read_source


def create_image(seed, height=24, width=36):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def encode_image(pixels, file_format, **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def write_image_directory(root, counts):
    """Writes `counts[name]` distinct images into each subdirectory, tinted by its index."""
    for index, (subdirectory, count) in enumerate(counts.items()):
        (root / subdirectory).mkdir(parents=True)
        for n in range(count):
            pixels = create_image([index, n], 24 + n % 5, 36 - n % 7) // 2
            pixels[..., index % 3] += 100
            save_image(root / subdirectory / f"{n}.png", pixels)
    return root


def create_data_config(path, name="folder", **settings):
    return validate_config({"data": {"name": name, "dir": path, **settings}}).data


def create_request(labeled=True, **fields):
    return DataRequest(TargetKind.CLASS if labeled else TargetKind.NONE, **fields)


def load_path(path, name="folder", *, labeled=True, **settings):
    return load_dataset(create_data_config(path, name, **settings), create_request(labeled))


def decode_path(path, kind=TargetKind.CLASS, *, format_version=None, **settings):
    """Returns the splits that a directory supplies, with no holdout and no standardization."""
    config = create_data_config(path, **settings)
    request = DataRequest(kind, format_version=format_version)
    return preprocess_dataset(read_source(config, request), config, request)[0]


def read_split(split):
    return split.inputs[split.rows], None if split.targets is None else split.targets[split.rows]


def count_by_class(dataset):
    return {
        name: np.bincount(split.labels, minlength=len(dataset.class_names)).tolist()
        for name, split in dataset.splits.items()
    }
