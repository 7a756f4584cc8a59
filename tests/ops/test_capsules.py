import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from qcnn_jax import ops
from qcnn_jax.ops import capsules
from tests import references
from tests.references import normal, relative_error
from tests.tiny import four_devices

U, WEIGHTS, BIAS = normal(0, 3, 11, 5), normal(1, 11, 4, 6, 5) / 3, normal(2, 4, 6) / 3


@pytest.fixture(autouse=True)
def _use_uneven_chunks(monkeypatch):
    monkeypatch.setattr(capsules, "_CPU_CHUNK_SIZE", 250)
    monkeypatch.setattr(capsules, "_ACCELERATOR_CHUNK_SIZE", 250)
    yield
    ops.dynamic_routing.clear_cache()


def test_squash_matches_reference():
    s = normal(0, 3, 7, 5) * np.float32([1e-8, 1, 1e30]).reshape(3, 1, 1)
    for actual, expected in zip(ops.squash(s), references.squash(s), strict=True):
        assert relative_error(actual, expected) < 1e-6
    np.testing.assert_allclose(ops.squash(np.float32([3, 4])), np.array([3, 4]) * 5 / 26, 1e-6)
    # At length 1, where its two branches meet.
    np.testing.assert_allclose(jax.jacobian(ops.squash)(jnp.array([1.0, 0])), np.eye(2) / 2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_gradients_are_finite_at_zero(dtype):
    def loss(u, weights):
        v = ops.dynamic_routing(ops.squash(u), weights)
        return ops.margin_loss(ops.capsule_lengths(v), jnp.zeros(3, int)).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(dtype(0 * U), dtype(WEIGHTS))
    chex.assert_tree_all_finite(gradients)
    chex.assert_type(value, dtype)


@pytest.mark.parametrize(("iterations", "bias"), [(1, None), (3, None), (4, BIAS)])
def test_routing_and_its_gradient_match_a_float64_loop(iterations, bias):
    route = functools.partial(ops.dynamic_routing, iterations=iterations, bias=bias)
    y, backward = jax.vjp(route, U, WEIGHTS)
    assert relative_error(y, references.routing(U, WEIGHTS, iterations, bias)[0]) < 1e-5
    cotangent, du, dw = normal(3, *y.shape), normal(4, *U.shape), normal(5, *WEIGHTS.shape)
    upper, lower = (
        references.routing(U + h * du, WEIGHTS + h * dw, iterations, bias)[0]
        for h in np.float64([1e-6, -1e-6])
    )
    derivative = sum(np.vdot(*pair) for pair in zip(backward(cotangent), (du, dw), strict=True))
    assert derivative == pytest.approx(np.vdot(cotangent, upper - lower) / 2e-6, rel=1e-3)


def test_detaching_holds_the_couplings_fixed():
    couplings = np.float32(references.routing(U, WEIGHTS, 3)[1])

    def route_with_fixed_couplings(u, weights):
        return ops.squash(jnp.einsum("bij,ijdk,bik->bjd", couplings, weights, u))

    detached = functools.partial(ops.dynamic_routing, detach=True)
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1)))(U, WEIGHTS)
        for f in (detached, route_with_fixed_couplings)
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


@four_devices
def test_routing_under_every_transformation():
    us = normal(0, 4, 3, 11, 5)
    gradient = jax.grad(lambda u, w: jnp.sin(ops.dynamic_routing(u, w)).sum())
    # Each example is routed alone, so any split of the batch gives the same.
    expected = np.asarray(jax.jit(gradient)(us.reshape(12, 11, 5), WEIGHTS))
    mesh, split = Mesh(np.array(jax.local_devices()), ("d",)), PartitionSpec("d")
    sharded = jax.shard_map(gradient, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split)
    for actual in (
        jax.jit(jax.vmap(gradient, (0, None)))(us, WEIGHTS),
        jax.pmap(gradient, in_axes=(0, None))(us, WEIGHTS),
        jax.jit(sharded)(us.reshape(12, 11, 5), WEIGHTS),
    ):
        assert relative_error(np.reshape(actual, expected.shape), expected) < 1e-4
    forward = jax.jit(lambda u: jax.jvp(lambda u: gradient(u, WEIGHTS), (u,), (U,))[1])(U)
    reverse = jax.jit(jax.grad(lambda u: jnp.vdot(gradient(u, WEIGHTS), U)))(U)
    assert relative_error(forward, np.asarray(reverse)) < 1e-4


def test_routing_memory_is_small_and_linear_in_the_classes(monkeypatch):
    monkeypatch.undo()

    def get_scratch_bytes(classes):
        shapes = (128, 1152, 8), (1152, classes, 16, 8)
        gradient = jax.jit(jax.grad(lambda u, w: ops.dynamic_routing(u, w).sum(), (0, 1)))
        program = gradient.lower(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert get_scratch_bytes(100) / 10 <= get_scratch_bytes(10) < 100e6


def test_margin_loss_and_masks():
    lengths = np.float32([[0.9, 0.1, 0], [0.5, 0.3, 1]])
    actual = ops.margin_loss(lengths, np.array([0, 0]))
    np.testing.assert_allclose(actual, [0, 0.4**2 + 0.5 * (0.2**2 + 0.9**2)], 1e-6, 1e-12)
    v = np.float32([[[1, 0], [0, -2], [1, 1]]])
    assert ops.mask_capsules(v).tolist() == [[[0, 0], [0, -2], [0, 0]]]
    assert ops.mask_capsules(v, np.array([2])).tolist() == [[[0, 0], [0, 0], [1, 1]]]


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"weights \(I, J, D, K\)"):
        ops.dynamic_routing(U, WEIGHTS.swapaxes(2, 3))
    with pytest.raises(ValueError, match="at least one iteration"):
        ops.dynamic_routing(U, WEIGHTS, iterations=0)
    with pytest.raises(ValueError, match="one class for each example"):
        ops.margin_loss(np.ones((3, 3)), np.eye(3))
