"""What a model must return, and its outputs that are more than one array."""

import dataclasses
from typing import NamedTuple

from jax import Array


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """The output that a task needs from a model.

    Attributes:
        count: The size of the last axis.
        is_dense: Whether the output is (batch, *space, count), rather than (batch, count).
        is_vector: Whether every three adjacent outputs are a 3-D vector that rotates with the
            input's vectors.
    """

    count: int
    is_dense: bool = False
    is_vector: bool = False


class CapsuleOutput(NamedTuple):
    """The output of a model for `task=capsules`.

    During training, the task also passes the keyword argument `labels` (batch,), the capsule to
    decode. For the report it passes `perturbation` (count, 16), to add to one image's capsule.

    Attributes:
        lengths: (batch, classes), the length of each class's capsule, from 0 to 1.
        reconstruction: (batch, height, width, channels) from 0 to 1, or None without a decoder.
    """

    lengths: Array
    reconstruction: Array | None


class LogitsWithAuxiliary(NamedTuple):
    """The output of a model for `task=classification` that has auxiliary heads.

    The training loss is CE(logits) + `train.auxiliary_weight` * sum(CE(auxiliary)), where CE is
    the cross-entropy (Szegedy et al., 2015). Evaluation and prediction use `logits` alone.

    Attributes:
        logits: (batch, classes).
        auxiliary: The logits (batch, classes) of each auxiliary head.
    """

    logits: Array
    auxiliary: tuple[Array, ...]
