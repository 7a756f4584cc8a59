"""ImageNet weights for `resnet18`, from safetensors under the names of timm and torchvision."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from qcnn_jax.errors import UserError
from qcnn_jax.runtime.files import expand_path

_FILE_NAME = "model.safetensors"
_REQUIRED_SETTINGS = {
    "name": "resnet18",
    "algebra": "real",
    "width": 1.0,
    "norm": "batch",
    "pool_first": False,
}
_NORM_TENSORS = {
    ("params", "scale"): "weight",
    ("params", "bias"): "bias",
    ("batch_stats", "mean"): "running_mean",
    ("batch_stats", "var"): "running_var",
}


def check_pretrained_settings(config: ConfigDict) -> None:
    """Raises `UserError` if the model section describes another model than the weights."""
    for key, expected in _REQUIRED_SETTINGS.items():
        if config[key] != expected:
            raise UserError(
                f"Pretrained weights need model.{key}={expected}, not {config[key]}. "
                "Or set model.weights= (empty) to train from scratch."
            )


def find_weights(source: str) -> Path:
    """Returns a file, the one in a directory, or that of a hub's OWNER/NAME[@REVISION]."""
    path = expand_path(source)
    if path.exists():
        return path / _FILE_NAME if path.is_dir() else path
    named = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", source)
    if not named or path.suffix in (".safetensors", ".pt", ".pth", ".bin"):
        raise UserError(f"model.weights={source!r} is neither a file nor a hub's OWNER/NAME.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(named[1], _FILE_NAME, revision=named[2]))
    except Exception as error:  # It also raises the errors of its HTTP library.
        raise UserError(
            f"Could not download {source!r} from the Hugging Face hub ({type(error).__name__}). "
            f"Check the name and the connection, or set model.weights to a local {_FILE_NAME}."
        ) from error


def _iterate_layer_names() -> Iterator[tuple[str, str, str]]:
    """Yields each convolution's Flax name, its PyTorch name and its batch norm's, in order."""
    yield "stem", "conv1", "bn1"
    for stage, block in itertools.product(range(4), range(2)):
        flax_name, torch_name = f"stage{stage}_{block}", f"layer{stage + 1}.{block}"
        for n in range(2):
            yield f"{flax_name}_conv{n}", f"{torch_name}.conv{n + 1}", f"{torch_name}.bn{n + 1}"
        if stage and not block:
            yield (
                f"{flax_name}_shortcut",
                f"{torch_name}.downsample.0",
                f"{torch_name}.downsample.1",
            )


def load_pretrained_variables(variables: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns the variables of a `resnet18` with all except the head's read from `source`."""
    from safetensors import SafetensorError, safe_open

    path, flat = find_weights(source), flatten_dict(variables)
    names = {}
    for index, (flax_name, conv, norm) in enumerate(_iterate_layer_names()):
        names[f"{conv}.weight"] = "params", flax_name, "kernel"
        for (collection, name), tensor in _NORM_TENSORS.items():
            # Flax names the layers after the class `nn.BatchNorm`, in their order of creation.
            names[f"{norm}.{tensor}"] = collection, f"BatchNorm_{index}", name
    try:
        with safe_open(path, "numpy") as file:
            # A deeper ResNet holds all of these names too.
            body = {n for n in file.keys() if not re.match(r"fc\.|.*num_batches_tracked", n)}  # noqa: SIM118
            if mismatched := sorted(body ^ names.keys()):
                problem = "extra" if mismatched[0] in body else "missing"
                raise ValueError(f"{mismatched[0]} is {problem}")
            for name, variable_path in names.items():
                value = file.get_tensor(name).astype(np.float32)
                value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
                if value.shape != flat[variable_path].shape:
                    raise ValueError(f"{name} has the wrong shape, {value.shape}")
                flat[variable_path] = value
    except (SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a ResNet-18 in the safetensors format: {error}.") from error
    return unflatten_dict(flat)
