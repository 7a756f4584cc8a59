"""Data sources, splits, batches and their transforms."""

from qcnn_jax.data.dataset import Dataset, Split
from qcnn_jax.data.format1 import migrate_digests
from qcnn_jax.data.loading import load_dataset
from qcnn_jax.data.request import DataRequest, TargetKind
from qcnn_jax.data.sources import SOURCES, get_source
from qcnn_jax.data.spec import DataSpec

__all__ = [
    "SOURCES",
    "DataRequest",
    "DataSpec",
    "Dataset",
    "Split",
    "TargetKind",
    "get_source",
    "load_dataset",
    "migrate_digests",
]
