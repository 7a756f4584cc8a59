import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from qcnn_jax.config import validate_config
from qcnn_jax.training.optimizers import (
    OPTIMIZERS,
    Hyperparameters,
    ParameterMasks,
    create_optimizer,
)
from tests.references import normal


def build_optimizer(params, **settings):
    config = validate_config({"optimizer": settings}).optimizer
    hyperparameters = Hyperparameters.create(config, 100)
    return create_optimizer(config.name, hyperparameters, ParameterMasks.create(params))


def create_schedule(*arguments, **options):
    return Hyperparameters.create(*arguments, **options).compute_learning_rate


def compute_update(params, gradients, **settings):
    optimizer = build_optimizer(params, **settings)
    return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]


@pytest.mark.parametrize(
    ("name", "decay", "epsilon"), [("rmsprop", 0.99, 1e-8), ("keras_rmsprop", 0.9, 1e-7)]
)
def test_rmsprop_matches_float64_formula(name, decay, epsilon):
    params = {"bias": jnp.asarray(normal(0, 6))}
    rmsprop = build_optimizer(params, name=name, learning_rate=0.01, weight_decay=1e-6)
    state, expected, square = rmsprop.init(params), np.asarray(params["bias"], float), 0
    # Gradients this small show where epsilon and the weight decay enter.
    for gradient in normal(1, 5, 6) * 1e-6:
        updates, state = rmsprop.update({"bias": gradient}, state, params)
        params = optax.apply_updates(params, updates)
        decayed = gradient + 1e-6 * expected
        square = decay * square + (1 - decay) * decayed**2
        expected -= 0.01 * decayed / (np.sqrt(square) + epsilon)
    np.testing.assert_allclose(params["bias"], expected, rtol=1e-4)


KERNEL_PATHS = ["conv/kernel", "head/kernel", "multihead_attn/query/kernel", "cell/input_kernel"]
OTHER_PATHS = ["multihead_attn/query/bias", "scanned/scale", "quadratic/coefficients", "phm/rule"]


@pytest.mark.parametrize(
    ("name", "factor"),
    [("adamw", 1), ("sgd", 1.9), ("momentum", 1), ("muon", 1), ("quick_muon", 1)],
)
def test_weight_decay_applies_to_exactly_the_kernels(name, factor):
    params = unflatten_dict(dict.fromkeys(KERNEL_PATHS + OTHER_PATHS, jnp.ones((2, 3))), sep="/")
    updates = compute_update(params, optax.tree.zeros_like(params), name=name, weight_decay=0.1)
    actual = {path: x.mean().item() for path, x in flatten_dict(updates, sep="/").items()}
    expected = dict.fromkeys(KERNEL_PATHS, -1e-4 * factor) | dict.fromkeys(OTHER_PATHS, 0)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("layer", "is_hidden"),
    [("conv", True), ("multihead_attn", True), ("head", False), ("group1_0_head", False)],
)
def test_muon_orthogonalizes_hidden_kernels(layer, is_hidden):
    # Of rank one, apart from noise, and so is Adam's update.
    gradient = 1 + 0.1 * normal(0, 4, 3, 2, 5)
    params = {layer: {"kernel": jnp.zeros_like(gradient)}}
    update = compute_update(params, {layer: {"kernel": gradient}}, name="muon")[layer]["kernel"]
    singular_values = np.linalg.svd(update.reshape(-1, 5), compute_uv=False)
    assert (singular_values[0] < 2 * singular_values[-1]) == is_hidden
    assert (update * gradient).sum() < 0


def test_head_rate_factor_scales_only_head():
    params = {"head": {"bias": jnp.ones(3)}, "conv": {"bias": jnp.ones(3)}}
    updates = compute_update(params, params, head_rate_factor=20)
    np.testing.assert_allclose(updates["head"]["bias"], -0.02, rtol=1e-4)
    np.testing.assert_allclose(updates["conv"]["bias"], -0.001, rtol=1e-4)


def test_inverse_time_decay():
    settings = {"learning_rate": 1, "inverse_time_decay": 0.5}
    schedule = create_schedule(validate_config({"optimizer": settings}).optimizer, 100)
    assert schedule(np.array([0, 2, 6])).tolist() == pytest.approx([1, 0.5, 0.25])


def test_exponential_decay_is_stepwise():
    settings = {"learning_rate": 1, "exponential_decay": 0.1, "decay_epochs": 7}
    schedule = create_schedule(
        validate_config({"optimizer": settings}).optimizer, 100, steps_per_epoch=3
    )
    assert schedule(np.array([0, 20, 21, 41, 42])).tolist() == pytest.approx([1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2]),
        ("linear", [1, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_schedule_values(name, expected):
    settings = {"schedule": name, "learning_rate": 2, "warmup_fraction": 0.2}
    schedule = create_schedule(validate_config({"optimizer": settings}).optimizer, 5)
    assert schedule(np.arange(5)).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_head_alone(name):
    params = {
        layer: {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)} for layer in ("conv", "head")
    }
    hyperparameters = Hyperparameters.create(validate_config({}).optimizer, 100)
    optimizer = create_optimizer(name, hyperparameters, ParameterMasks.create(params), "head")
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert all((update == 0).all() for update in updates["conv"].values())
    assert all((update < 0).all() for update in updates["head"].values())
