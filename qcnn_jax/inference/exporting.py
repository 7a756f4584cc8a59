"""`export`: a trained model as one file, for this package or for JAX alone."""

from typing import Any

import jax

from qcnn_jax.errors import UserError
from qcnn_jax.inference.jax_artifact import is_artifact, write_artifact
from qcnn_jax.models.custom import Factory
from qcnn_jax.runs import model_file
from qcnn_jax.runtime.files import PathLike, expand_path
from qcnn_jax.tasks.saved_model import CustomCode, read_current_digests, restore_saved_model

_FOREIGN_SUFFIXES = {
    *(".onnx", ".ort", ".pt", ".pt2", ".pte", ".pth", ".ckpt", ".gguf", ".engine"),
    *(".tflite", ".pb", ".h5", ".hdf5", ".keras", ".mlmodel", ".mlpackage", ".msgpack", ".mlir"),
    *(".npz", ".npy", ".pkl", ".pickle", ".joblib", ".json", ".xml", ".zip", ".tar", ".gz"),
}


def export(
    workdir: PathLike,
    output: PathLike,
    *,
    checkpoint: str = "best",
    model: str | Factory | None = None,
    task: str | None = None,
    algebra: str | None = None,
) -> dict[str, Any]:
    """Writes a run's model, with its weights and its standardization, as one file.

    `load` and `train.init_from` open a .safetensors file like the run directory. Under any other
    name, the file is a `jax.export` function of a batch of inputs, which needs only JAX.

    Args:
        workdir: The run directory, or an exported .safetensors file.
        output: The file to write. If it exists, it must be an earlier export of this package.
        checkpoint: "best" or "last".
        model: For a run of a custom model, its factory or its "module:factory".
        task: For a run of a custom task, its "module:Class".
        algebra: For a run of a custom algebra, its "module:name".

    Returns:
        `output`, the `prediction_type` and the `class_names`. For a `jax.export` artifact, also
        what its caller needs: `input_shape`, `input_dtype`, `layout`, `input_range` (None for the
        unit of the training data), `resize`, `output_shape` and the `jax` version.

    Raises:
        UserError: `output` has the suffix of another format, or would overwrite another file.

    Example:
        ```py
        qcnn_jax.export("runs/qcnn", "model.safetensors")
        qcnn_jax.export("runs/qcnn", "qcnn.jax")
        ```
    """
    path = expand_path(output)
    if path.suffix.lower() in _FOREIGN_SUFFIXES:
        raise UserError(
            f"An export is a {model_file.SUFFIX} file or a jax.export artifact, not a "
            f"{path.suffix} file. Name it {path.with_suffix(model_file.SUFFIX)} or "
            f"{path.with_suffix('.jax')}."
        )
    file = model_file.ModelFile(path) if path.suffix.lower() == model_file.SUFFIX else None
    if path.exists() and not (file.is_export() if file else is_artifact(path)):
        raise UserError(f"{path} exists and is not an earlier export. Choose another --output.")
    run = model_file.open_saved_run(workdir)
    task_model, variables = restore_saved_model(run, checkpoint, CustomCode(model, task, algebra))
    description = {
        "output": str(path),
        "prediction_type": task_model.task.prediction_type,
        **task_model.task.describe_predictions(),
    }
    if not file:
        return description | write_artifact(task_model, variables, path) | {"jax": jax.__version__}
    file.write(run, checkpoint, variables, read_current_digests(run))
    return description
