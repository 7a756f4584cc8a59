"""A corrupt file of a run gives the saved values or a `UserError`."""

import json
import random

import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.errors import UserError
from qcnn_jax.runs.checkpoints import Checkpoints
from qcnn_jax.runs.metrics import read_metrics
from qcnn_jax.runtime.files import read_arrays
from tests.corruption import generate_mutations
from tests.tiny import read_metric_lines


def count_rejections(path, mutation_count, check):
    """Runs `check` on the original file, which must pass, and then on each mutation of it."""
    original, rejection_count = path.read_bytes(), 0
    check()
    for content in generate_mutations(original, mutation_count):
        path.write_bytes(content)
        try:
            check()
        except UserError:
            rejection_count += 1
    path.write_bytes(original)
    return rejection_count


@pytest.mark.parametrize("name", ["run.json", "config.json"])
def test_corrupt_json_file_is_rejected_or_predicts_identically(run_copy, name):
    image_shape = json.loads((run_copy / "run.json").read_bytes())["data"]["image_shape"]
    images = np.random.default_rng(0).integers(256, size=(2, *image_shape), dtype=np.uint8)
    expected = qcnn_jax.load(run_copy)(images)

    def check():
        np.testing.assert_array_equal(qcnn_jax.load(run_copy)(images), expected)

    assert count_rejections(run_copy / name, 100, check) >= 80


def test_corrupt_digest_file_is_rejected_or_unchanged(run_copy):
    path = run_copy / "seen.npz"
    with np.load(path) as arrays:
        expected = [arrays["before"], arrays["after"]]

    def check():
        np.testing.assert_equal(read_arrays(path, "before", "after"), expected)

    assert count_rejections(path, 100, check) >= 50


def test_interrupted_metrics_write_loses_only_affected_lines(run_copy):
    path = run_copy / "metrics.jsonl"
    original, records = path.read_bytes(), read_metric_lines(run_copy)
    records_by_line = dict(zip(original.splitlines(), records, strict=True))
    assert read_metrics(path) == records
    generator, loss_count = random.Random(0), 0
    for _ in range(100):
        # A crash truncates the file, or leaves a block of it zeroed.
        start, length = generator.randrange(len(original)), generator.randint(1, 200)
        tail = generator.choice([b"", bytes(length) + original[start + length :]])
        path.write_bytes(original[:start] + tail)
        lines = path.read_bytes().split(b"\n")[:-1]
        expected = [records_by_line[line] for line in lines if line in records_by_line]
        assert read_metrics(path) == expected
        loss_count += len(expected) < len(records)
    assert loss_count == 100


def test_corrupt_checkpoint_file_is_rejected_or_unchanged(run_copy):
    checkpoints = Checkpoints(run_copy / "checkpoints")
    expected = checkpoints.load_variables(21), checkpoints.load_counters(21)

    def check():
        actual = checkpoints.load_variables(21), checkpoints.load_counters(21)
        np.testing.assert_equal(actual, expected)

    paths = sorted((run_copy / "checkpoints/21").rglob("*"))
    files = [path for path in paths if path.is_file() and path.stat().st_size]
    assert sum(count_rejections(path, 6, check) for path in files) > 10
