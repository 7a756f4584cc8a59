"""Scaling a variant's width to the size of its baseline."""

import bisect
import functools
from collections.abc import Callable

from qcnn_jax.config import update_config
from qcnn_jax.errors import UserError
from qcnn_jax.tasks.task_model import TaskModel

# What `match` may make equal -> the function that counts it.
MEASURES: dict[str, Callable[[TaskModel], int]] = {
    "parameters": lambda model: model.parameter_count,
    "multiply_adds": lambda model: model.multiply_adds,
}
_MAX_MISMATCH = 0.1


def match_width(model: TaskModel, match: str, target: int) -> float:
    """Returns the `model.width` at which the measure `match` is nearest to `target`."""

    def measure_width(width: float) -> int:
        config = update_config(model.config, {"model.width": width})
        return MEASURES[match](model.with_config(config))

    if measure_width(0.5) == measure_width(2):
        raise UserError(f"{model.config.model.name} ignores model.width, which --match sets.")
    return find_matching_width(measure_width, target)


def find_matching_width(measure_width: Callable[[float], int], target: int) -> float:
    """Returns the width at which the nondecreasing `measure_width` is nearest to `target`."""
    measure_width = functools.cache(measure_width)
    # Three significant digits, over the range that `model.width` allows.
    widths = [digits / 10**exponent for exponent in range(5, 0, -1) for digits in range(100, 1000)]
    widths = [width for width in widths if width <= 64]
    index = bisect.bisect_left(widths, target, key=measure_width)
    neighbors = widths[max(index - 1, 0) : index + 1]
    return min(neighbors, key=lambda width: abs(measure_width(width) - target))


def check_mismatch(name: str, model: TaskModel, match: str, target: int) -> None:
    """Raises `UserError` unless the measure `match` of `model` is near `target`."""
    if not target:
        raise UserError(f"--match={match} cannot count the layers of the first variant.")
    count = MEASURES[match](model)
    if abs(mismatch := count / target - 1) > _MAX_MISMATCH:
        raise UserError(
            f"--match={match} allows a mismatch of {_MAX_MISMATCH:.0%}, but the nearest size of "
            f"{name!r} is {count:,} {match.replace('_', '-')}, {mismatch:+.1%} from the first "
            f"variant's {target:,}. Change model.width or --sizes (a larger model has finer "
            "steps), or omit --match."
        )
