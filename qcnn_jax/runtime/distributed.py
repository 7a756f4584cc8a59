"""Multi-process runs under `jax.distributed`. In a single process, nothing is communicated.

Every process must call the collective functions in the same order. Only the primary process,
process 0, accesses the run directory.
"""

import contextlib
import functools
import io
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from jax.experimental import multihost_utils

from qcnn_jax.errors import PeerDisconnectedError, UserError, format_error, get_choice
from qcnn_jax.runtime.console import log_info

# A launcher's environment variables for the process count, the rank and the rank on the node.
_CLUSTER_VARIABLES = {
    "slurm": ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
_BROADCAST_BLOCK_BYTES = 4096


def initialize_distributed(
    cluster: str | None = None,
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Connects to the other processes. Omitted arguments come from the launcher `cluster`."""
    if cluster:
        # JAX needs mpi4py to read these under Open MPI 5.
        world_size, rank, local_rank = _read_cluster_variables(cluster)
        num_processes = world_size if num_processes is None else num_processes
        process_id = rank if process_id is None else process_id
        if local_device_ids is None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            local_device_ids = [local_rank]
    elif not coordinator_address or num_processes is None or process_id is None:
        raise UserError(
            "Give --cluster, or all of --coordinator_address, --num_processes and --process_id."
        )
    if coordinator_address:
        _check_coordinator_address(coordinator_address, is_coordinator=process_id == 0)
    # The preemption service would consume SIGTERM, on which the training loop saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    log_info(f"Waiting for the other processes at {coordinator_address or 'the first node'}.")
    try:
        jax.distributed.initialize(
            coordinator_address,
            num_processes,
            process_id,
            local_device_ids,
            # Never None: automatic detection can query a cloud metadata server.
            cluster_detection_method="deactivate" if coordinator_address else cluster,
            # By default the coordinator listens on every interface.
            coordinator_bind_address=coordinator_address,
            shutdown_timeout_seconds=30,
        )
    except (ValueError, RuntimeError, KeyError, ImportError) as error:
        reason = f"{error} is not set." if isinstance(error, KeyError) else str(error)
        hint = "" if coordinator_address else " Give --coordinator_address=HOST:PORT of process 0."
        raise UserError(f"Cannot connect to the other processes: {reason}{hint}") from error


def _read_cluster_variables(cluster: str) -> list[int]:
    names = get_choice(_CLUSTER_VARIABLES, cluster, "cluster")
    for name in names:
        if not os.environ.get(name, "").isdecimal():
            raise UserError(
                f"--cluster={cluster} needs an integer in the environment variable {name}, got "
                f"{os.environ.get(name)!r}. Start the command with that launcher."
            )
    return [int(os.environ[name]) for name in names]


def _check_coordinator_address(address: str, *, is_coordinator: bool) -> None:
    """Raises `UserError` for an address on which JAX's service would crash or block."""
    match = re.fullmatch(r"\[?(?P<host>.+?)\]?:(?P<port>\d{1,5})", address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise UserError(f"--coordinator_address must be HOST:PORT, got {address!r}.")
    if is_coordinator:
        try:
            candidates = socket.getaddrinfo(match["host"], match["port"], type=socket.SOCK_STREAM)
            family, *_, socket_address = candidates[0]
            socket.create_server(socket_address, family=family).close()
        except OSError as error:
            raise UserError(f"Process 0 cannot listen at {address}: {error.strerror}") from error


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes the run directory."""
    return jax.process_index() == 0


def get_local_slice(count: int) -> slice:
    """Returns this process's slice of `count` examples, a multiple of the process count."""
    size = count // jax.process_count()
    return slice(jax.process_index() * size, (jax.process_index() + 1) * size)


def all_gather(values: Any) -> np.ndarray:
    """Stacks every process's `values` on a new first axis. Numbers are sent with 32 bits."""
    values = np.asarray(values)
    return values[None] if jax.process_count() == 1 else multihost_utils.process_allgather(values)


def all_reduce_max(value: Any) -> Any:
    """Returns the maximum of the scalar `value` over all processes."""
    return all_gather(value).max().item()


def _broadcast(value: Any, source_index: int) -> Any:
    is_source = jax.process_index() == source_index
    content = msgpack_serialize([value]) if is_source else b""
    # The length is sent as blocks and a remainder, because it may not fit in 32 bits.
    lengths = all_gather(divmod(len(content), _BROADCAST_BLOCK_BYTES))
    block_count, remainder = lengths[source_index].tolist()
    padded_content = content.ljust(_BROADCAST_BLOCK_BYTES * (block_count + 1), b"\0")
    words = np.frombuffer(padded_content, np.uint32)
    words = multihost_utils.broadcast_one_to_all(words, is_source=is_source)
    if is_source:
        return value
    return msgpack_restore(words.tobytes()[: _BROADCAST_BLOCK_BYTES * block_count + remainder])[0]


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """A barrier that raises any process's `UserError` or `OSError` in all, as a `UserError`."""
    if jax.process_count() == 1:
        yield
        return
    message = None
    try:
        yield
    except (UserError, OSError) as error:
        # Bytes, because msgpack rejects the surrogates of a path that is not UTF-8.
        message = format_error(error).encode(errors="backslashreplace")
    if failed_indices := np.flatnonzero(all_gather(message is not None)).tolist():
        first_message = _broadcast(message, failed_indices[0]).decode()
        if len(failed_indices) == jax.process_count():
            raise UserError(first_message)
        raise UserError(f"In process {failed_indices[0]}: {first_message}")


def run_on_primary_process[T](function: Callable[[], T]) -> T:
    """Calls `function` in process 0, and broadcasts its result: dicts, lists, scalars or arrays."""
    with propagate_errors():
        result: Any = function() if is_primary_process() else None
    return result if jax.process_count() == 1 else _broadcast(result, 0)


def check_same_across_processes(values: dict[str, Any]) -> None:
    """Raises `UserError` in every process unless all have the `values` of process 0."""
    local_reprs = {name: repr(value) for name, value in values.items()}
    primary_reprs = run_on_primary_process(lambda: local_reprs)
    with propagate_errors():
        for name, text in local_reprs.items():
            if text != primary_reprs.get(name):
                raise UserError(f"{name} is {text}, but {primary_reprs.get(name)} in process 0.")


@contextlib.contextmanager
def distributed_context() -> Iterator[None]:
    """Silences all processes except process 0, and raises `PeerDisconnectedError` if one exits."""
    if jax.process_count() == 1:
        yield
        return
    # Gloo logs connection messages to stdout. Redirect fd 1 to stderr so stdout contains only JSON.
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stderr(sys.stderr if is_primary_process() else io.StringIO()):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("(?i)gloo|nccl|UNAVAILABLE", str(error)):
            raise
        raise PeerDisconnectedError(
            "Lost the connection to another process, whose log may have the cause. The same "
            f"commands resume from the last checkpoint. ({str(error).splitlines()[0][:200]})"
        ) from error
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def on_primary_process[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`run_on_primary_process` as a decorator. Decorated functions must not call each other."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_on_primary_process(lambda: function(*args, **kwargs))

    return wrapper
