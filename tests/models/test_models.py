import contextlib

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.config import base_config, list_presets, load_config
from qcnn_jax.data import DataSpec
from qcnn_jax.errors import UserError
from qcnn_jax.models.algebra_specs import ALGEBRAS
from qcnn_jax.models.layer_factory import NORMS, LayerFactory
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.models.registry import create_model
from qcnn_jax.tasks.task_model import TaskModel
from tests import references
from tests.references import normal, relative_error

KEY = jax.random.key(0)


def trace_model(config, image=(32, 32, 3), classes=10):
    model = create_model(config, OutputSpec(classes))
    return jax.eval_shape(model.init_with_output, KEY, jnp.ones((2, *image)))


def count_parameters(config, *sizes):
    return sum(leaf.size for leaf in jax.tree.leaves(trace_model(config, *sizes)[1]["params"]))


@pytest.mark.parametrize(
    ("preset", "default", "published"),
    [
        ("qcnn_cifar10", 2_032_650, 2_032_650),
        ("cnn_cifar10", 5_121_482, 5_121_482),
        ("shallow_cnn_cifar10", 289_226, 289_226),
        ("shallow_qcnn_cifar10", 235_530, 2_788_608),
    ],
)
def test_parameter_counts(preset, default, published):
    assert count_parameters(load_config(preset)) == default
    assert count_parameters(load_config(f"{preset}:published")) == published


def test_real_algebra_parameter_count():
    config = load_config("qcnn_cifar10")
    config.model.algebra = "real"
    assert count_parameters(config) == 8_110_218


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("grey_axis_cifar10", 2_506_378),
        ("grey_axis_cifar10:published", 2_506_378),
        ("grey_axis_cifar10:baseline", 1_250_858),
        ("grey_axis_cifar10:published+baseline", 1_250_858),
        ("denoiser:published", 17_176_341),
        ("fast_cifar10:long", 627_338),
        ("capsnet_mnist", 8_215_568),
        ("capsnet_fashion_mnist:published", 8_215_728),
    ],
)
def test_parameter_counts_match_papers(preset, parameters):
    image = (28, 28, 1) if "mnist" in preset else (32, 32, 3)
    assert count_parameters(load_config(preset), image) == parameters


@pytest.mark.parametrize("variant", ["", "published"])
@pytest.mark.parametrize(
    ("preset", "image", "classes", "parameters"),
    [
        ("googlenet_cifar10", (32, 32, 3), 10, 306_522),
        ("resnet_cifar10", (32, 32, 3), 10, 282_458),
        ("densenet_cifar10", (32, 32, 3), 10, 272_714),
        ("scenes_shallow", (64, 64, 1), 15, 75_023),
        ("scenes_improved", (64, 64, 1), 15, 75_165),
        ("finetune_resnet18", (32, 32, 3), 15, 11_184_207),
    ],
)
def test_classic_model_parameter_counts(preset, image, classes, parameters, variant):
    assert count_parameters(load_config(preset, variant), image, classes) == parameters


def test_quaternion_resnet_is_within_half_a_percent_of_real_parameter_count():
    count = count_parameters(load_config("qresnet_cifar10"))
    assert count == 283_738
    assert count == pytest.approx(count_parameters(load_config("resnet_cifar10")), rel=0.005)


def test_googlenet_has_two_auxiliary_heads():
    config = load_config("googlenet_cifar10")
    config.model.auxiliary_heads = True
    assert [head.shape for head in trace_model(config)[0].auxiliary] == [(2, 10)] * 2


