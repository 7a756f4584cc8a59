"""What a model is trained to do. A task owns its loss, metrics, predictions and report."""

import inspect

from qcnn_jax.data import TargetKind
from qcnn_jax.errors import UserError, get_choice
from qcnn_jax.runtime.imports import import_object, is_import_path
from qcnn_jax.tasks.base import Task
from qcnn_jax.tasks.capsules import CapsuleClassification
from qcnn_jax.tasks.classification import Classification
from qcnn_jax.tasks.denoising import Denoising
from qcnn_jax.tasks.multilabel import Multilabel
from qcnn_jax.tasks.regression import Regression
from qcnn_jax.tasks.rotation import Rotation
from qcnn_jax.tasks.segmentation import Segmentation

__all__ = [
    "Classification",
    "Multilabel",
    "Regression",
    "Rotation",
    "Segmentation",
    "TargetKind",
    "Task",
]

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "rotation": Rotation,
    "segmentation": Segmentation,
    "denoising": Denoising,
    "capsules": CapsuleClassification,
}


def get_task_type(name: str) -> type[Task]:
    """Returns the class that `task` names. It imports a "module:Class"."""
    if not is_import_path(name):
        return get_choice(TASKS, name, "task")
    task_type = import_object(name, "task")
    if not (inspect.isclass(task_type) and issubclass(task_type, Task)):
        raise UserError(f"The task {name!r} must be a subclass of qcnn_jax.tasks.Task.")
    if inspect.isabstract(task_type):
        raise UserError(f"The task {name!r} must define compute_metrics.")
    # An inherited direction could silently select the worst checkpoint.
    owner = next(vars(x) for x in task_type.__mro__ if {"metric", "higher_is_better"} & {*vars(x)})
    if "higher_is_better" not in owner:
        raise UserError(
            f"The task {name!r} sets metric={task_type.metric!r}, so it must set higher_is_better."
        )
    return task_type
