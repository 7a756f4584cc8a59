"""Every preset keeps the structure and the numbers of release commit 8e50b24."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.references import relative_error
from tests.released.snapshots import compute_numbers, create_experiment, describe_structure

SNAPSHOT_PATHS = sorted(Path(__file__).with_name("presets").glob("*.json"))


@pytest.fixture(params=SNAPSHOT_PATHS, ids=lambda path: path.stem)
def snapshot(request):
    return json.loads(request.param.read_bytes())


def test_variables_and_optimizer_leaves_match_release(snapshot, tmp_path):
    actual = describe_structure(create_experiment(snapshot["preset"], tmp_path))
    assert actual["variables"] == snapshot["variables"]
    assert actual["optimizer"] == snapshot["optimizer"]


def test_outputs_and_first_losses_match_release(snapshot, tmp_path):
    actual = compute_numbers(create_experiment(snapshot["preset"], tmp_path, width_factor=0.125))
    assert relative_error(np.array(actual["outputs"]), snapshot["outputs"]) < 1e-4
    assert actual["losses"][0] == pytest.approx(snapshot["losses"][0], rel=1e-4)
    # Adam and Muon normalize each update, which amplifies the rounding of small gradients.
    assert actual["losses"] == pytest.approx(snapshot["losses"], rel=1e-2)
    norms = np.array(actual["optimizer_norms"])
    assert relative_error(norms, snapshot["optimizer_norms"]) < 1e-2
