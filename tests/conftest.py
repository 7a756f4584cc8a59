import os
import shutil
import socket
from unittest import mock

# Cloud libraries under TFDS and Orbax otherwise probe a metadata address.
os.environ["NO_GCE_CHECK"] = "true"
# The tests' processes share any GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def _isolate_caches(tmp_path_factory):
    """Keeps the tests, and the commands that they start, out of the user's caches."""
    root = tmp_path_factory.mktemp("caches")
    os.environ["TFDS_DATA_DIR"] = str(root / "tfds")
    os.environ["XDG_CACHE_HOME"] = str(root)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The workers share their compiled training programs, and nothing else.
        shared_directory = tmp_path_factory.getbasetemp().parent / "programs"
        shared_directory.mkdir(mode=0o700, exist_ok=True)
        (root / "qcnn-jax").mkdir()
        (root / "qcnn-jax/programs").symlink_to(shared_directory)
    # Many tests compile the same tiny model.
    for name, value in {
        "jax_compilation_cache_dir": str(root / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture
def monkeypatch(monkeypatch):
    """A source key cannot see patched code, so after a patch, programs are lowered again."""
    from qcnn_jax.runtime import cache_keys

    def disable_source_keys(patch, original_setattr=monkeypatch.setattr):
        def apply_patch(target, *args, **kwargs):
            if target is not os.environ:
                original_setattr(cache_keys, "_hash_source", lambda: None)
            patch(target, *args, **kwargs)

        return apply_patch

    monkeypatch.setattr = disable_source_keys(monkeypatch.setattr)
    monkeypatch.setitem = disable_source_keys(monkeypatch.setitem)
    return monkeypatch


@pytest.fixture(autouse=True)
def _allow_only_loopback():
    """Fails a test that resolves another host, as an unintended download would."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"A test tried to reach {host}.")
        return resolve(host, *args, **kwargs)

    with mock.patch.object(socket, "getaddrinfo", resolve_loopback):
        yield


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The directory of an uninterrupted run of the tiny config. Tests must not change it."""
    import qcnn_jax
    from tests.tiny import create_tiny_config

    workdir = tmp_path_factory.mktemp("finished")
    qcnn_jax.train(create_tiny_config(), workdir)
    return workdir


@pytest.fixture
def run_copy(finished_run, tmp_path):
    """That run, copied to a directory that the test may change."""
    return shutil.copytree(finished_run, tmp_path / "copy")
