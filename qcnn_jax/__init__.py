"""Quaternion neural networks in JAX, and fair comparisons with real ones."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qcnn_jax import models, nn, nnx, ops, porting, tasks
    from qcnn_jax.comparison.results import compare_runs
    from qcnn_jax.comparison.statistics import Comparison
    from qcnn_jax.comparison.sweep import compare
    from qcnn_jax.config import base_config, load_config
    from qcnn_jax.errors import UserError
    from qcnn_jax.inference.exporting import export
    from qcnn_jax.inference.predictors import (
        Classifier,
        Denoiser,
        MultilabelClassifier,
        Regressor,
        Segmenter,
        load,
    )
    from qcnn_jax.training.saved_runs import evaluate, report
    from qcnn_jax.training.trainer import train

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "Comparison",
    "Denoiser",
    "MultilabelClassifier",
    "Regressor",
    "Segmenter",
    "UserError",
    "base_config",
    "compare",
    "compare_runs",
    "evaluate",
    "export",
    "load",
    "load_config",
    "models",
    "nn",
    "nnx",
    "ops",
    "porting",
    "report",
    "tasks",
    "train",
]

_DEFINING_MODULES = {
    "Classifier": "inference.predictors",
    "Comparison": "comparison.statistics",
    "Denoiser": "inference.predictors",
    "MultilabelClassifier": "inference.predictors",
    "Regressor": "inference.predictors",
    "Segmenter": "inference.predictors",
    "UserError": "errors",
    "base_config": "config",
    "compare": "comparison.sweep",
    "compare_runs": "comparison.results",
    "evaluate": "training.saved_runs",
    "export": "inference.exporting",
    "load": "inference.predictors",
    "load_config": "config",
    "report": "training.saved_runs",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `qcnn --help` needs no JAX and the layers need no Orbax.
    if name in _DEFINING_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
