"""The presets, input shapes and batch sizes that the benchmark times."""

from typing import Any, NamedTuple

from qcnn_jax.config import flatten_config, load_config


class Workload(NamedTuple):
    """A preset on `image_count` random inputs, enough for `epochs` to take a few seconds.

    An `image_shape` of (length, channels) is that of a signal.
    """

    preset: str
    image_shape: tuple[int, ...]
    image_count: int
    batch_sizes: tuple[int, ...] = ()
    precision: str = "float32"
    epochs: int = 1
    profiled: bool = False


class Ablation(NamedTuple):
    """A workload timed with each of `values` for the config `key`. The first is the baseline."""

    workload: Workload
    key: str
    values: tuple[str, ...]


def get_baseline_overrides(preset: str) -> dict[str, Any]:
    """Returns the config overrides that make `preset` match its PyTorch implementation."""
    optimizer = {} if preset.endswith(":published") else {"optimizer.name": "adamw"}
    overrides = {"model.weights": "", "model.standardize": "none", **optimizer}
    # `qcnn train` rejects a flag that the preset's model does not read.
    settings = flatten_config(load_config(preset))
    return {key: value for key, value in overrides.items() if settings[key] != value}


_CIFAR, _MNIST, _SCENES = (32, 32, 3), (28, 28, 1), (64, 64, 1)
WORKLOADS = {
    "qcnn": Workload("qcnn_cifar10:published", _CIFAR, 1536, (32, 128)),
    "capsnet": Workload("capsnet_mnist", _MNIST, 1536, (128,)),
    "resnet": Workload("resnet_cifar10", _CIFAR, 4096, (64,)),
    "googlenet": Workload("googlenet_cifar10", _CIFAR, 1536, (64,)),
    "densenet": Workload("densenet_cifar10", _CIFAR, 2048, (64,)),
    "scenes_shallow": Workload("scenes_shallow", _SCENES, 8192, (32,)),
    "scenes_improved": Workload("scenes_improved", _SCENES, 8192, (32,)),
    "resnet18": Workload("finetune_resnet18", (224, 224, 3), 160, (32,)),
    "quadratic": Workload("quadratic_cifar10", _CIFAR, 8192, (128,)),
    "signals": Workload("signals", (128, 6), 16_384, (32,), epochs=3),
}
BFLOAT16_WORKLOAD = Workload("qcnn_cifar10:published", _CIFAR, 384, (32,), "bfloat16")
GPU_WORKLOADS = (
    # The whole published recipe, which has too many steps to profile.
    Workload("qcnn_cifar10:published", _CIFAR, 50_000, (32,), epochs=80),
    Workload("qcnn_cifar10:published", _CIFAR, 50_000, (128,), epochs=4, profiled=True),
    Workload("capsnet_mnist", _MNIST, 60_000, (128,), epochs=3, profiled=True),
)

_NORMS = "model.norm", ("batch", "whitening", "shared_variance")
_ACTIVATIONS = "model.activation", ("relu", "quadratic", "quadratic_per_neuron")
ABLATIONS = {
    "norms": Ablation(Workload("photos", (64, 64, 3), 1024), *_NORMS),
    "quadratic_mnist": Ablation(Workload("quadratic_mnist", _MNIST, 16384), *_ACTIVATIONS),
    "quadratic_cifar10": Ablation(Workload("quadratic_cifar10", _CIFAR, 8192), *_ACTIVATIONS),
}
