import pytest

from qcnn_jax.data.sources import standard
from qcnn_jax.data.sources.standard import CIFAR10, FASHION_MNIST, MNIST, read_directory
from qcnn_jax.errors import UserError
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
    ("spec", "create_files", "pack", "subdirectory"),
    [
        (CIFAR10, create_cifar_files, dict, ""),
        (CIFAR10, create_cifar_files, dict, "cifar-10-batches-bin"),
        (CIFAR10, create_cifar_files, tar_files, ""),
        (MNIST, create_mnist_files, gzip_files, ""),
        (FASHION_MNIST, create_mnist_files, dict, "FashionMNIST/raw"),
    ],
)
def test_usual_layouts_are_read(tmp_path, spec, create_files, pack, subdirectory):
    files, images, labels = create_files()
    write_files(tmp_path / subdirectory, pack(files))
    assert_dataset_equal(read_directory(spec, tmp_path), images, labels)


@pytest.mark.parametrize(
    ("spec", "files", "name", "length"),
    [
        (CIFAR10, create_cifar_files()[0], "test_batch.bin", 5000),
        (CIFAR10, create_cifar_files()[0], "data_batch_3.bin", 2 * 3073),
        (CIFAR10, create_cifar_files()[0], "test_batch.bin", 0),
        (CIFAR10, tar_files(create_cifar_files()[0]), "cifar-10-binary.tar.gz", 50_000),
        (MNIST, create_mnist_files()[0], "train-images-idx3-ubyte", 16 + 784),
        (MNIST, create_mnist_files()[0], "t10k-labels-idx1-ubyte", 3),
        (MNIST, gzip_files(create_mnist_files()[0]), "t10k-images-idx3-ubyte.gz", 1000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_truncated_file_is_named(tmp_path, spec, files, name, length):
    write_files(tmp_path, files | {name: files[name][:length]})
    with pytest.raises(UserError, match=f"{name} is .*truncated.*Get the files again"):
        read_directory(spec, tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(UserError, match="is not a directory"):
        read_directory(CIFAR10, tmp_path / "absent")
    with pytest.raises(UserError, match="holds no cifar10 files.*cifar-10-binary.tar.gz"):
        read_directory(CIFAR10, tmp_path)
    (write_files(tmp_path, create_cifar_files()[0]) / "data_batch_2.bin").unlink()
    with pytest.raises(UserError, match="missing data_batch_2.bin"):
        read_directory(CIFAR10, tmp_path)


def test_altered_file_among_official_files_raises(tmp_path):
    files = create_cifar_files()[0]
    write_files(tmp_path, files | {"test_batch.bin": files["test_batch.bin"][:3073]})
    with pytest.raises(UserError, match="checksum of test_batch.bin"):
        read_directory(replace_checksums(CIFAR10, files), tmp_path)


def test_mnist_files_for_fashion_mnist_raise(tmp_path, monkeypatch):
    files = create_mnist_files()[0]
    monkeypatch.setattr(standard, "STANDARD_DATASETS", [replace_checksums(MNIST, files)])
    with pytest.raises(UserError, match="holds mnist, but data.name is fashion_mnist"):
        read_directory(FASHION_MNIST, write_files(tmp_path, files))
