"""The entry point: selects a subcommand, parses its flags and reports errors."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import qcnn_jax
from qcnn_jax.cli.commands import SUBCOMMANDS, Subcommand
from qcnn_jax.cli.process_setup import configure_process
from qcnn_jax.cli.streams import STDOUT_NAME, guard_standard_streams
from qcnn_jax.errors import PeerDisconnectedError, UserError, format_error, get_choice
from qcnn_jax.runtime.files import get_cache_directory

_HELP_FLAGS = {"-h", "--help"}
# A shell reports 128 plus the number of the signal that ended a process.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `qcnn SUBCOMMAND FLAGS...` and returns the exit status."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with guard_standard_streams():
        try:
            if name in _HELP_FLAGS:
                print(_format_usage())
            elif name == "--version":
                print(qcnn_jax.__version__)
            else:
                _run_subcommand(name, get_choice(SUBCOMMANDS, name, "subcommand"), arguments)
            sys.stdout.flush()
        except (UserError, flags.Error, OSError) as error:
            if isinstance(error, BrokenPipeError) and error.filename == STDOUT_NAME:
                return _SIGPIPE_STATUS
            print(f"qcnn: {_format_message(error)}", file=sys.stderr, flush=True)
            if isinstance(error, PeerDisconnectedError):
                # JAX's exit handler would wait for the disconnected process.
                os._exit(1)
            return 1
        except KeyboardInterrupt:
            return _SIGINT_STATUS
    return 0


def _run_subcommand(name: str, subcommand: Subcommand, arguments: list[str]) -> None:
    # A separate registry keeps the flags that JAX and absl define out of the help.
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    subcommand.define_flags(flag_values)
    if _HELP_FLAGS.intersection(arguments):
        print(_format_subcommand_help(name, subcommand, flag_values))
        return
    configure_process()
    _, *unparsed_arguments = flag_values([name, *arguments], known_only=True)
    subcommand.run(flag_values, unparsed_arguments)


def _format_message(error: Exception) -> str:
    message = format_error(error)
    if isinstance(error, OSError) and isinstance(error.filename, str):
        path, cache_directory = Path(error.filename), get_cache_directory()
        if path.is_relative_to(cache_directory) or path == cache_directory.parent:
            return f"{message}. To use another cache directory, set XDG_CACHE_HOME."
    return message


def _format_usage() -> str:
    lines = "".join(f"  {name:<9}{command.summary}\n" for name, command in SUBCOMMANDS.items())
    return (
        f"Usage: qcnn SUBCOMMAND [FLAGS]\n\n{lines}\n"
        "`qcnn SUBCOMMAND --help` shows a subcommand's flags. For example:\n"
        "  qcnn train --config=demo --workdir=runs/demo"
    )


def _format_subcommand_help(
    name: str, subcommand: Subcommand, flag_values: flags.FlagValues
) -> str:
    width = max(map(len, flag_values), default=0)
    lines = "".join(f"  --{flag:<{width}}  {flag_values[flag].help}\n" for flag in flag_values)
    return f"qcnn {name}: {subcommand.summary}\n\n{lines}\n{subcommand.example}"
