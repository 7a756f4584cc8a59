"""The program cache gives the right result in every state, and compiles only when it must."""

import errno
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.runtime import cache_keys, program_cache, program_store
from qcnn_jax.runtime.cache_keys import compute_source_key
from qcnn_jax.runtime.program_cache import CachedFunction
from tests.tiny import ROOT, record_compiler_events

INPUTS = np.arange(600, dtype=np.float32)
MIN_COMPILE_TIME = "jax_persistent_cache_min_compile_time_secs"
SCRIPT = """
import jax, numpy as np
from qcnn_jax.runtime.program_cache import CachedFunction, clear_memory_entries
for _ in range(5):
    for factor in (2, 3):
        clear_memory_entries()
        function = CachedFunction("scale", f"factor {factor}", jax.jit(lambda x: factor * x + 1))
        assert function(np.arange(3.0)).tolist() == [1, factor + 1, 2 * factor + 1]
"""


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty cache. JAX's own keeps none of these programs, however long they take to compile."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(MIN_COMPILE_TIME.upper(), "1e9")
    original = jax.config.values[MIN_COMPILE_TIME]
    jax.config.update(MIN_COMPILE_TIME, 1e9)
    yield program_store.get_store_directory()
    jax.config.update(MIN_COMPILE_TIME, original)


def run_afresh(factor=2.0, source_key="key"):
    """Runs and checks a program as a new process would. Counts (traces, compilations)."""
    program_cache.clear_memory_entries()
    traces = []

    def scale(x):
        traces.append(1)
        return factor * x + 1

    with record_compiler_events("backend_compile") as compilations:
        outputs = CachedFunction("scale", source_key, jax.jit(scale))(INPUTS)
    np.testing.assert_array_equal(outputs, factor * INPUTS + 1)
    return len(traces), len(compilations)


def test_source_key_skips_tracing_and_lowered_text_skips_compiling():
    assert run_afresh() == (1, 1)
    assert run_afresh() == (0, 0)
    assert run_afresh(source_key=None) == (1, 0)
    assert run_afresh(source_key="other") == (1, 0)
    assert run_afresh(factor=3.0, source_key=None) == (1, 1)


def test_constants_that_the_text_omits_are_in_the_key():
    factors = np.ones_like(INPUTS)
    assert run_afresh(factors, source_key=None) == (1, 1)
    assert run_afresh(factors.copy(), source_key=None) == (1, 0)
    assert run_afresh(np.where(INPUTS == 300, 2, factors), source_key=None) == (1, 1)


def test_program_with_a_callback_is_not_shared(store):
    for offset in (1, 2):

        def add_offset(x, offset=offset):
            return jax.pure_callback(lambda x: x + offset, x, x)

        assert CachedFunction("add", None, jax.jit(add_offset))(np.float32(1)) == 1 + offset
    assert not store.exists()


def test_shapes_and_types_select_the_executable():
    function = CachedFunction("double", "key", jax.jit(lambda x: 2 * x))
    for values in (INPUTS, INPUTS[:5], INPUTS.astype(np.int32)):
        function.start_compiling(values)
        np.testing.assert_array_equal(function(values), 2 * values, strict=True)


@pytest.mark.parametrize("transform", [jax.jit, jax.pmap])
def test_loaded_entries_have_the_types_of_new_ones(transform):
    """JAX compares parts of a type by identity, and cannot differentiate if one is a copy."""
    results = []
    for _ in range(2):
        program_cache.clear_memory_entries()
        outputs = CachedFunction("sin", "key", transform(lambda x: jnp.sin(x)))(INPUTS[None])
        abstract = program_cache.load_or_compute(
            "abstract", "key", lambda: jax.eval_shape(jnp.sin, INPUTS)
        )
        results.append((jax.typeof(outputs), jax.typeof(abstract)))
        jax.eval_shape(jax.grad(lambda x: jnp.square(x).sum()), outputs)
    assert results[0] == results[1]


