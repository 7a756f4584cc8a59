"""One step of an LSTM or a GRU."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.affine import add_bias
from qcnn_jax.ops.algebras import HAMILTON
from qcnn_jax.ops.linear import quaternion_dense
from qcnn_jax.ops.products import Product
from qcnn_jax.ops.sharding import broadcast_like


def quaternion_lstm_step(
    carry: tuple[Array, Array],
    x: Array,
    input_kernel: Array,
    recurrent_kernel: Array,
    bias: Array,
    *,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """Computes one step of a quaternion LSTM (Parcollet et al., 2019).

    The gates are Hamilton products of the input and the hidden state, and act on each real channel.

    Args:
        carry: The cell state and the hidden state, each of shape `(..., 4H)`.
        x: Input of shape `(..., 4I)`.
        input_kernel: Weights of shape `(4, I, 4H)`, for the input gate, the forget gate, the
            candidate and the output gate, in that order.
        recurrent_kernel: Weights of shape `(4, H, 4H)`, in the same order.
        bias: Biases of shape `(16H,)`, in the same order.
        precision: As in `jax.lax`.

    Returns:
        The next cell state and hidden state, each of shape `(..., 4H)`.
    """
    cell, hidden = carry
    gates = quaternion_dense(x, input_kernel, precision=precision)
    gates += quaternion_dense(hidden, recurrent_kernel, precision=precision)
    gates += broadcast_like(bias, gates)
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return cell, jax.nn.sigmoid(output_gate) * jnp.tanh(cell)


def gru_step(
    hidden: Array,
    x: Array,
    input_weights: Array | Sequence[Array],
    recurrent_weights: Array | Sequence[Array],
    bias: Array,
    *,
    product: Product = HAMILTON,
    gate_fn: Callable[[Array], Array] = jax.nn.sigmoid,
    activation_fn: Callable[[Array], Array] = jnp.tanh,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Computes one step of a GRU (Cho et al., 2014), with the equations of `flax.linen.GRUCell`.

    The gates are dense maps of the input and the hidden state, and act on each real channel. With
    the default product, n is 4.

    Args:
        hidden: The hidden state, of shape `(..., n H)`.
        x: Input of shape `(..., n I)`.
        input_weights: A kernel whose shape ends in `(I, 3H)`, for the reset gate, the update gate
            and the candidate, in that order. Or that kernel and the extra weights of `product`.
        recurrent_weights: The same, with a shape that ends in `(H, 3H)`.
        bias: Biases of shape `(4 n H,)`: three in that order, then the one that is added to the
            candidate's recurrent term before the reset gate multiplies it.
        product: The product of a weight and a feature.
        gate_fn: The activation of both gates.
        activation_fn: The activation of the candidate.
        precision: As in `jax.lax`.

    Returns:
        The next hidden state, of shape `(..., n H)`.
    """

    def compute_terms(
        x: Array, weights: Array | Sequence[Array], bias: Array | None
    ) -> list[Array]:
        y = product.dense(x, *jax.tree.leaves(weights), precision=precision)
        return jnp.split(add_bias(y, bias), 3, axis=-1)

    input_bias, recurrent_bias = jnp.split(bias, [3 * hidden.shape[-1]])
    input_reset, input_update, input_candidate = compute_terms(x, input_weights, input_bias)
    reset, update, candidate = compute_terms(hidden, recurrent_weights, None)
    reset, update = gate_fn(input_reset + reset), gate_fn(input_update + update)
    candidate = activation_fn(input_candidate + reset * add_bias(candidate, recurrent_bias))
    return (1 - update) * candidate + update * hidden
