"""Errors that a user can correct, and their messages."""

import difflib
from collections.abc import Collection, Mapping, Sequence


class UserError(Exception):
    """An error in the config, data, arguments or environment that the caller can correct.

    `train`, `evaluate`, `load`, `report`, `export`, `compare` and `load_config` raise it for
    invalid input, such as an unknown config key, a corrupt checkpoint, a batch that does not fit
    in memory or a loss that is not finite. The message names the value and, where one exists, the
    remedy. The `qcnn` command prints it without a traceback and exits with status 1.

    A failure of the file system, such as a denied permission, may raise `OSError` instead.

    Example:
        >>> import qcnn_jax
        >>> try:
        ...     qcnn_jax.load_config("qcnn_cifar")
        ... except qcnn_jax.UserError as error:
        ...     print("Did you mean qcnn_cifar10?" in str(error))
        True
    """


class PeerDisconnectedError(UserError):
    """Another process of the run has exited, so this one must exit without waiting for it."""


class DivergenceError(UserError):
    """The loss, a metric or a weight is not finite. `problem` is the message without its remedy."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem or message


def format_error(error: Exception) -> str:
    """Returns the message of `error`. That of an `OSError` is one line, "path: reason"."""
    if not isinstance(error, OSError):
        return str(error)
    paths = " -> ".join(str(path) for path in (error.filename, error.filename2) if path is not None)
    reason = error.strerror or str(error)
    return " ".join((f"{paths}: {reason}" if paths else reason).splitlines())


def format_suggestion(name: str, choices: Collection[str]) -> str:
    """Returns a sentence that suggests the closest match to `name`, or lists all `choices`."""
    matches = difflib.get_close_matches(name, list(choices), n=1, cutoff=0.7)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(choices)}."


def get_choice[T](choices: Mapping[str, T], name: str, description: str) -> T:
    """Returns `choices[name]`, or raises a `UserError` that calls `name` a `description`."""
    if name not in choices:
        raise UserError(f"Unknown {description} {name!r}. {format_suggestion(name, choices)}")
    return choices[name]


def format_truncated_list(items: Sequence[object], max_count: int = 3) -> str:
    """Returns the reprs of the first `max_count` of `items`, and the count of the others."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(repr, items[:max_count])) + suffix