def test_corrupt_entries_are_replaced(store):
    run_afresh()
    random = np.random.RandomState(0)
    for path in list(store.iterdir()):
        content = path.read_bytes()
        variants = [b"", content[:20], content[:-1], content + b"\0"]
        for index in (0, 32, *random.randint(len(content), size=3)):
            variants.append(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        for variant in variants:
            path.write_bytes(variant)
            assert run_afresh()[0] == 1
            assert run_afresh() == (0, 0)


def test_entry_under_another_name_is_ignored(store):
    program_store.write_entry("a" * 64, "value")
    (store / ("a" * 64)).rename(store / ("b" * 64))
    assert program_store.read_entry("b" * 64) is None


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("target", ["tempfile.mkstemp", "os.replace"])
def test_unwritable_cache_is_still_read(store, monkeypatch, target, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    run_afresh()
    entries = set(store.iterdir())
    monkeypatch.setattr(target, raise_error)
    monkeypatch.setattr(os, "utime", raise_error)
    assert run_afresh() == (0, 0)
    assert run_afresh(3.0, "other") == run_afresh(3.0, "other") == (1, 1)
    assert set(store.iterdir()) == entries


def test_file_in_place_of_the_directory(store):
    store.parent.write_text("")
    assert run_afresh() == run_afresh() == (1, 1)


def test_only_private_entries_are_loaded(store, monkeypatch):
    run_afresh()
    assert store.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in store.iterdir()} == {0o600}
    for path in store.iterdir():
        path.chmod(0o620)
    assert run_afresh() == (1, 1)
    store.chmod(0o777)
    assert run_afresh() == (1, 1)
    store.chmod(0o700)
    assert run_afresh() == (0, 0)
    monkeypatch.setattr(os, "geteuid", lambda: store.stat().st_uid + 1)
    assert run_afresh() == (1, 1)


def test_least_recently_used_entries_are_evicted(store, monkeypatch):
    keys = [digit * 64 for digit in "012"]
    for age, key in enumerate(keys[:2]):
        program_store.write_entry(key, "value")
        os.utime(store / key, (age, age))
    (store / "notes.txt").write_text("not an entry")
    monkeypatch.setattr(program_store, "MAX_STORE_BYTES", 2 * (store / keys[0]).stat().st_size)
    assert program_store.read_entry(keys[0]) == "value"
    program_store.write_entry(keys[2], "value")
    assert {path.name for path in store.iterdir()} == {keys[0], keys[2], "notes.txt"}


def test_jax_option_disables_the_files(store):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        program_store.write_entry("a" * 64, "value")
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not store.exists()


def test_executable_from_the_cache_of_jax_is_not_stored(store):
    """It would be serialized without its machine code, and fail in a later run."""
    jax.config.update(MIN_COMPILE_TIME, 0)
    jax.jit(lambda x: jnp.tanh(x) * 7)(INPUTS)
    for _ in range(2):
        program_cache.clear_memory_entries()
        outputs = CachedFunction("tanh", None, jax.jit(lambda x: jnp.tanh(x) * 7))(INPUTS)
        np.testing.assert_allclose(outputs, np.tanh(INPUTS) * 7, rtol=1e-5)
    assert not store.exists()


def test_concurrent_processes_share_a_cache(store):
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen(command, cwd=ROOT, env=environment) for _ in range(2)]
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    assert len(list(store.iterdir())) == 4


@pytest.fixture
def source_file(tmp_path):
    """The only file of a package that was installed before the process started."""
    path = tmp_path / "package" / "module.py"
    path.parent.mkdir()
    path.write_text("a = 1")
    # Not through `monkeypatch`, which disables source keys.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_keys, "_PACKAGE_DIRECTORY", path.parent)
        patch.setattr("psutil.Process.create_time", lambda _: time.time() + 60)
        yield path


def test_source_key_covers_the_source_and_the_environment(source_file):
    keys = [compute_source_key("a"), compute_source_key("b")]
    assert compute_source_key("a") == keys[0]
    with jax.default_matmul_precision("bfloat16"):
        keys.append(compute_source_key("a"))
    source_file.write_text("a = 2")
    cache_keys._hash_files.cache_clear()
    keys.append(compute_source_key("a"))
    with pytest.MonkeyPatch.context() as patch:
        for target, value in [
            ("optax.__version__", "0"),
            ("qcnn_jax.runtime.cache_keys.describe_cpu", lambda: ["another"]),
            ("jax.devices", lambda: []),
            ("os.environ", {"XLA_FLAGS": "--xla_cpu_enable_fast_math"}),
        ]:
            patch.setattr(target, value)
            keys.append(compute_source_key("a"))
    assert len(set(keys) - {None}) == 8


def test_source_edited_after_the_process_started_has_no_key(source_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psutil.Process.create_time", lambda _: source_file.stat().st_ctime - 1)
        assert compute_source_key("a") is None
