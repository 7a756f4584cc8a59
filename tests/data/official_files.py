"""Small files in the formats of the official datasets."""

import dataclasses
import gzip
import io
import struct
import tarfile

import numpy as np

from qcnn_jax.data.sources.standard import compute_checksums


def create_cifar_files(count=7, seed=0):
    """Returns the content of each file, and the concatenated images and labels."""
    random = np.random.default_rng(seed)
    images = random.integers(256, size=(6, count, 32, 32, 3), dtype=np.uint8)
    labels = random.integers(10, size=(6, count), dtype=np.uint8)
    names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    files = {
        name: b"".join(
            bytes([label]) + b"".join(image[..., c].tobytes() for c in range(3))
            for image, label in zip(images[n], labels[n], strict=True)
        )
        for n, name in enumerate(names)
    }
    return files, images.reshape(-1, 32, 32, 3), labels.ravel()


def create_mnist_files(train=23, test=9):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(train + test, 28, 28, 1), dtype=np.uint8)
    labels = random.integers(10, size=train + test, dtype=np.uint8)
    files = {}
    for prefix, rows, count in (("train", np.s_[:train], train), ("t10k", np.s_[train:], test)):
        header = struct.pack(">4I", 2051, count, 28, 28)
        files[f"{prefix}-images-idx3-ubyte"] = header + images[rows].tobytes()
        files[f"{prefix}-labels-idx1-ubyte"] = (
            struct.pack(">2I", 2049, count) + labels[rows].tobytes()
        )
    return files, images, labels


def gzip_files(files):
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}


def tar_files(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return {"cifar-10-binary.tar.gz": buffer.getvalue()}


def replace_checksums(spec, files):
    """Returns `spec` with `files` as its official unpacked files."""
    return dataclasses.replace(spec, checksums=compute_checksums(files))


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def read_all(split):
    return split.read(np.arange(len(split)))


def assert_dataset_equal(dataset, images, labels):
    for key, expected in (("inputs", images), ("targets", labels)):
        actual = np.concatenate([read_all(split)[key] for split in (dataset.train, dataset.test)])
        np.testing.assert_array_equal(actual, expected)
