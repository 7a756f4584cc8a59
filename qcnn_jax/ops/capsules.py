"""Capsules and routing by agreement (Sabour, Frosst and Hinton, 2017)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from qcnn_jax.ops.arrays import promote_to_float
from qcnn_jax.ops.convolution.geometry import ceil_div
from qcnn_jax.ops.convolution.windows import split_into_chunks
from qcnn_jax.ops.custom_derivatives import broadcast_axis, sum_axis
from qcnn_jax.ops.quaternions import decompose_polar
from qcnn_jax.ops.sharding import map_batch_shards

# The array elements that a routing iteration processes at once. On a CPU a chunk should fit in the
# cache, and an accelerator is fastest with few, large kernels.
_CPU_CHUNK_SIZE = 2**19
_ACCELERATOR_CHUNK_SIZE = 2**26


@jax.jit
def squash(s: Array) -> Array:
    """Scales each vector to a length below 1 (Sabour, Frosst and Hinton, 2017, equation 1).

    Args:
        s: Vectors of shape `(..., D)`.

    Returns:
        `s |s| / (1 + |s|²)`, of shape `(..., D)`. Its gradient at zero is finite.

    Examples:
        >>> ops.squash(jnp.array([1.0, 0.0])).tolist()
        [0.5, 0.0]
    """
    length, direction = decompose_polar(s)
    # Written in terms of min(length, 1 / length), whose square cannot overflow.
    bounded = jnp.where(length > 1, 1 / jnp.maximum(length, 1), length)
    return direction * jnp.where(length > 1, 1, bounded * bounded) / (1 + bounded * bounded)


def capsule_lengths(capsules: Array) -> Array:
    """Computes the Euclidean length of each capsule.

    Args:
        capsules: Vectors of shape `(..., D)`.

    Returns:
        An array of shape `(...)`. Its gradient at zero is zero.
    """
    lengths, _ = decompose_polar(capsules)
    return lengths[..., 0]


@functools.partial(jax.jit, static_argnames=("iterations", "detach", "precision"))
def dynamic_routing(
    u: Array,
    weights: Array,
    *,
    iterations: int = 3,
    bias: Array | None = None,
    detach: bool = False,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Routes each example's I capsules to J (Sabour, Frosst and Hinton, 2017, procedure 1).

    The couplings are a softmax over the J outputs. The votes `W u` are never stored: an
    iteration's logits are the dot products of the votes with the sum of the previous outputs, so
    the loop carries only that sum, and processes the input capsules in chunks.

    Args:
        u: Input capsules of shape `(batch, I, K)`.
        weights: Transformation matrices of shape `(I, J, D, K)`.
        iterations: Number of routing iterations. The first has uniform couplings.
        bias: Added before each squash, of shape `(J, D)`.
        detach: Whether the gradient treats the couplings as constants.
        precision: As in `jax.lax`.

    Returns:
        Output capsules of shape `(batch, J, D)`.

    Examples:
        >>> ops.dynamic_routing(jnp.ones((2, 6, 8)), jnp.ones((6, 10, 16, 8))).shape
        (2, 10, 16)
    """
    if u.ndim != 3 or weights.ndim != 4 or u.shape[1:] != (weights.shape[0], weights.shape[3]):
        raise ValueError(
            f"Routing takes u (B, I, K) and weights (I, J, D, K), got shapes {u.shape} and "
            f"{weights.shape}."
        )
    if iterations < 1:
        raise ValueError(f"Routing needs at least one iteration, got iterations={iterations}.")
    if bias is not None and bias.shape != weights.shape[1:3]:
        raise ValueError(f"bias must have the shape {weights.shape[1:3]}, got {bias.shape}.")
    route = functools.partial(_route, iterations=iterations, detach=detach, precision=precision)
    route_on_platform = functools.partial(
        lax.platform_dependent,
        cpu=functools.partial(route, chunk_size=_CPU_CHUNK_SIZE),
        default=functools.partial(route, chunk_size=_ACCELERATOR_CHUNK_SIZE),
    )
    u, weights = promote_to_float(u), promote_to_float(weights)
    return map_batch_shards(route_on_platform, (u,), (weights, bias))


