import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from qcnn_jax.config import load_config
from qcnn_jax.models.outputs import OutputSpec
from qcnn_jax.models.registry import create_model
from tests import references
from tests.references import normal, relative_error

KEY = jax.random.key(0)
OUTPUT_COUNT = 5


def create_preset_model(preset, precision="float32", **model_settings):
    config = load_config(preset)
    config.model.update(**model_settings)
    config.train.precision = precision
    return create_model(config, OutputSpec(OUTPUT_COUNT, is_dense=preset == "segmentation"))


def trace_model(model, input_shape):
    inputs = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
    return jax.eval_shape(model.init_with_output, KEY, inputs)


def create_random_params(model, input_shape):
    random = np.random.default_rng(0)
    shapes = trace_model(model, input_shape)[1]["params"]
    return jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype(np.float32), shapes)


def apply_conv(layer, x, **options):
    return references.quaternion_conv(x, layer["kernel"], **options) + layer.get("bias", 0)


def apply_block(layer, x, **options):
    return np.maximum(apply_conv(layer, x, **options), 0)


def apply_head(params, x):
    return x @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.mark.parametrize("preset", ["signals", "segmentation"])
@pytest.mark.parametrize(
    ("algebra", "input_shape"),
    [
        ("quaternion", (10_000, 200)),
        ("real", (16, 1)),
        ("grey_axis", (1, 2)),
        ("octonion", (300, 21, 7)),
        ("phm", (9, 18, 35, 2)),
    ],
)
def test_model_accepts_any_algebra_and_shape(preset, algebra, input_shape):
    model = create_preset_model(preset, "bfloat16", algebra=algebra, width=0.3, phm_size=5)
    output, variables = trace_model(model, input_shape)
    space = input_shape[:-1] if preset == "segmentation" else ()
    assert (output.shape, output.dtype) == ((2, *space, OUTPUT_COUNT), jnp.float32)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {jnp.dtype("float32")}


@pytest.mark.parametrize(
    ("length", "conv_count", "position_count"), [(16, 7, 8), (128, 7, 8), (10_000, 10, 10)]
)
def test_resnet_depth_follows_length(length, conv_count, position_count):
    model = create_preset_model("signals", algebra="real", norm="none")
    params = trace_model(model, (length, 3))[1]["params"]
    assert len(params.keys() - {"head", "position_scale"}) == conv_count
    assert len(params["position_scale"]) == position_count


def test_resnet_matches_float64_reference():
    model, inputs = create_preset_model("signals", norm="none", width=0.5), normal(0, 2, 259, 6)
    params = create_random_params(model, inputs.shape[1:])
    copies = inputs, stats.zscore(inputs.astype(float), axis=1)
    x = np.concatenate([np.pad(copy, [(0, 0), (0, 0), (0, 2)]) for copy in copies], axis=-1)
    x = apply_block(params["reduce0"], x, strides=4)
    x = apply_block(params["stem"], x, strides=2)
    for stage in (1, 2, 3):
        x = apply_block(params[f"down{stage}"], x, strides=2)
        x = x + apply_block(params[f"residual{stage}"], x)
    expected = apply_head(params, (x * params["position_scale"]).mean(1))
    assert relative_error(jax.jit(model.apply)({"params": params}, inputs), expected) < 1e-5


def test_bilinear_resnet_matches_float64_reference():
    model, x = create_preset_model("orientation", norm="none", width=0.25), normal(0, 2, 16, 3)
    params = create_random_params(model, x.shape[1:])
    actual = jax.jit(model.apply)({"params": params}, x)
    x = apply_conv(params["stem"], np.pad(x, [(0, 0), (0, 0), (1, 0)]))
    for stage, stride in enumerate((1, 1, 2), start=1):
        x = apply_conv(params[f"down{stage}"], x, strides=stride)
        left, right = (apply_conv(params[f"residual{stage}_{s}"], x) for s in ("left", "right"))
        x = x + left * right / 2
    assert relative_error(actual, apply_head(params, (x * params["position_scale"]).mean(1))) < 1e-5


def test_unet_matches_float64_reference_at_another_size():
    model = create_preset_model("segmentation", norm="none", width=0.25)
    params, inputs = create_random_params(model, (16, 8)), normal(0, 2, 37, 8)
    x, skips = inputs, [apply_conv(params["pointwise"], inputs)]
    for level, residual_count in enumerate((0, 1, 1, 3), start=1):
        x = apply_block(params[f"down{level}"], x, strides=2)
        for index in range(residual_count):
            x = x + apply_block(params[f"residual{level}_{index}"], x)
        skips.append(x)
    for level in (3, 2, 1, 0):
        x = apply_conv(params[f"up{level}"], x, input_dilation=2, padding=1)
        x = skips[level] + x[:, : skips[level].shape[1]]
        x = apply_block(params[f"merge{level}"], x) if level else np.maximum(x, 0)
    actual = jax.jit(model.apply)({"params": params}, inputs)
    assert relative_error(actual, apply_head(params, x)) < 1e-5
