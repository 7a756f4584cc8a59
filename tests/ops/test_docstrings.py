"""The exported API of ops, nn and porting is documented, and its examples run."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax import nn, ops, porting
from tests.tiny import ROOT

EXPORTS = {
    f"{module.__name__.removeprefix('qcnn_jax.')}.{name}": getattr(module, name)
    for module in (ops, nn, nn.algebras, nn.initializers, porting)
    for name in module.__all__
}
CALLABLES = {name: value for name, value in EXPORTS.items() if callable(value)}


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_matches_the_signature_and_its_examples_run(name):
    value = CALLABLES[name]
    docstring = inspect.getdoc(value)
    if not inspect.isclass(value):
        arguments, _ = docstring.split("\nReturns:\n")
        documented = re.findall(r"(?m)^    (\w+): ", arguments)
        assert documented == list(inspect.signature(value).parameters)
    namespace = {"jax": jax, "jnp": jnp, "np": np, "nn": nn, "ops": ops, "porting": porting}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(value, name, module=False, globs=namespace):
        assert not runner.run(test).failed


def test_markdown_pages_name_every_export():
    pages = ("layers", "capsules", "quadratic", "porting", "equivariance")
    text = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in pages)
    assert [n for n in EXPORTS if not re.search(rf"[`.]{n.split('.')[-1]}\b", text)] == []
