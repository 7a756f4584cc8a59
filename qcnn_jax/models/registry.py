"""The built-in models by name, each with the config keys that it reads."""

import dataclasses
from collections.abc import Callable, Set

from flax import linen
from ml_collections import ConfigDict, FrozenConfigDict

from qcnn_jax.errors import get_choice
from qcnn_jax.models.capsnet import CapsNet
from qcnn_jax.models.custom import Factory, build_custom_model
from qcnn_jax.models.densenet import DenseNet
from qcnn_jax.models.equivariant_cnn import EquivariantCNN
from qcnn_jax.models.fast_cnn import FastCNN
from qcnn_jax.models.googlenet import GoogLeNet
from qcnn_jax.models.layer_factory import LAYER_KEYS, LayerFactory
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.models.photo_cnn import PhotoCNN
from qcnn_jax.models.plain_cnn import PlainLayout, build_plain_cnn
from qcnn_jax.models.pretrained import check_pretrained_settings
from qcnn_jax.models.resnet import ResNet
from qcnn_jax.models.scene_cnn import SceneCNN
from qcnn_jax.models.segmentation_unet import SegmentationUNet
from qcnn_jax.models.signal_resnet import SignalResNet
from qcnn_jax.models.signal_transformer import SignalTransformer
from qcnn_jax.models.unet import DenseCodeUNet, UNet

ANY_RANK = (2, 1, 3, 0)


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """One choice of `model.name`.

    Attributes:
        build: (the config's model section, the layer factory, the output) -> the module.
        config_keys: The dotted keys that the model reads. Assigning another is an error.
        spatial_ranks: The numbers of spatial axes that it takes, the preferred one first.
    """

    build: Callable[[ConfigDict, LayerFactory, OutputSpec], linen.Module]
    config_keys: Set[str]
    spatial_ranks: tuple[int, ...] = (2,)


def _declare_keys(*names: str) -> Set[str]:
    """Returns the keys of the layer factory, and those of the model section with these `names`."""
    return LAYER_KEYS | {f"model.{name}" for name in names}


def _create_plain_spec(layout: PlainLayout) -> ModelSpec:
    names = ["activation", "norm_after", "quadratic.init", "head_features"]
    if layout.conv_widths:
        names += ["kernel_size", "dropout", "quadratic.pairing"]
    if layout.dense_widths is None:
        names.append("hidden")
    if layout.dense_widths != ():
        names.append("dense_dropout")
    return ModelSpec(
        lambda config, layers, outputs: build_plain_cnn(layout, config, layers, outputs.count),
        _declare_keys(*names),
        (2,) if layout.conv_widths else ANY_RANK,
    )


# The whitening stem replaces the pixel encoder.
_FAST_CNN_KEYS = LAYER_KEYS - {"model.colour_parts"}
_CAPSULE_SETTINGS = (
    *("iterations", "bias", "detach", "primary_relu"),
    *("init_deviation", "pad_to", "decoder"),
)

