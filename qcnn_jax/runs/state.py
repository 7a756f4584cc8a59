"""What a checkpoint holds: arrays and counters."""

import dataclasses
from typing import Any, NamedTuple

import optax

# Flax's collections, by name.
type Variables = dict[str, Any]


class TrainState(NamedTuple):
    """The arrays that training changes."""

    variables: Variables
    optimizer: optax.OptState


@dataclasses.dataclass
class TrainCounters:
    """The counters of a run, as JSON values. The field names are part of the run format.

    Attributes:
        step: The number of completed steps.
        best_step: The step of the best validation metric, if that selects the weights.
        best_metric: The validation metric of the selected weights.
        stale_epochs: The number of epochs since that metric last improved.
        sums: Each metric summed over the examples since the last logged line, and their count.
        epoch_sums: The same since the epoch began.
        timed_examples: The number of examples in the steps that were timed.
        timed_seconds: The time of those steps, without compiling, evaluating or saving.
        wall_seconds: The total time, over all the invocations that resumed the run.
    """

    step: int = 0
    best_step: int | None = None
    best_metric: float | None = None
    stale_epochs: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    epoch_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    timed_examples: int = 0
    timed_seconds: float = 0.0
    wall_seconds: float = 0.0

    def add_step(self, metrics: dict[str, float], example_count: int) -> None:
        """Counts a step with these mean `metrics`."""
        self.step += 1
        for sums in (self.sums, self.epoch_sums):
            for name, mean in (metrics | {"examples": 1.0}).items():
                sums[name] = sums.get(name, 0.0) + mean * example_count

    @property
    def images_per_second(self) -> float:
        """The training throughput, input pipeline included."""
        return self.timed_examples / self.timed_seconds


def pop_means(sums: dict[str, float], prefix: str) -> dict[str, float]:
    """Empties `sums` of a `TrainCounters`, and returns each mean as `prefix`_metric."""
    example_count = sums.pop("examples")
    return {f"{prefix}_{name}": sums.pop(name) / example_count for name in sorted(sums)}
