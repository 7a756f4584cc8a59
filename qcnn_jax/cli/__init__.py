"""The `qcnn` command: absl flags in, library calls out."""

from qcnn_jax.cli.main import main

__all__ = ["main"]
