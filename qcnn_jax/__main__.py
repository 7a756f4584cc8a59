"""`python -m qcnn_jax` is the `qcnn` command."""

import sys

from qcnn_jax.cli import main

sys.exit(main())
