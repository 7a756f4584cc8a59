"""A corrupt data file gives the correct result or a UserError."""

import contextlib
import io
import zipfile

import numpy as np
import pytest
from tensorboardX.record_writer import RecordWriter

from qcnn_jax.data import DataRequest
from qcnn_jax.data.sources.binary_formats import read_tfrecords
from qcnn_jax.data.sources.npz import read_npz
from qcnn_jax.data.sources.standard import CIFAR10, MNIST, read_directory
from qcnn_jax.errors import UserError
from tests.corruption import count_rejections, generate_mutations
from tests.data.images import create_data_config
from tests.data.official_files import (
    assert_dataset_equal,
    create_cifar_files,
    create_mnist_files,
    gzip_files,
    replace_checksums,
    tar_files,
    write_files,
)


@pytest.mark.parametrize(
    ("spec", "create_files", "pack"),
    [
        (CIFAR10, create_cifar_files, tar_files),
        (MNIST, create_mnist_files, gzip_files),
        (CIFAR10, create_cifar_files, dict),
        (MNIST, create_mnist_files, dict),
    ],
)
def test_corrupt_official_files(tmp_path, spec, create_files, pack):
    files, images, labels = create_files(2)
    spec = replace_checksums(spec, files)

    def check_dataset():
        assert_dataset_equal(read_directory(spec, tmp_path), images, labels)

    for seed, path in enumerate(sorted(write_files(tmp_path, pack(files)).iterdir())):
        assert count_rejections(path, 40, check_dataset, seed) >= 20


@pytest.mark.parametrize(
    ("spec", "create_files"), [(CIFAR10, create_cifar_files), (MNIST, create_mnist_files)]
)
def test_corrupt_files_without_checksums(tmp_path, spec, create_files):
    files, images, _ = create_files(2)

    # Without checksums, altered pixels are indistinguishable from other data.
    def check_structure():
        dataset = read_directory(spec, tmp_path)
        assert len(dataset.train) + len(dataset.test) == len(images)
        assert dataset.input_shape == images.shape[1:]
        assert max(*dataset.train.labels, *dataset.test.labels) < 10

    for seed, path in enumerate(sorted(write_files(tmp_path, files).iterdir())):
        assert count_rejections(path, 30, check_structure, seed) >= 5


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_corrupt_npz(tmp_path, save):
    images, labels = create_mnist_files(3, 3)[1], np.arange(6) % 3
    path = tmp_path / "a.npz"
    save(path, x_train=images[:3], y_train=labels[:3], x_test=images[3:], y_test=labels[3:])
    config = create_data_config(path, "npz")
    assert (
        count_rejections(
            path, 400, lambda: assert_dataset_equal(read_npz(config, DataRequest()), images, labels)
        )
        >= 200
    )


def test_npz_with_invalid_header_raises(tmp_path):
    def read_with_images(member):
        np.savez(tmp_path / "a.npz", y=np.arange(6) % 2)
        with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
            archive.writestr("x.npy", member)
        return read_npz(create_data_config(tmp_path, "npz"), DataRequest())

    np.save(buffer := io.BytesIO(), np.zeros((6, 4, 4), np.uint8))
    assert len(read_with_images(buffer.getvalue()).train) == 6
    oversized = buffer.getvalue().replace(b"(6, 4, 4), }        ", b"(600000000, 4, 4), }")
    for member in [oversized, b"no array", *generate_mutations(buffer.getvalue()[:128], 100)]:
        with pytest.raises(UserError, match="Cannot use"):
            read_with_images(member)


def test_corrupt_tfrecords(tmp_path):
    path, records = tmp_path / "records", [b"first", b"", bytes(range(99))]
    with contextlib.closing(RecordWriter(str(path))) as writer:
        for record in records:
            writer.write(record)

    def check_records():
        assert list(read_tfrecords(path, 3)) == records

    assert count_rejections(path, 300, check_records) >= 250
