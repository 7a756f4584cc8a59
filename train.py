"""`python train.py ...` is `qcnn train ...`. With no flags it runs the offline demo."""

import sys

from qcnn_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
