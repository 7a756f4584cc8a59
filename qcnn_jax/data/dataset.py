"""Datasets, their splits, and the digests that identify their examples."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

from qcnn_jax.data.spec import DataSpec

NO_DIGESTS = np.empty(0, np.uint64)
# A pass over an array holds this many values at a time, as the array may be larger than memory.
_CHUNK_SIZE = 2**22


class Rows(Protocol):
    """An array with one example in each row, in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def iterate_chunks(array: Rows, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yields consecutive parts of `array[rows]`, by default of all of `array`."""
    step = max(1, _CHUNK_SIZE // max(math.prod(array.shape[1:]), 1))
    for start in range(0, array.shape[0] if rows is None else len(rows), step):
        yield array[start : start + step] if rows is None else array[rows[start : start + step]]


def hash_content(content: bytes | np.ndarray, prefix: bytes = b"") -> int:
    """Returns the first 64 bits of the SHA-256 of `prefix` and `content`."""
    sha256 = hashlib.sha256(prefix)
    sha256.update(content if isinstance(content, bytes) else np.ascontiguousarray(content).data)
    return int.from_bytes(sha256.digest()[:8], "little")


def compute_digest(pixels: np.ndarray) -> int:
    """Returns the identity of an example of shape (*space, channels), in any container.

    Grayscale and opaque RGBA images of 8 bits have the digest of their RGB equivalent. That of
    any other example does not depend on its numeric type.
    """
    if pixels.dtype != np.uint8 or pixels.ndim != 3:
        return hash_content(pixels.astype("<f8"), prefix=repr(pixels.shape).encode())
    height, width, channels = pixels.shape
    if channels == 1:
        pixels = np.concatenate([pixels] * 3, axis=2)
    elif channels == 4 and pixels[..., 3].min() == 255:
        pixels = pixels[..., :3]
    # The byte count implies a square's size. Omitting it preserves format 1's CIFAR-10 fingerprint.
    return hash_content(pixels, prefix=b"" if height == width else b"%dx%d" % (height, width))


@dataclasses.dataclass(frozen=True)
class Split:
    """A subset of the rows of an array, which is shared and never copied in full.

    Attributes:
        inputs: (rows, *space, channels), which may also hold the rows of other splits.
        rows: The row of each example.
        labels: The class index of each example, int32, or 0 if the task has no single class.
        digests: The `compute_digest` of each example before any resizing, uint64.
        targets: The target in each row, for a task whose targets are not `labels`.
        groups: The group of each example, such as its subject, if the data has groups.
        spec: The preprocessing that `read` applies.
    """

    inputs: Rows
    rows: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    targets: Rows | None = None
    groups: np.ndarray | None = None
    spec: DataSpec | None = None

    @classmethod
    def from_arrays(
        cls,
        inputs: Rows,
        labels: np.ndarray | None = None,
        targets: Rows | None = None,
        groups: np.ndarray | None = None,
    ) -> Self:
        """Returns the split that contains every row of `inputs`."""
        rows = np.arange(inputs.shape[0])
        labels = np.zeros_like(rows) if labels is None else labels
        digests = [compute_digest(x) for chunk in iterate_chunks(inputs) for x in chunk]
        return cls(
            inputs, rows, labels.astype(np.int32), np.array(digests, np.uint64), targets, groups
        )

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indices: np.ndarray | slice) -> Self:
        """Returns the split of the examples at `indices`, which may also be a boolean mask."""
        return dataclasses.replace(
            self,
            rows=self.rows[indices],
            labels=self.labels[indices],
            digests=self.digests[indices],
            groups=None if self.groups is None else self.groups[indices],
        )

    @functools.cached_property
    def target_digests(self) -> np.ndarray:
        """The identity of each example's target."""
        if self.targets is None:
            return self.labels
        chunks = iterate_chunks(self.targets, self.rows)
        return np.array([hash_content(y) for chunk in chunks for y in chunk.astype("<f8")], "<u8")

    def compute_fingerprint(self) -> str:
        """Returns a hash of the inputs and targets that is independent of their order."""
        order = np.lexsort((self.target_digests, self.digests))
        content = self.digests[order].tobytes() + self.target_digests[order].tobytes()
        return hashlib.sha256(content).hexdigest()

    def prepare_in_memory(self) -> Self:
        """Returns a copy that holds what `read` gives, so that reading only gathers rows."""
        inputs = self._gather_prepared(self.inputs, DataSpec.prepare_inputs)
        targets = self.targets
        if targets is not None:
            targets = self._gather_prepared(targets, DataSpec.prepare_targets)
        spec = self.spec and dataclasses.replace(
            self.spec, input_scaling=None, target_scaling=None, mask_values=()
        )
        rows = np.arange(len(self))
        return dataclasses.replace(self, inputs=inputs, rows=rows, targets=targets, spec=spec)

    def _gather_prepared(self, array: Rows, prepare: Callable[..., np.ndarray]) -> np.ndarray:
        chunks = iterate_chunks(array, self.rows)
        return np.concatenate([prepare(self.spec, x) if self.spec else x for x in chunks])

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the "inputs", "targets" and "id" of the examples at `indices`, of any shape."""
        inputs = self.inputs[self.rows[indices]]
        targets = self.labels[indices] if self.targets is None else self.targets[self.rows[indices]]
        if self.spec:
            inputs, targets = self.spec.prepare_inputs(inputs), self.spec.prepare_targets(targets)
        return {"inputs": inputs, "targets": targets, "id": self.digests[indices].astype(np.uint32)}


_EMPTY_SPLIT = Split.from_arrays(np.empty((0, 0, 0, 0), np.uint8), np.empty(0))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of a dataset. Those that a source leaves empty are held out from `train`.

    Attributes:
        class_names: The name of each class. Empty for a task without classes.
        unused_keys: The dotted config keys that the source reads but that have no effect on this
            data, each with the reason.
        is_image: Whether the inputs are pixels on the scale 0 to 255, rather than measurements.
        layout: The `data.layout` in which the user's arrays were given.
        is_binary: Whether the pixels were given as the integers 0 and 1.
        mask_values: For masks, the label value of each class.
        target_max_value: The value of white, if the targets are image files that have one.
        missing_target_count: The number of NaN targets, which are left out.
    """

    class_names: tuple[str, ...]
    train: Split
    validation: Split = _EMPTY_SPLIT
    test: Split = _EMPTY_SPLIT
    unused_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_image: bool = True
    layout: str = "channels_last"
    is_binary: bool = False
    mask_values: tuple[int, ...] = ()
    target_max_value: int = 0
    missing_target_count: int = 0

    @property
    def splits(self) -> dict[str, Split]:
        """The non-empty splits, by name."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """(*space, channels)."""
        return self.train.inputs.shape[1:]

    @property
    def spec(self) -> DataSpec:
        """The shapes, classes and preprocessing."""
        return self.train.spec or DataSpec(self.input_shape, self.class_names)

    def replace_splits(self, splits: Mapping[str, Split]) -> Self:
        """Returns a copy in which the splits named in `splits` are replaced."""
        fields: dict[str, Any] = dict(splits)
        return dataclasses.replace(self, **fields)

    def compute_fingerprint(self) -> str:
        """Returns a hash of the class names, the input shape and every split's ordered examples."""
        sha256 = hashlib.sha256(ascii((self.class_names, self.input_shape)).encode())
        for name, split in self.splits.items():
            sha256.update(name.encode() + split.digests.tobytes() + split.target_digests.tobytes())
        return sha256.hexdigest()
