"""LSTM and GRU cells, for `flax.linen.RNN`."""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax import Array, lax

from qcnn_jax import ops
from qcnn_jax.nn.algebras import HAMILTON, REAL, Algebra
from qcnn_jax.nn.initializers import polar_glorot
from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import Shape
from qcnn_jax.ops.recurrent import gru_step

type _Carry = tuple[Array, Array]


class GatedCell(nn.RNNCellBase):
    """The base class of the cells, which keeps the weights of all their gates in one kernel."""

    features: int
    gate_count: ClassVar[int]

    def _get_gate_weights(
        self, prefix: str, algebra: Algebra, init: Initializer | None, channels: int
    ) -> list[Array]:
        """Returns the weights that map `channels` to all the gates. Names start with `prefix`."""
        if self.features < 1 or self.features % algebra.size or channels % algebra.size:
            raise ValueError(
                f"{type(self).__name__} counts in real channels and needs multiples of "
                f"{algebra.size}, got {self.features} features and {channels} input channels."
            )
        in_features, out_features = channels // algebra.size, self.features // algebra.size
        gate_specs = algebra.get_weight_specs((in_features, out_features), init)
        specs = algebra.get_weight_specs((in_features, self.gate_count * out_features))

        def init_gates(key: Array, init: Initializer, gate_shape: Shape, shape: Shape) -> Array:
            if gate_shape == shape:  # All the gates share a weight such as a PHM rule.
                return init(key, shape, self.param_dtype)
            # Each gate is initialized separately, so that it has the fans of one layer.
            keys = jax.random.split(key, self.gate_count)
            return jnp.concatenate([init(k, gate_shape, self.param_dtype) for k in keys], axis=-1)

        return [
            self.param(f"{prefix}_{name}", init_gates, *gate_specs[name], shape)
            for name, (_, shape) in specs.items()
        ]

    @property
    def num_feature_axes(self) -> int:
        """The number of feature axes of the input, which is 1."""
        return 1


class QuaternionLSTMCell(GatedCell):
    """An LSTM cell whose gates are Hamilton products (Parcollet et al., 2019).

    Its parameters are the `input_kernel`, `recurrent_kernel` and `bias` of
    `ops.quaternion_lstm_step`.

    Attributes:
        features: Number of real channels in the hidden state, a multiple of 4.
        kernel_init: Initializer of each gate's input kernel.
        recurrent_kernel_init: Initializer of each gate's recurrent kernel.
        bias_init: Initializer of the bias.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        precision: As in `jax.lax`.

    Examples:
        >>> import flax.linen
        >>> rnn = flax.linen.RNN(nn.QuaternionLSTMCell(8))
        >>> y, variables = rnn.init_with_output(jax.random.key(0), jnp.ones((2, 5, 4)))
        >>> y.shape
        (2, 5, 8)
    """

    gate_count: ClassVar[int] = 4
    kernel_init: Initializer = polar_glorot()
    recurrent_kernel_init: Initializer = polar_glorot()
    bias_init: Initializer = nn.initializers.zeros_init()
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: lax.PrecisionLike = None

    @nn.compact
    def __call__(self, carry: _Carry, x: Array) -> tuple[_Carry, Array]:
        """Computes one time step.

        Args:
            carry: The cell state and the hidden state, each of shape `(..., features)`.
            x: Input of shape `(..., channels)`, where `channels` is a multiple of 4.

        Returns:
            The next carry, and its hidden state as the output.
        """
        weights = (
            *self._get_gate_weights("input", HAMILTON, self.kernel_init, x.shape[-1]),
            *self._get_gate_weights(
                "recurrent", HAMILTON, self.recurrent_kernel_init, self.features
            ),
            self.param("bias", self.bias_init, (4 * self.features,), self.param_dtype),
        )
        carry, x = jax.tree.map(promote_to_float, (carry, x))
        cell, hidden = ops.quaternion_lstm_step(
            carry, *promote_dtype(x, *weights, dtype=self.dtype), precision=self.precision
        )
        # `scan` requires the carry to keep its dtypes.
        cell, hidden = cell.astype(carry[0].dtype), hidden.astype(carry[1].dtype)
        return (cell, hidden), hidden

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> _Carry:
        """Creates the initial carry.

        Args:
            rng: Unused.
            input_shape: The shape `(..., channels)` of one time step's input.

        Returns:
            Zero cell and hidden states of shape `(..., features)`.
        """
        zeros = jnp.zeros((*input_shape[:-1], self.features), self.dtype or self.param_dtype)
        return zeros, zeros


