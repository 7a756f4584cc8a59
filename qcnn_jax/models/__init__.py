"""The built-in models, and the types that a custom model uses."""

from qcnn_jax.models.layer_factory import LayerFactory
from qcnn_jax.models.outputs import CapsuleOutput, LogitsWithAuxiliary, OutputSpec

__all__ = ["CapsuleOutput", "LayerFactory", "LogitsWithAuxiliary", "OutputSpec"]
