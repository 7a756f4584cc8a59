"""The registry of data sources."""

import dataclasses
import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from qcnn_jax.data.dataset import Dataset
from qcnn_jax.data.encoded_dataset import EncodedDataset
from qcnn_jax.data.request import DataRequest
from qcnn_jax.data.sources.csv_manifest import read_manifest
from qcnn_jax.data.sources.download import load_downloaded
from qcnn_jax.data.sources.image_directory import read_image_directory
from qcnn_jax.data.sources.npz import read_npz
from qcnn_jax.data.sources.standard import STANDARD_DATASETS, DatasetSpec, read_directory
from qcnn_jax.data.sources.synthetic import CURVES, generate_points, generate_shapes
from qcnn_jax.data.sources.tfds_prepared import read_prepared
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.files import expand_path

# Maps the config's data section to the splits that the source supplies.
type _Reader = Callable[[ConfigDict, DataRequest], Dataset | EncodedDataset]

_COMMON_KEYS = (
    *("name", "cache_dir", "image_size", "channels", "resize", "pixel_range"),
    *("split_seed", "validation_fraction", "train_limit", "test_limit", "scaling"),
    *("folds", "fold"),
)


@dataclasses.dataclass(frozen=True)
class Source:
    """An entry of `SOURCES`.

    Attributes:
        read: Returns the splits that the source supplies, given the config's data section.
        config_keys: The dotted `data.*` keys that can affect a run on this source.
    """

    read: _Reader
    config_keys: frozenset[str]


def _declare_keys(*names: str) -> frozenset[str]:
    return frozenset(f"data.{name}" for name in (*_COMMON_KEYS, *names))


def _create_standard_source(spec: DatasetSpec) -> Source:
    def read_standard(config: ConfigDict, _: DataRequest) -> Dataset:
        if config.dir:
            return read_directory(spec, expand_path(config.dir))
        return load_downloaded(spec, config.cache_dir)

    return Source(read_standard, _declare_keys("dir"))


def _create_generated_source(generate: Callable[[], Dataset], *keys: str) -> Source:
    def read_generated(config: ConfigDict, _: DataRequest) -> Dataset:
        if config.dir:
            raise UserError(
                f"data.dir is set, but the {config.name} data is generated and reads no files. "
                "Set data.name too, or choose another --config."
            )
        return generate()

    return Source(read_generated, _declare_keys(*keys))


_IMAGE_FILE_KEYS = _declare_keys("dir", "test_fraction", "skip_unreadable")

SOURCES: dict[str, Source] = {
    **{spec.name: _create_standard_source(spec) for spec in STANDARD_DATASETS},
    "folder": Source(
        read_image_directory,
        _IMAGE_FILE_KEYS,
    ),
    "csv": Source(read_manifest, _IMAGE_FILE_KEYS),
    "npz": Source(read_npz, _declare_keys("dir", "test_fraction", "layout", "vectors")),
    "tfds": Source(
        lambda config, _: read_prepared(config, built_in_names=SOURCES), _IMAGE_FILE_KEYS
    ),
    "shapes": _create_generated_source(generate_shapes),
    **{
        name: _create_generated_source(functools.partial(generate_points, curve), "test_fraction")
        for name, curve in CURVES.items()
    },
}


def resolve_source_name(config: ConfigDict) -> str:
    """Returns `data.name`, or for "auto" the source that reads what is in `data.dir`."""
    if config.name != "auto":
        return config.name
    path = expand_path(config.dir)
    if path.is_file():
        return "csv" if path.suffix.lower() in (".csv", ".tsv") else "npz"
    return "npz" if config.dir and any(path.glob("*.np[yz]")) else "folder"


def get_source(name: str) -> Source:
    """Returns the entry for a `data.name`. Any unknown name is that of a prepared TFDS dataset."""
    return SOURCES.get(name, SOURCES["tfds"])


def read_source(config: ConfigDict, request: DataRequest) -> Dataset | EncodedDataset:
    """Returns the splits supplied by the source that the config's data section names."""
    return get_source(config.name).read(config, request)
