"""The flags of multi-process training."""

import re
from typing import Any

from absl import flags

from qcnn_jax.errors import UserError

_FLAG_NAMES = ("cluster", "coordinator_address", "num_processes", "process_id", "local_device_ids")


def define_distributed_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags that make this process one of several."""
    flags.DEFINE_enum(
        "cluster",
        None,
        ["slurm", "ompi"],
        "Reads the values of the next four flags from this launcher's environment.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "coordinator_address",
        None,
        "Sets the HOST:PORT at which process 0 listens for the other processes.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "num_processes",
        None,
        "Sets the number of processes that train together.",
        lower_bound=1,
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "process_id",
        None,
        "Sets the index of this process, from 0.",
        lower_bound=0,
        flag_values=flag_values,
    )
    flags.DEFINE_list(
        "local_device_ids",
        None,
        "Restricts this process to these GPUs of its machine, such as 0 or 2,3.",
        flag_values=flag_values,
    )


def get_distributed_options(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the flags that were given, as keyword arguments of `initialize_distributed`."""
    options: dict[str, Any] = {
        name: flag_values[name].value for name in _FLAG_NAMES if flag_values[name].present
    }
    if "local_device_ids" in options:
        options["local_device_ids"] = _parse_device_ids(options["local_device_ids"])
    return options


def _parse_device_ids(items: list[str]) -> list[int]:
    device_ids = [int(item) for item in items if re.fullmatch("[0-9]{1,9}", item)]
    if not items or len(set(device_ids)) != len(items):
        raise UserError(
            "--local_device_ids must be distinct non-negative integers, such as 0 or 2,3. "
            f"Got {','.join(items)!r}."
        )
    return device_ids
