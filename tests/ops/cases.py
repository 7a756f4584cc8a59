"""One call of every exported op, for the tests of properties that all of them share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qcnn_jax import ops

BATCH_SIZE = 4
IMAGES = (BATCH_SIZE, 4, 6, 12)
QUATERNIONS = (BATCH_SIZE, 3, 4)
LABELS = jnp.array([2, 0, 1, 1])


class Case(NamedTuple):
    """A function of arrays, and their shapes. Except in `*_matrix`, the first is a batch."""

    function: Any
    shapes: tuple[tuple[int, ...], ...]


def create_case(function, *shapes, **options):
    return Case(functools.partial(function, **options), shapes)


def apply_dropout(x, dropout):
    return dropout(x, ops.example_keys(jax.random.key(0), len(x)), 0.25)


def apply_lstm_step(x, cell, hidden, *weights):
    return ops.quaternion_lstm_step((cell, hidden), x, *weights)


def apply_whitening(x, mean, variance, scale):
    covariance = jnp.where(jnp.eye(4, dtype=bool)[None], variance, jnp.zeros_like(variance))
    return ops.whiten(x, mean, abs(covariance), scale)


def list_linear_cases():
    # The prefix of the functions, the kernel's first axis, input features, and extra weights.
    for prefix, component_count, in_features, get_extra_shapes in (
        ("quaternion", 4, 3, lambda shape: ()),
        ("grey_axis", 2, 4, lambda shape: ()),
        ("rotation", 4, 3, lambda shape: (shape,)),
        ("phm", 2, 6, lambda shape: ((2, 2, 2),)),
    ):
        dense, conv = (
            ((component_count, *shape), *get_extra_shapes(shape))
            for shape in ((in_features, 5), (2, 2, in_features, 2))
        )
        matrix = "block_matrix" if prefix == "quaternion" else f"{prefix}_matrix"
        yield matrix, dense
        yield f"{prefix}_dense", ((BATCH_SIZE, 12), *dense)
        yield f"{prefix}_conv", (IMAGES, *conv)
        yield f"{prefix}_conv_transpose", (IMAGES, *conv)


_SHAPES = {
    **dict(list_linear_cases()),
    **dict.fromkeys(
        [
            "capsule_lengths",
            "conjugate",
            "encode_pixels",
            "exp",
            "group_pixels",
            "inverse",
            "log",
            "mask_capsules",
            "norm",
            "normalize",
            "squash",
        ],
        (QUATERNIONS,),
    ),
    **dict.fromkeys(
        [
            "avg_pool",
            "from_blocks",
            "magnitude",
            "magnitude_max_pool",
            "max_pool",
            "quaternion_layer_norm",
            "quaternion_moments",
            "shared_moments",
            "to_blocks",
        ],
        (IMAGES,),
    ),
    "hamilton_product": (QUATERNIONS, (3, 4)),
    "geodesic_distance": (QUATERNIONS, (3, 4)),
    "slerp": (QUATERNIONS, (3, 4), (3,)),
    "to_rotation_matrix": (QUATERNIONS,),
    "from_rotation_matrix": ((BATCH_SIZE, 3, 3),),
    "orthonormalize_frame": ((BATCH_SIZE, 2, 3),),
    "rotate": (QUATERNIONS, (3, 3)),
    "integrate_angular_velocity": ((BATCH_SIZE, 5, 3),),
    **dict.fromkeys(["encode_vectors", "equivariant_moments", "invariant_readout"], (IMAGES,)),
    "equivariant_dense": (IMAGES, (2, 3, 5), (5,)),
    "equivariant_conv": (IMAGES, (2, 2, 2, 3, 5), (5,)),
    "equivariant_gate": (IMAGES, (6, 3), (3,)),
    "multiply_features": (IMAGES, IMAGES),
    "vector_readout": (IMAGES, (3, 5)),
    "rotation_readout": ((BATCH_SIZE, 12), (3, 2)),
    "mod_relu": (IMAGES, (3,)),
    "quadratic": (IMAGES, (6,)),
    "dynamic_routing": (QUATERNIONS, (3, 2, 5, 4)),
}
CASES = {name: Case(getattr(ops, name), shapes) for name, shapes in _SHAPES.items()} | {
    "conv": create_case(ops.conv, IMAGES, (3, 3, 6, 8), groups=2, dilation=2),
    "conv_transpose": create_case(ops.conv_transpose, IMAGES, (3, 3, 12, 8), strides=2),
    "max_pool overlapping": create_case(ops.max_pool, IMAGES, size=3, strides=2, padding=1),
    "dropout": create_case(apply_dropout, IMAGES, dropout=ops.dropout),
    "quaternion_dropout": create_case(apply_dropout, IMAGES, dropout=ops.quaternion_dropout),
    "margin_loss": create_case(ops.margin_loss, (BATCH_SIZE, 3), labels=LABELS),
    "standardize": create_case(
        lambda x, mean, variance: ops.standardize(x, mean, abs(variance)), IMAGES, (3, 4), (3,)
    ),
    "equivariant_standardize": create_case(
        lambda x, mean, variance, *weights: ops.equivariant_standardize(
            x, mean, abs(variance), *weights
        ),
        *(IMAGES, (3,), (2, 3), (2, 3), (3,)),
    ),
    "whiten": create_case(apply_whitening, IMAGES, (3, 4), (3, 4, 4), (3, 4, 4)),
    "attention_weights": create_case(
        ops.attention_weights, (BATCH_SIZE, 3, 8), (BATCH_SIZE, 5, 8), num_heads=2
    ),
    "multi_head_attention": create_case(
        ops.multi_head_attention,
        (BATCH_SIZE, 3, 8),
        *[(BATCH_SIZE, 5, 8)] * 2,
        num_heads=2,
        mask=jnp.tri(3, 5, dtype=bool),
        dropout_keys=jax.random.key(0),
        dropout_rate=0.25,
    ),
    "rms_norm": create_case(ops.rms_norm, IMAGES),
    "group_norm": create_case(ops.group_norm, IMAGES, num_groups=3),
    "gru_step": create_case(ops.gru_step, *[(BATCH_SIZE, 8)] * 2, (4, 2, 6), (4, 2, 6), (32,)),
    "quaternion_lstm_step": create_case(
        apply_lstm_step, *[(BATCH_SIZE, 8)] * 3, (4, 2, 8), (4, 2, 8), (32,)
    ),
}