@pytest.mark.parametrize(
    ("preset", "image", "flattened"),
    [("quadratic_mnist", (28, 28, 1), 14 * 7 * 32), ("quadratic_cifar10", (32, 32, 3), 8 * 1 * 32)],
)
def test_quadratic_cnns_halve_the_width(preset, image, flattened):
    params = trace_model(load_config(preset, "published"), image)[1]["params"]
    inputs, hidden = params["dense0"]["kernel"].shape
    assert (inputs, params["head"]["kernel"].shape) == (flattened, (hidden // 2, 10))


@pytest.mark.parametrize(
    ("settings", "parameters"), [({"decoder": False}, 6_804_224), ({"pad_to": 32}, 9_608_448)]
)
def test_capsnet_settings_change_parameter_count(settings, parameters):
    config = load_config("capsnet_mnist")
    config.model.capsules.update(settings)
    assert count_parameters(config, (28, 28, 1)) == parameters


def test_deep_fast_cnn_depends_on_all_of_non_square_image():
    config = load_config("fast_cifar10:long")
    config.model.width = 0.05
    model, images = create_model(config, OutputSpec(3)), normal(0, 1, 64, 120, 3)
    variables = jax.jit(model.init)(KEY, images)
    gradient = jax.jit(jax.grad(lambda x: model.apply(variables, x).sum()))(images)
    assert np.any(gradient[0, :, -8:])


def test_layer_summary():
    model = TaskModel(load_config("capsnet_mnist"), DataSpec((28, 28, 1), tuple("0123456789")))
    assert [(x.name, x.output, x.parameters, x.multiply_adds) for x in model.layers[:4]] == [
        ("conv", (20, 20, 256), 20_992, 400 * 81 * 256),
        ("primary", (1152, 8), 5_308_672, 36 * 81 * 256 * 256),
        ("routed", (10, 16), 1_474_560, 1152 * 160 * (8 + 3 + 2)),
        ("decoder/dense0", (512,), 82_432, 160 * 512),
    ]
    layers = TaskModel(load_config("denoiser"), DataSpec((8, 12, 3), ())).layers
    assert next(x for x in layers if x.name == "rise0").multiply_adds == 8 * 12 * 48 * 24


def iterate_presets():
    yield "fast_cifar10:long"
    for name in list_presets():
        # test_array_models.py has the models of these.
        if name in ("orientation", "segmentation", "signals"):
            continue
        yield name
        with contextlib.suppress(UserError):
            if load_config(name, "published").model.name != load_config(name).model.name:
                yield f"{name}:published"


def assert_model_traces(config, image):
    config.model.width, config.train.precision = 0.13, "bfloat16"
    model = TaskModel(config, DataSpec(image, tuple("abc")))
    variables = jax.eval_shape(model.init, KEY)
    output = jax.eval_shape(model.predict, variables, jnp.ones((2, *image), jnp.uint8))
    expected = ((2, 3), jnp.float32) if config.task != "denoising" else ((2, *image), jnp.uint8)
    assert (output.shape, output.dtype) == expected
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {jnp.dtype("float32")}


@pytest.mark.parametrize("algebra", ["real", "grey_axis", "quaternion", "phm", "octonion"])
@pytest.mark.parametrize("preset", list(iterate_presets()))
def test_every_preset_accepts_any_algebra_width_and_image(preset, algebra):
    config = load_config(preset)
    config.model.update(algebra=algebra, weights="")
    # A quadratic activation pairs columns.
    assert_model_traces(config, (33, 41 if config.model.activation == "relu" else 64, 1))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("algebra", "channels"), [("real", 3), ("grey_axis", 4), ("phm", 3)])
def test_every_norm_works_in_every_algebra(algebra, channels, norm):
    config = load_config("shallow_qcnn_cifar10:published")
    config.model.update(algebra=algebra, norm=norm, phm_size=5)
    assert_model_traces(config, (12, 14, channels))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("algebra", ALGEBRAS)
def test_image_head_inverts_encoder(monkeypatch, algebra, channels):
    monkeypatch.setattr(LayerFactory, "linear", lambda self, layer_type, x, *args, **options: x)
    layers, images = (
        LayerFactory(ALGEBRAS[algebra](base_config().model)),
        normal(0, 2, 5, 6, channels),
    )
    assert relative_error(layers.image_head(layers.encode(images), channels, 3), images) < 1e-6


def test_every_algebra_has_the_same_inits():
    assert (
        len({tuple(create_spec(base_config().model).inits) for create_spec in ALGEBRAS.values()})
        == 1
    )


@pytest.fixture(scope="module")
def published():
    config = load_config("qcnn_cifar10:published")
    config.model.width = 0.125
    model, images = create_model(config, OutputSpec(10)), normal(0, 2, 20, 24, 3)
    return model, images, jax.jit(model.init)(KEY, images)


def test_published_model_matches_float64_reference(published):
    model, images, variables = published
    params = jax.tree.map(np.asarray, variables["params"])
    x = np.pad(images, [(0, 0)] * 3 + [(0, 1)])
    for index in range(4):
        layer = params[f"conv{index}"]
        x = references.quaternion_conv(x, layer["kernel"], padding="VALID") + layer["bias"]
        x = np.maximum(x, 0)
        if index % 2:
            x = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
            x = np.max([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=0)
    x = np.maximum(references.dense(x.reshape(2, -1), params["dense0"]["kernel"]), 0)
    expected = x @ params["head"]["kernel"] + params["head"]["bias"]
    assert relative_error(jax.jit(model.apply)(variables, images), expected) < 1e-5


def test_published_real_layers_use_pytorch_initialization(published):
    head = published[2]["params"]["head"]
    limit = len(head["kernel"]) ** -0.5
    assert 0.95 * limit < abs(head["kernel"]).max() <= limit
    assert 0.5 * limit < abs(head["bias"]).max() <= limit


class TwoConvolutions(flax.linen.Module):
    layers: LayerFactory

    @flax.linen.compact
    def __call__(self, x):
        x = self.layers.conv(x, 8, (5, 1), bias_init=jax.nn.initializers.ones, name="first")
        return self.layers.conv(x, 8, kernel_size=3, dtype=jnp.bfloat16, name="second")


def test_layer_factory_honors_every_option():
    config = load_config("resnet_cifar10:published")
    model = TwoConvolutions(LayerFactory.from_config(config))
    y, variables = jax.jit(model.init_with_output)(KEY, jnp.ones((1, 6, 7, 2)))
    first, second = variables["params"].values()
    assert (first["kernel"].shape, second["kernel"].shape) == ((5, 1, 2, 8), (3, 3, 8, 8))
    assert (first["bias"] == 1).all()
    assert y.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="kernel_size"):
        model.layers.conv(y, 8, 5, kernel_size=(5, 1))
