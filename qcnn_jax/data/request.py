"""What a run needs from its data, besides the config's data section."""

import dataclasses
import enum
from collections.abc import Mapping

from numpy.typing import ArrayLike

# Arrays by the names that they would have in an .npz file.
type Arrays = Mapping[str, ArrayLike]


class TargetKind(enum.Enum):
    """What a task expects of `y`. Each value describes one example's target.

    In a batch, a class is its index, or -1 where a mask is ignored. `VALUES` are standardized, and
    `RAW` targets are unchanged but for their type, int32 or float32.
    """

    NONE = "no target"
    CLASS = "one class"
    INDICATORS = "0 or 1 for each class"
    VALUES = "real numbers"
    ROTATION = "a unit quaternion"
    MASK = "a class at each position"
    RAW = "any numbers"


@dataclasses.dataclass(frozen=True)
class DataRequest:
    """The needs of a run's task and model.

    Attributes:
        target_kind: The targets of the task.
        spatial_ranks: The numbers of spatial axes that the model takes, the preferred one first.
        needs_pixels: Whether the task or the model relies on `data.pixel_range`.
        format_version: The run's format, if it is to be reproduced.
        arrays: The data, if it was passed from Python.
    """

    target_kind: TargetKind = TargetKind.CLASS
    spatial_ranks: tuple[int, ...] = (2,)
    needs_pixels: bool = False
    format_version: int | None = None
    arrays: Arrays | None = None

    @property
    def is_labeled(self) -> bool:
        """Whether the task has targets."""
        return self.target_kind is not TargetKind.NONE

    @property
    def quantizes(self) -> bool:
        """Whether all inputs are images rounded to 8 bits, as in formats 1 and 2."""
        return self.format_version in (1, 2)
