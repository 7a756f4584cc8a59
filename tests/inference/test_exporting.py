import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import qcnn_jax
from qcnn_jax.cli import main

CALLER = """
import sys
sys.modules["qcnn_jax"] = sys.modules["flax"] = None
import json, pathlib, jax, numpy
model = jax.export.deserialize(bytearray(pathlib.Path("model.jax").read_bytes()))
print(json.dumps([model.call(numpy.load("images.npy")[:n]).tolist() for n in (1, 7, 67)]))
"""


def test_export_matches_load_without_importing_package(finished_run, tmp_path, capsys):
    command = ["export", f"--workdir={finished_run}", f"--output={tmp_path}/model.jax"]
    assert main(command) == main(command) == 0
    description, model = (
        json.loads(capsys.readouterr().out.splitlines()[0]),
        qcnn_jax.load(finished_run),
    )
    assert description["input_shape"] == ["batch", 20, 20, 3]
    assert description["class_names"] == list(model.class_names)

    images = np.random.default_rng(0).integers(256, size=(67, 20, 20, 3), dtype=np.uint8)
    np.save(tmp_path / "images.npy", images)
    printed = subprocess.check_output([sys.executable, "-c", CALLER], cwd=tmp_path, timeout=120)
    expected = model(images)
    for scores, count in zip(json.loads(printed), (1, 7, 67), strict=True):
        np.testing.assert_allclose(scores, expected[:count], atol=1e-5)


def serialize_foreign_export():
    def predict(images):
        return images.mean((1, 2))

    images = jax.ShapeDtypeStruct((1, 20, 20, 3), "uint8")
    return bytes(jax.export.export(jax.jit(predict))(images).serialize())


@pytest.mark.parametrize("create_content", [lambda: b"notes", serialize_foreign_export])
def test_export_never_overwrites_other_files(finished_run, tmp_path, create_content):
    path, content = tmp_path / "model.jax", create_content()
    path.write_bytes(content)
    with pytest.raises(qcnn_jax.UserError, match="not an earlier export"):
        qcnn_jax.export(finished_run, path)
    assert path.read_bytes() == content
