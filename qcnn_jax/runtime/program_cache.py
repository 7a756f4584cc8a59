"""Compiling each program once: in a process, and across processes through the user's cache.

An executable is stored under the hash of its lowered program. A program of this package also has
a source key, which refers to that entry, so a later run neither traces nor lowers it. JAX's own
persistent cache is a process-wide setting and needs the lowered program, so it is left alone.
"""

import collections
import contextlib
import copyreg
import hashlib
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

from qcnn_jax.runtime.cache_keys import describe_compiler, hash_values
from qcnn_jax.runtime.program_store import read_entry, write_entry

type _Executable = Compiled | Future[Compiled]
# Takes the program's key and the program.
type _Compiler = Callable[[str, Lowered], _Executable]

# Executables outlive changes to this package, so a change to their serialization must increment it.
_ENTRY_VERSION = 1
_MAX_MEMORY_ENTRIES = 128
# The program refers to a Python function by an index, so its text does not determine it.
_HOST_CALLBACK = re.compile(r"custom_call @\w*callback|stablehlo\.(send|recv)\b")

_memory_entries: collections.OrderedDict[str, Any] = collections.OrderedDict()
_memory_lock = threading.Lock()
_thread_state = threading.local()

# JAX 0.12 compares this singleton by identity. With an unpickled copy in their types, the outputs
# of a loaded executable could not be differentiated. So it is pickled by its name.
if _AUTO_LAYOUT := getattr(jax.core.ShapedArray((), np.dtype(np.float32)), "layout", None):
    copyreg.pickle(type(_AUTO_LAYOUT), repr)


def load_or_compute[T](name: str, source_key: str | None, compute: Callable[[], T]) -> T:
    """Returns the cached result of `compute`, which `name` and `source_key` must determine."""
    if source_key is None:
        return compute()
    key = hash_values(name, source_key)
    if (value := _load_value(key)) is None:
        value = compute()
        _store_value(key, value)
    return value


class CachedFunction:
    """A `jax.jit` or `jax.pmap` function whose executables come from the cache."""

    def __init__(
        self,
        name: str,
        source_key: str | None,
        function: Any,
        options: dict[str, Any] | None = None,
    ) -> None:
        """`name` must determine the compiler options of `function`, and with `source_key` its code.

        Without a `source_key`, each instance lowers the function to identify it. `options` are
        further compiler options, which must affect only speed: an uncached call omits them.
        """
        self._name = f"{name} {options}"
        self._options = options
        self._source_key = source_key
        self._function = function
        self._executables: dict[object, _Executable] = {}
        # A compiled pmap cannot take process-local arrays, and debugging needs the function itself.
        is_debugging = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
        self._is_cached = jax.process_count() == 1 and not is_debugging

    def __call__(self, *arguments: Any) -> Any:
        """Calls the function on arrays. It cannot be traced."""
        return (self.compile(*arguments) if self._is_cached else self._function)(*arguments)

    def lower(self, *arguments: Any) -> Lowered:
        """Traces and lowers the function, without the cache."""
        return self._function.lower(*arguments)

    def compile(self, *arguments: Any) -> Compiled:
        """Returns the executable for arrays with the shapes and types of `arguments`."""
        if not self._is_cached:
            return self.lower(*arguments).compile()
        executable = self._get_executable(arguments, self._compile_and_store)
        return executable.result() if isinstance(executable, Future) else executable

    def start_compiling(self, *arguments: Any) -> None:
        """Lets XLA work on another thread, so that a later `compile` or call waits less.

        Tracing stays in this thread, because JAX's configuration is thread-local.
        """

        def submit_compilation(key: str, lowered: Lowered) -> Future[Compiled]:
            executor = ThreadPoolExecutor(max_workers=1)
            future = executor.submit(self._compile_and_store, key, lowered)
            executor.shutdown(wait=False)
            return future

        if self._is_cached:
            self._get_executable(arguments, submit_compilation)

    def _compile_and_store(self, key: str, lowered: Lowered) -> Compiled:
        return _compile_and_store(key, lowered, self._options)

    def _get_executable(
        self, arguments: tuple[Any, ...], compile_program: _Compiler
    ) -> _Executable:
        leaves, structure = jax.tree.flatten(arguments)
        signature = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if signature not in self._executables:
            key = self._source_key and hash_values(self._name, self._source_key, signature)
            self._executables[signature] = self._find_executable(key, arguments, compile_program)
        return self._executables[signature]

    def _find_executable(
        self, reference_key: str | None, arguments: tuple[Any, ...], compile_program: _Compiler
    ) -> _Executable:
        program_key = reference_key and _load_value(reference_key)
        if program_key and (executable := _load_executable(program_key)):
            return executable
        lowered = self.lower(*arguments)
        if not (program_key := _hash_lowered_program(self._name, lowered)):
            return lowered.compile()
        if reference_key:
            _store_value(reference_key, program_key)
        return _load_executable(program_key) or compile_program(program_key, lowered)


