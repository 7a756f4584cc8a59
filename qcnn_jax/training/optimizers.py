"""Optimizers, learning-rate schedules, and the masks that select parameters for them."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import path_aware_map
from jax import Array
from jax.typing import ArrayLike
from ml_collections import ConfigDict
from optax.contrib import MuonDimensionNumbers

from qcnn_jax.errors import UserError, get_choice

TRAINABLE = ("all", "head")
_KERNEL_NAME = re.compile(r"(.*_)?(kernel|weights?|w)\d*", re.IGNORECASE)
_HEAD_NAME = re.compile(r"(.*_)?head(_?\d+)?")


@dataclasses.dataclass(frozen=True)
class ParameterMasks:
    """Trees of booleans with the structure of the parameters.

    Attributes:
        kernels: The weights of linear layers, to which weight decay and the L2 penalty apply.
        hidden_kernels: Those outside any head, which Muon orthogonalizes.
        muon_decayed: The parameters that Muon decays.
        head: The parameters of the layer named "head".
    """

    kernels: Any
    hidden_kernels: Any
    muon_decayed: Any
    head: Any

    @classmethod
    def create(cls, params: Any, *, legacy: bool = False) -> Self:
        """Classifies `params` by their names. `legacy` gives the masks of format version 1."""

        def create_mask(predicate: Callable[[str, str, int], Any]) -> Any:
            """`predicate` takes the top-level layer's name, the parameter's name and its rank."""
            return path_aware_map(
                lambda path, leaf: bool(predicate(str(path[0]), str(path[-1]), leaf.ndim)), params
            )

        head = create_mask(lambda layer, *_: layer == "head")
        if legacy:
            kernels = create_mask(lambda _, name, rank: rank > 1 and name != "coefficients")
            hidden_kernels = create_mask(
                lambda layer, name, rank: rank > 1 and name == "kernel" and "head" not in layer
            )
            return cls(kernels, hidden_kernels, muon_decayed=hidden_kernels, head=head)
        kernels = create_mask(lambda _, name, rank: rank > 1 and _KERNEL_NAME.fullmatch(name))
        hidden = create_mask(lambda layer, *_: not _HEAD_NAME.fullmatch(layer))
        hidden_kernels = jax.tree.map(bool.__and__, kernels, hidden)
        return cls(kernels, hidden_kernels, muon_decayed=kernels, head=head)


def _create_adamw(
    learning_rate: optax.Schedule, weight_decay: Any, masks: ParameterMasks
) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, weight_decay=weight_decay, mask=masks.kernels)


def _create_muon(
    learning_rate: optax.Schedule,
    weight_decay: Any,
    masks: ParameterMasks,
    *,
    momentum: float = 0.95,
) -> optax.GradientTransformation:
    def get_matrix_axes(is_hidden: bool, leaf: Any) -> Any:
        if isinstance(leaf, optax.MaskedNode):  # A frozen parameter.
            return leaf
        # An algebra's components count as further inputs, so the step descends in any algebra.
        return MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1) if is_hidden else None

    # Scaled to Adam's step size, which the other parameters take at the same learning rate.
    muon = optax.contrib.muon(
        learning_rate,
        beta=momentum,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=functools.partial(
            jax.tree.map, get_matrix_axes, masks.hidden_kernels
        ),
    )

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> Any:
        # Its Adam branch takes no decay mask, and reads the parameters only to decay them.
        decayed = jax.tree.map(
            lambda is_decayed, x: x if is_decayed else optax.tree.zeros_like(x),
            masks.muon_decayed,
            params,
        )
        return muon.update(gradients, state, decayed)

    return optax.GradientTransformation(muon.init, update)  # type: ignore[arg-type]


def _create_rmsprop(
    learning_rate: optax.Schedule,
    weight_decay: Any,
    masks: ParameterMasks,
    *,
    decay: float = 0.99,
    epsilon: float = 1e-8,
) -> optax.GradientTransformation:
    # As in PyTorch: epsilon is outside the square root, and every parameter is decayed.
    rmsprop = optax.rmsprop(learning_rate, decay=decay, eps=epsilon, eps_in_sqrt=False)
    return optax.chain(optax.add_decayed_weights(weight_decay), rmsprop)


def _create_sgd(
    learning_rate: optax.Schedule,
    weight_decay: Any,
    masks: ParameterMasks,
    *,
    nesterov: bool = True,
) -> optax.GradientTransformation:
    sgd = optax.sgd(learning_rate, momentum=0.9, nesterov=nesterov)
    return optax.chain(optax.add_decayed_weights(weight_decay, mask=masks.kernels), sgd)


type _OptimizerFactory = Callable[
    [optax.Schedule, Any, ParameterMasks], optax.GradientTransformation
]
OPTIMIZERS: dict[str, _OptimizerFactory] = {
    "adamw": _create_adamw,
    "rmsprop": _create_rmsprop,
    "keras_rmsprop": functools.partial(_create_rmsprop, decay=0.9, epsilon=1e-7),
    "sgd": _create_sgd,
    "momentum": functools.partial(_create_sgd, nesterov=False),
    "muon": _create_muon,
    "quick_muon": functools.partial(_create_muon, momentum=0.7),
}

# The completed fraction of the steps after the warm-up -> the fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "constant": lambda fraction: jnp.ones_like(fraction),
    "cosine": lambda fraction: (1 + jnp.cos(jnp.pi * fraction)) / 2,
    "linear": lambda fraction: 1 - fraction,
}


class Hyperparameters(NamedTuple):
    """The numbers of the config's optimizer section, as float32 arguments of a program.

    Attributes:
        schedule_index: The index of the schedule in `SCHEDULES`.
        decay_steps: The number of steps after the warm-up.
        decay_interval: The number of steps between two exponential decays.
    """

    learning_rate: ArrayLike
    head_rate_factor: ArrayLike
    weight_decay: ArrayLike
    inverse_time_decay: ArrayLike
    exponential_decay: ArrayLike
    schedule_index: ArrayLike
    warmup_steps: ArrayLike
    decay_steps: ArrayLike
    decay_interval: ArrayLike

    @classmethod
    def create(cls, config: ConfigDict, total_steps: int, steps_per_epoch: int = 1) -> Self:
        """Reads the config's optimizer section, for a run of `total_steps`."""
        indices = {name: index for index, name in enumerate(SCHEDULES)}
        warmup_steps = int(config.warmup_fraction * total_steps)
        values = cls(
            config.learning_rate,
            config.head_rate_factor,
            config.weight_decay,
            config.inverse_time_decay,
            config.exponential_decay,
            schedule_index=get_choice(indices, config.schedule, "optimizer.schedule"),
            warmup_steps=warmup_steps,
            decay_steps=total_steps - warmup_steps,
            decay_interval=config.decay_epochs * steps_per_epoch,
        )
        return cls(*np.array(values, np.float32))

    def compute_learning_rate(self, step: Any) -> Array:
        """Returns the learning rate of a zero-based step."""
        # Optax's schedules round differently, and take their step counts as constants.
        step = jnp.asarray(step, jnp.float32)
        warmup_factor = (step + 1) / (self.warmup_steps + 1)
        fraction = (step - self.warmup_steps) / self.decay_steps
        decay_factors = [decay(fraction) for decay in SCHEDULES.values()]
        decay_factor = jax.lax.select_n(jnp.int32(self.schedule_index), *decay_factors)
        peak = self.learning_rate / (1 + self.inverse_time_decay * step)
        peak *= self.exponential_decay ** (step // self.decay_interval)
        return peak * jnp.where(step < self.warmup_steps, warmup_factor, decay_factor)


def depends_on_total_steps(config: ConfigDict) -> bool:
    """Returns whether a longer run would have had other learning rates in its first steps."""
    return config.schedule != "constant" or config.warmup_fraction > 0


def create_optimizer(
    name: str, hyperparameters: Hyperparameters, masks: ParameterMasks, trainable: str = "all"
) -> optax.GradientTransformation:
    """Returns the optimizer `name` for `train.trainable`. `hyperparameters` may be traced."""
    create = get_choice(OPTIMIZERS, name, "optimizer.name")
    optimizer = optax.chain(
        create(hyperparameters.compute_learning_rate, hyperparameters.weight_decay, masks),
        optax.masked(optax.scale(hyperparameters.head_rate_factor), masks.head),
    )
    if trainable == "all":
        return optimizer
    if not any(jax.tree.leaves(masks.head)):
        raise UserError('train.trainable=head needs a model with a layer named "head".')
    # No update reads a frozen parameter's gradient, so XLA never computes it.
    frozen = jax.tree.map(lambda is_head: not is_head, masks.head)
    return optax.selective_transform(optimizer, freeze_mask=frozen)
