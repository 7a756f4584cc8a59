import dataclasses
import hashlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qcnn_jax.data.sources.download import load_downloaded
from qcnn_jax.data.sources.standard import CIFAR10, MNIST, Archive, Host
from qcnn_jax.errors import UserError
from tests.data.official_files import (
    assert_dataset_equal,
    create_cifar_files,
    create_mnist_files,
    gzip_files,
    replace_checksums,
    tar_files,
)

FILES, IMAGES, LABELS = create_cifar_files()


def serve_archives(server, archives, prefix=""):
    server.files |= {prefix + name: content for name, content in archives.items()}
    return Host(
        server.url + prefix,
        {
            name: Archive(len(content), hashlib.sha256(content).hexdigest())
            for name, content in archives.items()
        },
    )


def serve_dataset(server, spec=CIFAR10, files=FILES, pack=tar_files, mirrors=()):
    """Returns `spec` with every URL replaced by one of `server`."""
    host = serve_archives(server, pack(files))
    return dataclasses.replace(replace_checksums(spec, files), **host._asdict(), mirrors=mirrors)


@pytest.mark.parametrize(
    ("spec", "create_files", "pack"),
    [(CIFAR10, create_cifar_files, tar_files), (MNIST, create_mnist_files, gzip_files)],
)
def test_downloads_once_without_tfds(
    tmp_path, server, monkeypatch, capfd, spec, create_files, pack
):
    for module in ("tensorflow_datasets", "array_record"):
        monkeypatch.setitem(sys.modules, module, None)
    files, images, labels = create_files()
    spec = serve_dataset(server, spec, files, pack)
    for _ in range(2):
        dataset = load_downloaded(spec, str(tmp_path / os.fsdecode(b"a [1]*\xff")))
        assert_dataset_equal(dataset, images, labels)
    assert len(server.offsets) == len(spec.archives)
    assert {path.name for path in tmp_path.glob(f"**/{spec.name}/*")} <= {*files, "lock"}
    assert capfd.readouterr().out == ""


def test_corrupt_cache_is_downloaded_again(tmp_path, server):
    spec = serve_dataset(server)
    load_downloaded(spec, str(tmp_path))
    (path,) = tmp_path.glob("**/test_batch.bin")
    path.write_bytes(path.read_bytes()[:3073])
    assert_dataset_equal(load_downloaded(spec, str(tmp_path)), IMAGES, LABELS)


@pytest.mark.parametrize(
    ("mirror_files", "failures", "request_count"),
    [
        (FILES | {"._test_batch.bin": b"x"}, [], 1),
        (FILES, [403], 2),
        (create_cifar_files(seed=1)[0], [], 2),
    ],
    ids=["repacked", "forbidden", "other data"],
)
def test_official_host_is_fallback_for_mirror(
    tmp_path, server, mirror_files, failures, request_count
):
    mirror = serve_archives(server, tar_files(mirror_files), "mirror/")
    server.failures = list(failures)
    dataset = load_downloaded(serve_dataset(server, mirrors=(mirror,)), str(tmp_path))
    assert_dataset_equal(dataset, IMAGES, LABELS)
    assert len(server.offsets) == request_count


def test_concurrent_runs_download_once(tmp_path, server):
    with ThreadPoolExecutor() as pool:
        for dataset in pool.map(load_downloaded, [serve_dataset(server)] * 2, [str(tmp_path)] * 2):
            assert_dataset_equal(dataset, IMAGES, LABELS)
    assert server.offsets == [0]


def test_unreachable_host_raises_with_remedy(tmp_path, server):
    spec = serve_dataset(server)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match="Downloading cifar10 failed.*refused.*--config.data.dir"):
        load_downloaded(spec, str(tmp_path))


def test_unwritable_cache_raises_with_remedy(tmp_path, server):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to the cache.*data.cache_dir"):
        load_downloaded(serve_dataset(server), str(tmp_path / "file"))


def test_tfds_cache_of_earlier_release_is_read(tmp_path, server):
    # Written by that release from the same files, in blocks of two images.
    root = shutil.copytree(Path(__file__).parent / "released_cache", tmp_path / "cache")
    files, images, labels = create_mnist_files(5, 2)
    dataset = load_downloaded(serve_dataset(server, MNIST, files, gzip_files), str(root))
    assert_dataset_equal(dataset, images, labels)
    assert server.offsets == []
