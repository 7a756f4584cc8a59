"""Flax Linen modules over `qcnn_jax.ops`."""

from qcnn_jax.nn import algebras, initializers
from qcnn_jax.nn.activations import ConvQuadratic, DenseQuadratic, Magnitude, ModReLU
from qcnn_jax.nn.algebras import Algebra
from qcnn_jax.nn.attention import Attention, QuaternionAttention
from qcnn_jax.nn.capsules import CapsuleDecoder, PrimaryCapsules, RoutedCapsules
from qcnn_jax.nn.equivariant import (
    EquivariantBatchNorm,
    EquivariantConv,
    EquivariantDense,
    EquivariantGate,
    HamiltonProduct,
    InvariantReadout,
    RotationReadout,
    VectorReadout,
)
from qcnn_jax.nn.linear import (
    Conv,
    ConvTranspose,
    Dense,
    GreyAxisConv,
    GreyAxisConvTranspose,
    GreyAxisDense,
    PHMConv,
    PHMConvTranspose,
    PHMDense,
    QuaternionConv,
    QuaternionConvTranspose,
    QuaternionDense,
    RotationConv,
    RotationConvTranspose,
    RotationDense,
)
from qcnn_jax.nn.normalization import (
    BatchNorm,
    GroupNorm,
    QuaternionBatchNorm,
    QuaternionGroupNorm,
    QuaternionLayerNorm,
    QuaternionRMSNorm,
    RMSNorm,
)
from qcnn_jax.nn.pooling import MagnitudeMaxPool
from qcnn_jax.nn.recurrent import GRUCell, QuaternionGRUCell, QuaternionLSTMCell
from qcnn_jax.nn.stochastic import QuaternionDropout

__all__ = [
    "Algebra",
    "Attention",
    "BatchNorm",
    "CapsuleDecoder",
    "Conv",
    "ConvQuadratic",
    "ConvTranspose",
    "Dense",
    "DenseQuadratic",
    "EquivariantBatchNorm",
    "EquivariantConv",
    "EquivariantDense",
    "EquivariantGate",
    "GRUCell",
    "GreyAxisConv",
    "GreyAxisConvTranspose",
    "GreyAxisDense",
    "GroupNorm",
    "HamiltonProduct",
    "InvariantReadout",
    "Magnitude",
    "MagnitudeMaxPool",
    "ModReLU",
    "PHMConv",
    "PHMConvTranspose",
    "PHMDense",
    "PrimaryCapsules",
    "QuaternionAttention",
    "QuaternionBatchNorm",
    "QuaternionConv",
    "QuaternionConvTranspose",
    "QuaternionDense",
    "QuaternionDropout",
    "QuaternionGRUCell",
    "QuaternionGroupNorm",
    "QuaternionLSTMCell",
    "QuaternionLayerNorm",
    "QuaternionRMSNorm",
    "RMSNorm",
    "RotationConv",
    "RotationConvTranspose",
    "RotationDense",
    "RotationReadout",
    "RoutedCapsules",
    "VectorReadout",
    "algebras",
    "initializers",
]
