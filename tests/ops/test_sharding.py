import chex
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from qcnn_jax import ops
from tests.ops.cases import CASES
from tests.references import normal
from tests.tiny import four_devices

pytestmark = four_devices


def assert_sharded_batch_matches(function, x, *weights):
    """Compares values and gradients on a sharded `x` with those on one device."""

    @jax.jit
    def compute(*arrays):
        y, backward = jax.vjp(function, *arrays)
        return y, backward(jax.tree.map(jnp.sin, y))

    expected = jax.device_get(compute(x, *weights))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        actual = compute(jax.device_put(x, PartitionSpec("data")), *weights)
    chex.assert_trees_all_close(jax.device_get(actual), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("_matrix")])
def test_op_on_a_sharded_batch(name):
    function, shapes = CASES[name]
    arrays = (normal(seed, *shape) for seed, shape in enumerate(shapes))
    assert_sharded_batch_matches(function, *arrays)


@pytest.mark.parametrize("spec", [("data",), ("data", "model"), (None, "model")], ids=str)
def test_eager_conv_without_a_mesh_context_keeps_the_batch_sharding(spec):
    x, kernel = normal(0, 4, 12, 12, 32), normal(1, 3, 3, 32, 32) / 17
    sharding = NamedSharding(jax.make_mesh((2, 2), ("data", "model")), PartitionSpec(*spec))
    y = ops.conv(jax.device_put(x, sharding), kernel)
    assert jax.typeof(y).sharding.spec[0] == spec[0]
    chex.assert_trees_all_close(jax.device_get(y), ops.conv(x, kernel), atol=1e-4)


def test_vmap_over_a_sharded_batch():
    def apply(example, kernel):
        return ops.max_pool(ops.conv(example[None], kernel, strides=2))

    x, kernel = normal(0, 4, 12, 12, 8), normal(1, 3, 3, 8, 8) / 8
    assert_sharded_batch_matches(jax.vmap(apply, in_axes=(0, None)), x, kernel)
