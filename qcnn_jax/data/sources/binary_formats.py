"""The binary formats of CIFAR-10, MNIST and TFRecord. Errors name the corrupt file."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import google_crc32c
import numpy as np

from qcnn_jax.data.dataset import Split
from qcnn_jax.errors import UserError

_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32


def read_cifar(files: Mapping[str, bytes]) -> Split:
    """Reads batches of records: a label byte, then the red, green and blue planes."""
    max_size = max(map(len, files.values()))
    for name, content in files.items():
        if not content or len(content) % _CIFAR_RECORD_BYTES or len(content) < max_size:
            raise ValueError(f"{name} is truncated, at {len(content):,} bytes")
    records = np.frombuffer(b"".join(files.values()), np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split.from_arrays(np.ascontiguousarray(images), records[:, 0])


def read_idx(files: Mapping[str, bytes]) -> Split:
    """Reads an IDX file of grayscale images and then one of their labels."""
    (image_name, image_bytes), (label_name, label_bytes) = files.items()
    images, labels = (
        _read_idx_array(image_name, image_bytes, 3),
        _read_idx_array(label_name, label_bytes, 1),
    )
    if len(images) != len(labels):
        raise ValueError(
            f"{image_name} has {len(images):,} images, but {label_name} has {len(labels):,} labels"
        )
    return Split.from_arrays(images[..., None], labels)


def _read_idx_array(name: str, content: bytes, rank: int) -> np.ndarray:
    header = struct.Struct(f">4x{rank}I")
    if len(content) < header.size or content[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{name} is truncated or not an IDX file of {rank}-dimensional bytes")
    shape = header.unpack_from(content)
    expected_size = header.size + math.prod(shape)
    if len(content) != expected_size or 0 in shape:
        raise ValueError(
            f"{name} is empty, truncated or corrupt: it has {len(content):,} bytes, and its "
            f"header declares {expected_size:,}"
        )
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def read_tfrecords(path: Path, count: int) -> Iterator[bytes]:
    """Yields the `count` records of a file, each a length and a content with their checksums."""
    file_size = path.stat().st_size
    with path.open("rb") as file:

        def read_verified(size: int) -> bytes:
            content = file.read(min(size, file_size))
            crc = google_crc32c.value(content)
            masked_crc = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
            if masked_crc.to_bytes(4, "little") != file.read(4):
                raise UserError(f"{path} is truncated or corrupt. Prepare the dataset again.")
            return content

        for _ in range(count):
            yield read_verified(int.from_bytes(read_verified(8), "little"))
