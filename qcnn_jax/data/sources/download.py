"""Downloading a standard dataset into the cache, and reading it from there."""

import contextlib
from pathlib import Path

import numpy as np

from qcnn_jax.data.cache_directory import lock_cache_directory
from qcnn_jax.data.dataset import Dataset, Split
from qcnn_jax.data.sources.http_transfer import DownloadError, download_file
from qcnn_jax.data.sources.standard import (
    DatasetSpec,
    Host,
    compute_checksums,
    parse_files,
    unpack_files,
)
from qcnn_jax.data.sources.tfds_prepared import get_tfds_root, open_builder, read_records
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import write_atomically


def load_downloaded(spec: DatasetSpec, cache_dir: str) -> Dataset:
    """Reads `spec` from the cache, after downloading it if it is missing or corrupt."""
    root = get_tfds_root(cache_dir)
    directory = root / "downloads" / "qcnn_jax" / spec.name
    # A complete cache needs no lock, so it may be read-only.
    if dataset := _read_cache(spec, directory) or _read_tfds_cache(spec, root):
        return dataset
    with lock_cache_directory(directory):
        # Another process may have finished while this one waited for the lock.
        return _read_cache(spec, directory) or _download_dataset(spec, directory)


def _read_cache(spec: DatasetSpec, directory: Path) -> Dataset | None:
    with contextlib.suppress(OSError):
        contents = {name: (directory / name).read_bytes() for name in spec.checksums}
        if compute_checksums(contents) == spec.checksums:
            return parse_files(spec, contents)
    return None


def _read_tfds_cache(spec: DatasetSpec, root: Path) -> Dataset | None:
    """Reads the blocks of images that the TFDS builder of earlier releases prepared."""
    directory = root / "qcnn_jax" / spec.name / "1.0.0"

    def read_split(name: str) -> Split:
        records = map(builder.info.features.deserialize_example_np, read_records(builder, name))
        blocks = sorted(records, key=lambda block: block["start"])
        images = np.concatenate([block["images"] for block in blocks])
        return Split.from_arrays(images, np.concatenate([block["labels"] for block in blocks]))

    # An unusable cache is replaced by a download.
    with contextlib.suppress(UserError, OSError):
        if (directory / "dataset_info.json").is_file():
            builder = open_builder(directory)
            return Dataset(spec.class_names, read_split("train"), test=read_split("test"))
    return None


def _download_dataset(spec: DatasetSpec, directory: Path) -> Dataset:
    """Replaces the cache with the unpacked files from the first host that delivers them."""
    errors: list[str] = []
    for host in (*spec.mirrors, Host(spec.url, spec.archives)):
        if errors:
            log_info(f"{errors[-1]}. Trying the next host.")
        log_info(f"Downloading {spec.name} from {host.url} into {directory}")
        try:
            contents = _download_files(spec, host, directory)
        except DownloadError as error:
            errors.append(str(error))
            continue
        for name, content in contents.items():
            write_atomically(directory / name, content)
        for archive in directory.glob("*.archive*"):
            archive.unlink()
        return parse_files(spec, contents)
    raise UserError(
        f"Downloading {spec.name} failed: {'; '.join(errors)}. Run the command again to resume, "
        f"or put {', '.join(spec.archives)} from {spec.url} in a directory and pass "
        "--config.data.dir=DIRECTORY."
    )


def _download_files(spec: DatasetSpec, host: Host, directory: Path) -> dict[str, bytes]:
    paths = {}
    for name, archive in host.archives.items():
        # Named by checksum, because hosts serve different archives under the same name.
        paths[name] = directory / f"{archive.sha256[:16]}.archive"
        download_file(host.url + name, paths[name], size=archive.size, sha256=archive.sha256)
    try:
        contents = unpack_files(spec, paths)
    except ValueError as error:
        raise DownloadError(f"{host.url}: {error}") from error
    if compute_checksums(contents) != spec.checksums:
        raise DownloadError(f"{host.url}: the unpacked files have the wrong checksums")
    return contents