class GRUCell(GatedCell):
    """A GRU cell in any algebra. In the default algebra it computes `flax.linen.GRUCell`.

    Its parameters are those of `ops.gru_step`: `input_kernel`, `recurrent_kernel`, any extra
    weights of the algebra with the same two prefixes, and `bias`.

    Attributes:
        features: Number of real channels in the hidden state, a multiple of the algebra's size.
        gate_fn: The activation of the reset and update gates.
        activation_fn: The activation of the candidate.
        kernel_init: Initializer of each gate's input kernel. The default is the algebra's
            counterpart of LeCun normal.
        recurrent_kernel_init: Initializer of each gate's recurrent kernel. The default is the
            algebra's counterpart of the orthogonal initializer. Both defaults have a gain of 1.
        bias_init: Initializer of the bias.
        dtype: The dtype of the computation. The default is inferred from input and parameters.
        param_dtype: The dtype of the parameters.
        carry_init: Initializer of the hidden state.
        precision: As in `jax.lax`.
        algebra: The product of a weight and a feature.
    """

    gate_count: ClassVar[int] = 3
    gate_fn: Callable[[Array], Array] = nn.sigmoid
    activation_fn: Callable[[Array], Array] = nn.tanh
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros_init()
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    carry_init: Initializer = nn.initializers.zeros_init()
    precision: lax.PrecisionLike = None
    algebra: Algebra = REAL

    @nn.compact
    def __call__(self, carry: Array, inputs: Array) -> tuple[Array, Array]:
        """Computes one time step.

        Args:
            carry: The hidden state, of shape `(..., features)`.
            inputs: Input of shape `(..., channels)`.

        Returns:
            The next hidden state, as the carry and as the output.
        """
        input_algebra = self.algebra.match_gain(nn.initializers.lecun_normal())
        recurrent_algebra = self.algebra.match_gain(_init_orthogonal)
        weights = (
            self._get_gate_weights("input", input_algebra, self.kernel_init, inputs.shape[-1]),
            self._get_gate_weights(
                "recurrent", recurrent_algebra, self.recurrent_kernel_init, self.features
            ),
            self.param("bias", self.bias_init, (4 * self.features,), self.param_dtype),
        )
        carry = promote_to_float(carry)
        leaves, structure = jax.tree.flatten((promote_to_float(inputs), *weights))
        hidden = gru_step(
            carry,
            *jax.tree.unflatten(structure, promote_dtype(*leaves, dtype=self.dtype)),
            product=self.algebra.product,
            gate_fn=self.gate_fn,
            activation_fn=self.activation_fn,
            precision=self.precision,
        )
        # `scan` requires the carry to keep its dtype.
        hidden = hidden.astype(carry.dtype)
        return hidden, hidden

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        """Creates the initial carry.

        Args:
            rng: The key of `carry_init`.
            input_shape: The shape `(..., channels)` of one time step's input.

        Returns:
            A hidden state of shape `(..., features)`.
        """
        shape = (*input_shape[:-1], self.features)
        return self.carry_init(rng, shape, self.dtype or self.param_dtype)


class QuaternionGRUCell(GRUCell):
    """A GRU cell whose gates are Hamilton products. It has all the attributes of `GRUCell`.

    Attributes:
        features: Number of real channels in the hidden state, a multiple of 4.
        algebra: `algebras.HAMILTON` by default.

    Examples:
        >>> import flax.linen
        >>> rnn = flax.linen.RNN(nn.QuaternionGRUCell(8))
        >>> y, variables = rnn.init_with_output(jax.random.key(0), jnp.ones((2, 5, 4)))
        >>> y.shape, variables["params"]["cell"]["input_kernel"].shape
        ((2, 5, 8), (4, 1, 6))
    """

    algebra: Algebra = HAMILTON


def _init_orthogonal(
    key: Array, shape: Shape, dtype: Any = None, out_sharding: Any = None
) -> Array:
    # The QR factorization has no half-precision form.
    return nn.initializers.orthogonal()(key, shape).astype(dtype or float)
