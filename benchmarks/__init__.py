"""Benchmarks. `python -m benchmarks` compares qcnn-jax with PyTorch."""