def clear_memory_entries() -> None:
    """Forgets what this process has loaded or compiled, but keeps the files."""
    with _memory_lock:
        _memory_entries.clear()


def compile_lowered(name: str, lowered: Lowered, options: dict[str, Any] | None = None) -> Compiled:
    """Compiles with `options`, or loads the result. `name` must determine any other options."""
    if not (key := _hash_lowered_program(f"{name} {options}", lowered)):
        return lowered.compile(options)
    return _load_executable(key) or _compile_and_store(key, lowered, options)


def hash_computation(lowered: Lowered) -> str:
    """Hashes the text and the constants of a program."""
    digest = hashlib.sha256(lowered.as_text().encode())
    # JAX passes large constants as hidden arguments, whose values the text omits.
    constants: Any = lowered._lowering.const_args
    for constant in constants:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def _hash_lowered_program(name: str, lowered: Lowered) -> str | None:
    """Returns the key of a program, or None if it calls back into Python."""
    if _HOST_CALLBACK.search(lowered.as_text()):
        return None
    # The text omits unused arguments.
    interface = (lowered.args_info, lowered.out_info)
    computation = hash_computation(lowered)
    return hash_values(_ENTRY_VERSION, name, computation, interface, describe_compiler())


def _load_executable(key: str) -> Compiled | None:
    def deserialize(entry: Any) -> Compiled:
        (content, in_tree, out_tree), device_ids = entry
        devices = {device.id: device for device in jax.devices()}
        execution_devices = [devices[device_id] for device_id in device_ids]
        return deserialize_and_load(content, in_tree, out_tree, execution_devices=execution_devices)

    return _load_value(key, deserialize)


def _compile_and_store(
    key: str, lowered: Lowered, options: dict[str, Any] | None = None
) -> Compiled:
    _thread_state.has_jax_cache_hit = False
    executable = lowered.compile(options)
    _remember_value(key, executable)
    # An executable that JAX loaded from its own cache is serialized without its machine code.
    if not _thread_state.has_jax_cache_hit:
        with contextlib.suppress(Exception):  # Not every backend and program is serializable.
            devices = executable.runtime_executable().local_devices()  # type: ignore[union-attr]
            write_entry(key, (serialize(executable), [device.id for device in devices]))
    return executable


def _record_jax_cache_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread_state.has_jax_cache_hit = True


# Registered once, because JAX's list of listeners must not change while another thread compiles.
jax.monitoring.register_event_listener(_record_jax_cache_hit)


def _load_value(key: str, decode: Callable[[Any], Any] = lambda entry: entry) -> Any:
    """Returns the value of `key` from memory, or else its decoded entry from disk, or None."""
    value = _memory_entries.get(key)
    if value is None and (entry := read_entry(key)) is not None:
        with contextlib.suppress(Exception):  # It is compiled again, and replaced.
            value = decode(entry)
    if value is not None:
        _remember_value(key, value)
    return value


def _store_value(key: str, value: object) -> None:
    _remember_value(key, value)
    write_entry(key, value)


def _remember_value(key: str, value: object) -> None:
    with _memory_lock:
        _memory_entries[key] = value
        _memory_entries.move_to_end(key)
        if len(_memory_entries) > _MAX_MEMORY_ENTRIES:
            _memory_entries.popitem(last=False)
