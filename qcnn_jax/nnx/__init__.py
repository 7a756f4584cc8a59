"""Flax NNX modules over `qcnn_jax.ops`, with the variables of their forms in `qcnn_jax.nn`."""

from qcnn_jax.nnx.equivariant import (
    EquivariantBatchNorm,
    EquivariantConv,
    EquivariantGate,
    EquivariantLinear,
    HamiltonProduct,
    InvariantReadout,
    RotationReadout,
    VectorReadout,
)
from qcnn_jax.nnx.linear import (
    Conv,
    ConvTranspose,
    Linear,
    QuaternionConv,
    QuaternionConvTranspose,
    QuaternionLinear,
)
from qcnn_jax.nnx.normalization import (
    GroupNorm,
    QuaternionBatchNorm,
    QuaternionGroupNorm,
    QuaternionLayerNorm,
    QuaternionRMSNorm,
    RMSNorm,
)

__all__ = [
    "Conv",
    "ConvTranspose",
    "EquivariantBatchNorm",
    "EquivariantConv",
    "EquivariantGate",
    "EquivariantLinear",
    "GroupNorm",
    "HamiltonProduct",
    "InvariantReadout",
    "Linear",
    "QuaternionBatchNorm",
    "QuaternionConv",
    "QuaternionConvTranspose",
    "QuaternionGroupNorm",
    "QuaternionLayerNorm",
    "QuaternionLinear",
    "QuaternionRMSNorm",
    "RMSNorm",
    "RotationReadout",
    "VectorReadout",
]
