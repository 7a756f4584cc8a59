import doctest
import inspect
import re

import jax
import pytest

import qcnn_jax
from benchmarks import pages
from qcnn_jax.config import (
    base_config,
    defaults,
    flatten_config,
    list_presets,
    presets,
    validate_config,
)
from qcnn_jax.data import DataSpec
from qcnn_jax.models import layer_factory
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training.settings import describe_readers
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Blocks marked `py` need the reader's own files.
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code):
    names = {"__name__": __name__}
    exec(code, names)
    if "get_config" in names:
        assert validate_config(names["get_config"]()).augment.shift == 2
    for name in names.keys() & {"Net", "AnyAlgebraNet"}:
        model = TaskModel(base_config(), DataSpec((20, 20, 3), tuple("abcdefg")), names[name])
        scores = jax.eval_shape(model.predict, model.abstract_variables, model.abstract_inputs)
        assert scores.shape == (1, 7)


def test_every_preset_is_documented():
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert [name for name in list_presets() if f"`{name}`" not in page] == []


def test_settings_page_states_which_runs_read_each_key():
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"(?m)^\| `([\w.]+)` \|.*\| (.*) \|$", page))
    assert documented == {key: describe_readers(key) for key in flatten_config(base_config())}


def iterate_exports():
    for module in (qcnn_jax, qcnn_jax.ops, qcnn_jax.nn, qcnn_jax.models, qcnn_jax.tasks):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
                yield pytest.param(name, value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize(("name", "value"), list(iterate_exports()))
def test_exported_name_is_documented(name, value):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert re.search(rf"`[\w.]*\b{name}\b", manual)
    assert value.__doc__
    if not inspect.isclass(value):
        assert "Returns:" in value.__doc__
        parameters = inspect.signature(value).parameters
        assert [name for name in parameters if f" {name}:" not in value.__doc__] == []


@pytest.mark.parametrize("module", [defaults, presets, layer_factory], ids=lambda x: x.__name__)
def test_docstring_examples_run(module):
    failure_count, example_count = doctest.testmod(module)
    assert failure_count == 0 < example_count


def test_generated_tables_match_results():
    for path, text in pages.build_pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run python -m benchmarks.pages"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "BUILD_NOTES.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / (name or page.name)).read_text(encoding="utf-8")
        headings = re.findall(r"(?m)^#+ (.*)", target.lower())
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert anchor in ["", *anchors], f"{name}#{anchor}"
