"""Pure functions on channels-last arrays. A quaternion is four adjacent channels (r, i, j, k)."""

from qcnn_jax.ops.activations import magnitude, mod_relu, quadratic
from qcnn_jax.ops.algebras import GREY_AXIS, HAMILTON, PHM, ROTATION
from qcnn_jax.ops.capsules import (
    capsule_lengths,
    dynamic_routing,
    margin_loss,
    mask_capsules,
    squash,
)
from qcnn_jax.ops.convolution import conv, conv_transpose
from qcnn_jax.ops.normalization import (
    quaternion_layer_norm,
    quaternion_moments,
    shared_moments,
    standardize,
    whiten,
)
from qcnn_jax.ops.pixels import encode_pixels, group_pixels
from qcnn_jax.ops.pooling import avg_pool, magnitude_max_pool, max_pool
from qcnn_jax.ops.products import Product
from qcnn_jax.ops.quaternions import (
    conjugate,
    exp,
    from_blocks,
    hamilton_product,
    inverse,
    log,
    norm,
    normalize,
    rotate,
    to_blocks,
)
from qcnn_jax.ops.recurrent import quaternion_lstm_step
from qcnn_jax.ops.stochastic import dropout, example_keys, quaternion_dropout

block_matrix = HAMILTON.matrix
quaternion_dense = HAMILTON.dense
quaternion_conv = HAMILTON.conv
quaternion_conv_transpose = HAMILTON.conv_transpose

grey_axis_matrix = GREY_AXIS.matrix
grey_axis_dense = GREY_AXIS.dense
grey_axis_conv = GREY_AXIS.conv
grey_axis_conv_transpose = GREY_AXIS.conv_transpose

rotation_matrix = ROTATION.matrix
rotation_dense = ROTATION.dense
rotation_conv = ROTATION.conv
rotation_conv_transpose = ROTATION.conv_transpose

phm_matrix = PHM.matrix
phm_dense = PHM.dense
phm_conv = PHM.conv
phm_conv_transpose = PHM.conv_transpose

__all__ = [
    "GREY_AXIS",
    "HAMILTON",
    "PHM",
    "ROTATION",
    "Product",
    "avg_pool",
    "block_matrix",
    "capsule_lengths",
    "conjugate",
    "conv",
    "conv_transpose",
    "dropout",
    "dynamic_routing",
    "encode_pixels",
    "example_keys",
    "exp",
    "from_blocks",
    "grey_axis_conv",
    "grey_axis_conv_transpose",
    "grey_axis_dense",
    "grey_axis_matrix",
    "group_pixels",
    "hamilton_product",
    "inverse",
    "log",
    "magnitude",
    "magnitude_max_pool",
    "margin_loss",
    "mask_capsules",
    "max_pool",
    "mod_relu",
    "norm",
    "normalize",
    "phm_conv",
    "phm_conv_transpose",
    "phm_dense",
    "phm_matrix",
    "quadratic",
    "quaternion_conv",
    "quaternion_conv_transpose",
    "quaternion_dense",
    "quaternion_dropout",
    "quaternion_layer_norm",
    "quaternion_lstm_step",
    "quaternion_moments",
    "rotate",
    "rotation_conv",
    "rotation_conv_transpose",
    "rotation_dense",
    "rotation_matrix",
    "shared_moments",
    "squash",
    "standardize",
    "to_blocks",
    "whiten",
]