def _route(
    u: Array,
    weights: Array,
    bias: Array | None,
    *,
    iterations: int,
    detach: bool,
    precision: lax.PrecisionLike,
    chunk_size: int,
) -> Array:
    batch_size, input_count, input_size = u.shape
    _, output_count, output_size, _ = weights.shape
    dtype = jnp.result_type(u, weights)
    # Sums over thousands of capsules need more than half precision.
    compute_dtype = jnp.promote_types(dtype, jnp.float32)
    matmul = functools.partial(jnp.matmul, precision=precision)

    # With the batch axis innermost, the sums over K and J vectorize. The zeros that pad the last
    # chunk contribute no vote.
    chunk_count = _choose_chunk_count(input_count, ceil_div(u.size * output_count, chunk_size))
    u = split_into_chunks(u.astype(compute_dtype).transpose(1, 2, 0), chunk_count).swapaxes(1, 2)
    weights = split_into_chunks(weights.astype(compute_dtype), chunk_count).transpose(0, 2, 3, 4, 1)
    weights = weights.reshape(chunk_count, output_count, output_size, input_size * u.shape[2])

    def compute_outputs(s: Array) -> Array:
        s = s if bias is None else s + bias[..., None].astype(compute_dtype)
        return squash(s.swapaxes(1, 2)).swapaxes(1, 2)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def sum_weighted_votes(u: Array, weights: Array, output_sum: Array) -> Array:
        u = broadcast_axis(u.reshape(1, input_size, u.shape[1] * batch_size), output_count, 0)
        projected_outputs = matmul(weights.swapaxes(1, 2), output_sum).reshape(u.shape)
        couplings = _softmax(sum_axis(projected_outputs * u, 1))
        if detach:
            couplings = lax.stop_gradient(couplings)
        coupled_inputs = broadcast_axis(couplings, input_size, 1) * u
        return matmul(weights, coupled_inputs.reshape(output_count, weights.shape[-1], batch_size))

    def run_routing_iteration(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        output_sum = carry[0]

        def add_chunk(s: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
            return s + sum_weighted_votes(*chunk, output_sum), None

        v = compute_outputs(lax.scan(add_chunk, jnp.zeros_like(output_sum), (u, weights))[0])
        return output_sum + v, v

    flat_u = u.reshape(chunk_count, weights.shape[-1], batch_size)
    vote_sum = jnp.einsum("cjdn,cnb->jdb", weights, flat_u, precision=precision)
    v = compute_outputs(vote_sum / output_count)
    _, v = lax.fori_loop(1, iterations, run_routing_iteration, (v, v))
    return v.transpose(2, 0, 1).astype(dtype)


def _softmax(logits: Array) -> Array:
    """Normalizes over the first axis, where `jax.nn.softmax` has slow reductions on a CPU."""
    max_logit = functools.reduce(jnp.maximum, jnp.unstack(lax.stop_gradient(logits)))
    exponentials = jnp.exp(logits - max_logit[None])
    return exponentials * broadcast_axis(1 / sum_axis(exponentials, 0), len(exponentials), 0)


def _choose_chunk_count(input_count: int, min_count: int) -> int:
    """Returns the count from `min_count` to twice that which pads `input_count` least."""
    min_count = max(1, min(input_count, min_count))
    return min(range(min_count, 2 * min_count), key=lambda count: -input_count % count)


def margin_loss(lengths: Array, labels: Array) -> Array:
    """Computes the margin loss (Sabour, Frosst and Hinton, 2017, equation 4).

    The labeled class costs `max(0, 0.9 - length)²`, and each other class
    `0.5 max(0, length - 0.1)²`.

    Args:
        lengths: Lengths of the class capsules, of shape `(..., J)`.
        labels: Integer class indices of shape `(...)`.

    Returns:
        The sum over the classes for each example, of shape `(...)`.

    Examples:
        >>> ops.margin_loss(jnp.array([[0.95, 0.05]]), jnp.array([0])).tolist()
        [0.0]
    """
    lengths = promote_to_float(lengths)
    targets = _encode_one_hot(labels, lengths)
    positive_error = jax.nn.relu(0.9 - lengths)
    negative_error = jax.nn.relu(lengths - 0.1)
    return (targets * positive_error**2 + 0.5 * (1 - targets) * negative_error**2).sum(-1)


def mask_capsules(capsules: Array, labels: Array | None = None) -> Array:
    """Zeroes all but one capsule of each example, as the input of a reconstruction decoder.

    Args:
        capsules: Class capsules of shape `(..., J, D)`.
        labels: Integer indices of the capsules to keep, of shape `(...)`. The default is the
            longest capsule.

    Returns:
        An array of shape `(..., J, D)`.
    """
    lengths = capsule_lengths(capsules)
    labels = lengths.argmax(-1) if labels is None else labels
    return capsules * _encode_one_hot(labels, lengths)[..., None]


def _encode_one_hot(labels: Array, lengths: Array) -> Array:
    if labels.shape != lengths.shape[:-1]:
        raise ValueError(
            f"labels must have one class for each example, shape {lengths.shape[:-1]}, "
            f"got {labels.shape}."
        )
    # `one_hot` enumerates the classes in the dtype of the labels, where they could overflow.
    return jax.nn.one_hot(labels.astype(jnp.int32), lengths.shape[-1], dtype=lengths.dtype)