MODELS: dict[str, ModelSpec] = {
    "deep_cnn": _create_plain_spec(
        PlainLayout(conv_widths=(64, 128, 256, 512), pooled=(1, 3), dense_widths=(512,))
    ),
    "shallow_cnn": _create_plain_spec(
        PlainLayout(conv_widths=(64, 128), pooled=(0,), dense_widths=())
    ),
    "grey_axis_cnn": _create_plain_spec(
        PlainLayout(
            conv_widths=(96, 96, 192, 192), padded=(0, 2), pooled=(1, 3), dense_widths=(1536,)
        )
    ),
    "mlp": _create_plain_spec(PlainLayout(normalize_dense=True)),
    "mnist_cnn": _create_plain_spec(
        PlainLayout(conv_widths=(32,), padded=(0,), pooled=(0,), normalize_dense=True)
    ),
    "cifar_cnn": _create_plain_spec(
        PlainLayout(conv_widths=(32, 64, 32), padded=(0, 1, 2), pooled=(0, 1), normalize_dense=True)
    ),
    "photo_cnn": ModelSpec(
        lambda config, layers, outputs: PhotoCNN(
            layers, outputs.count, config.kernel_size, config.dense_dropout
        ),
        _declare_keys("kernel_size", "dense_dropout"),
    ),
    "fast_cnn": ModelSpec(
        lambda _, layers, outputs: FastCNN(layers, outputs.count), _FAST_CNN_KEYS
    ),
    "deep_fast_cnn": ModelSpec(
        lambda _, layers, outputs: FastCNN(layers, outputs.count, deep=True), _FAST_CNN_KEYS
    ),
    "googlenet": ModelSpec(
        lambda config, layers, outputs: GoogLeNet(layers, outputs.count, config.auxiliary_heads),
        _declare_keys("pool_first", "auxiliary_heads"),
    ),
    "resnet": ModelSpec(
        lambda _, layers, outputs: ResNet(layers, outputs.count), _declare_keys("pool_first")
    ),
    "resnet18": ModelSpec(
        lambda _, layers, outputs: ResNet(
            layers, outputs.count, widths=(64, 128, 256, 512), block_count=2, imagenet=True
        ),
        _declare_keys("pool_first", "weights"),
    ),
    "densenet": ModelSpec(
        lambda _, layers, outputs: DenseNet(layers, outputs.count), _declare_keys("pool_first")
    ),
    "scene_cnn": ModelSpec(
        lambda config, layers, outputs: SceneCNN(
            layers, outputs.count, config.dropout, config.dense_dropout, config.last_relu
        ),
        _declare_keys("dropout", "dense_dropout", "last_relu"),
    ),
    "signal_resnet": ModelSpec(
        lambda config, layers, outputs: SignalResNet(layers, outputs.count, config.kernel_size),
        _declare_keys("kernel_size"),
        spatial_ranks=(1, 2, 3),
    ),
    "bilinear_resnet": ModelSpec(
        lambda config, layers, outputs: SignalResNet(
            layers, outputs.count, config.kernel_size, bilinear=True
        ),
        _declare_keys("kernel_size"),
        spatial_ranks=(1, 2, 3),
    ),
    "signal_transformer": ModelSpec(
        lambda config, layers, outputs: SignalTransformer(layers, outputs.count, config.dropout),
        _declare_keys("dropout"),
        spatial_ranks=(1,),
    ),
    "equivariant_cnn": ModelSpec(
        lambda config, layers, outputs: EquivariantCNN(layers, outputs, config.kernel_size),
        {"model.width", "model.kernel_size"},
        spatial_ranks=(1,),
    ),
    "capsnet": ModelSpec(
        lambda config, layers, outputs: CapsNet(
            layers, outputs.count, config.kernel_size, FrozenConfigDict(config.capsules)
        ),
        _declare_keys("kernel_size", *(f"capsules.{name}" for name in _CAPSULE_SETTINGS)),
    ),
    "segmentation_unet": ModelSpec(
        lambda config, layers, outputs: SegmentationUNet(layers, outputs.count, config.kernel_size),
        _declare_keys("kernel_size"),
        spatial_ranks=(2, 1, 3),
    ),
    "unet": ModelSpec(
        lambda config, layers, _: UNet(layers, config.kernel_size), _declare_keys("kernel_size")
    ),
    "dense_code_unet": ModelSpec(
        lambda config, layers, _: DenseCodeUNet(layers, config.kernel_size),
        _declare_keys("kernel_size"),
    ),
}


def create_model(
    config: ConfigDict,
    outputs: OutputSpec,
    factory: Factory | None = None,
    axis_name: str | None = None,
) -> linen.Module:
    """Builds the model that `config` names, or a custom one from its `factory`.

    `axis_name` is the mapped axis that a training batch is split over, if there is one.
    """
    if config.model.weights:
        check_pretrained_settings(config.model)
    layers = LayerFactory.from_config(config, axis_name)
    if factory:
        return build_custom_model(factory, num_classes=outputs.count, config=config, layers=layers)
    spec = get_choice(MODELS, config.model.name, "model.name")
    return spec.build(config.model, layers, outputs)
