"""Imports point one way, as in the package table of BUILD_NOTES.md."""

import ast
import subprocess
import sys

import pytest

from tests.tiny import ROOT

# Each package may import those of earlier layers.
LAYERS = [
    {"errors", "ops"},
    {"runtime", "nn", "porting"},
    {"config", "nnx"},
    {"data", "models", "runs"},
    {"reporting"},
    {"tasks"},
    {"training", "inference"},
    {"comparison"},
    {"cli"},
]
# The numerical core knows nothing of configs, files or processes.
CORE = {"ops", "nn", "nnx", "porting"}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "qcnn_jax" and name[1:])


@pytest.mark.parametrize(
    "package", sorted(p.stem for p in ROOT.glob("qcnn_jax/[a-z]*") if p.stem != "py")
)
def test_package_imports_follow_layering(package):
    paths = [*ROOT.glob(f"qcnn_jax/{package}.py"), *ROOT.glob(f"qcnn_jax/{package}/**/*.py")]
    imported = {name for path in paths for name in find_imported_packages(path)} - {package}
    (index,) = (index for index, layer in enumerate(LAYERS) if package in layer)
    assert imported <= set().union(*LAYERS[:index])
    assert package not in CORE or imported <= CORE


def test_training_does_not_import_nnx():
    code = "import sys, qcnn_jax; qcnn_jax.train; print('flax.nnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
