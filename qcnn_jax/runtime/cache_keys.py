"""The keys of the program cache: hashes of all that a traced or a compiled program depends on."""

import functools
import hashlib
import math
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import flax
import jax
import jaxlib
import numpy as np
import optax
import psutil
import scipy

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_COMPILER_VARIABLES = (
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "NVIDIA_TF32_OVERRIDE",
    "NPROC",
    "PJRT_NPROC",
)
_COMPILER_PACKAGES = re.compile(r"(jax|nvidia|libtpu).*\.dist-info")
_CPU_FIELDS = re.compile(r"(?m)^(?:flags|Features|vendor_id|cpu family|model|CPU part)\b.*")
# These say where JAX's own cache is and what it keeps. They change no program.
_JAX_CACHE_OPTIONS = ("jax_compilation_cache_", "jax_persistent_cache_min_")


def hash_values(*values: object) -> str:
    """Returns the SHA-256 of `values`, each of which must have a complete `repr`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def compute_source_key(*settings: object, code: Iterable[object] = ()) -> str | None:
    """Returns a key for what this package traces from `settings`, which needs no tracing.

    The result is None if the source on disk does not determine the program: a function or class
    in `code` is defined outside the package, or a file has changed since the process started.
    """
    modules = (getattr(entry, "func", entry).__module__ for entry in code)
    if not all(module.startswith("qcnn_jax.") for module in modules):
        return None
    if not (source_hash := _hash_source()):
        return None
    versions = [sys.version, *(library.__version__ for library in (flax, optax, np, scipy))]
    return hash_values(source_hash, versions, flax.config, describe_compiler(), settings)


def describe_compiler() -> list[object]:
    """Returns all that an executable depends on, besides its lowered program."""
    options = jax.config.values.items()
    return [
        _describe_installation(),
        describe_cpu(),
        # XLA partitions its CPU kernels by the number of cores.
        getattr(os, "process_cpu_count", os.cpu_count)(),
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
        sorted((name, value) for name, value in options if not name.startswith(_JAX_CACHE_OPTIONS)),
        jax.sharding.get_abstract_mesh(),
        [(x.id, x.process_index, x.device_kind, x.client.platform_version) for x in jax.devices()],
    ]


@functools.cache
def describe_cpu() -> list[str]:
    """Returns the processor's model and instruction sets."""
    try:
        return sorted(set(_CPU_FIELDS.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        # Machines that share a home directory may have different instruction sets.
        return [platform.machine(), platform.node()]


@functools.cache
def _describe_installation() -> list[str]:
    """Returns the versions of JAX, and of the device plugins and CUDA libraries beside it."""
    names = os.listdir(Path(jaxlib.__file__).parents[1])
    packages = sorted(filter(_COMPILER_PACKAGES.fullmatch, names))
    return [jax.__version__, jaxlib.__version__, platform.platform(), *packages]


def _hash_source() -> str | None:
    """Hashes the package's files, unless one may differ from the code that was imported."""
    paths = tuple(sorted(_PACKAGE_DIRECTORY.rglob("*.py")))
    try:
        source_hash = _hash_files(paths)
        # Checked on every call, because a notebook can reload an edited module.
        change_time = max((path.stat().st_ctime for path in paths), default=math.inf)
    except OSError:
        return None
    return source_hash if change_time < psutil.Process().create_time() else None


@functools.cache
def _hash_files(paths: tuple[Path, ...]) -> str:
    return hash_values([hashlib.sha256(path.read_bytes()).digest() for path in paths])
