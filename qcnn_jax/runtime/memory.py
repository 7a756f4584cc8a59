"""Checks that work fits in memory. Otherwise the system kills the process, with no message."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from qcnn_jax.errors import UserError

# Float32 weights, two moments, the gradient, and the working copies of a step.
_BYTES_PER_PARAMETER = 24
_ADVICE = "Lower {}, data.image_size or model.width."


def get_device_memory() -> int:
    """Returns the bytes that each local device has. CPU devices share those of the machine."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()]) // jax.local_device_count()


def get_available_host_memory() -> int:
    """Returns the bytes that new processes can take, within the limits of the control groups."""
    process = psutil.Process()
    used_bytes = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            used_bytes += child.memory_info().rss
    cgroup_bytes = (max(0, limit - used_bytes) for limit in _read_cgroup_limits())
    return min([psutil.virtual_memory().available, *cgroup_bytes])


def check_model_fits_memory(parameter_count: int, description: str) -> None:
    """Raises `UserError` if a model cannot be trained on a device. `description` starts it."""
    required_bytes, available_bytes = parameter_count * _BYTES_PER_PARAMETER, get_device_memory()
    if required_bytes > available_bytes:
        raise UserError(
            f"{description} {parameter_count:,} parameters, which take "
            f"{required_bytes / 1e9:,.1f} GB to train. A device here has "
            f"{available_bytes / 1e9:,.1f} GB. Lower data.image_size or model.width."
        )


def check_batch_fits_memory(required_bytes: int, batch_size: int, setting: str) -> None:
    """Raises `UserError` if a device lacks `required_bytes`. `setting` names the batch size."""
    available_bytes = get_device_memory()
    if required_bytes > available_bytes:
        raise UserError(
            f"A batch of {batch_size:,} needs at least {required_bytes / 1e9:,.1f} GB on each "
            f"device, and one here has {available_bytes / 1e9:,.1f} GB. {_ADVICE.format(setting)}"
        )


def check_program_fits_memory(program: jax.stages.Compiled, batch_size: int, setting: str) -> None:
    """Runs `check_batch_fits_memory` on the compiler's memory analysis of `program`."""
    if usage := program.memory_analysis():
        required_bytes = (
            usage.argument_size_in_bytes
            + usage.output_size_in_bytes
            - usage.alias_size_in_bytes
            + usage.temp_size_in_bytes
        )
        check_batch_fits_memory(required_bytes, batch_size, setting)


@contextlib.contextmanager
def translate_oom_error(setting: str) -> Iterator[None]:
    """Turns a failed allocation into a `UserError`. `setting` names the batch size."""
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        markers = ("RESOURCE_EXHAUSTED", "Out of memory")
        if isinstance(error, MemoryError) or any(marker in str(error) for marker in markers):
            raise UserError(f"Out of memory. {_ADVICE.format(setting)}") from error
        raise


def _read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limits of the control groups of a container or a cluster job."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        for directory in (Path(group), *Path(group).parents):
            path = root / "sys/fs/cgroup" / controllers / directory.relative_to("/") / file_name
            if path.exists() and (text := path.read_text().strip()).isdecimal():
                yield int(text)
