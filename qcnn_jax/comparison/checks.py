"""Building every variant before any trains, so that none fails after hours."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from qcnn_jax.comparison.experiments import ExperimentBuilder
from qcnn_jax.comparison.matching import MEASURES, check_mismatch, match_width
from qcnn_jax.comparison.plan import Plan, Trial
from qcnn_jax.comparison.variants import Variant
from qcnn_jax.config import flatten_config, update_config
from qcnn_jax.errors import UserError
from qcnn_jax.models.custom import import_custom_factory
from qcnn_jax.runtime.console import log_info
from qcnn_jax.tasks.probing import hash_program
from qcnn_jax.tasks.task_model import TaskModel
from qcnn_jax.training import resume, settings
from qcnn_jax.training.experiment import Experiment
from qcnn_jax.training.memory_checks import check_memory_before_loading
from qcnn_jax.training.trainer import check_trainable, prepare_config

# The settings that act outside the model's program and the data's fingerprint.
_HOST_KEY_PREFIXES = (
    *("optimizer.", "model.weights", "data.resize", "train.epoch", "train.patch_size"),
    *("train.batch_size", "train.l2_penalty", "train.select", "train.patience"),
    *("train.trainable", "train.init_from"),
)


class _Identity(NamedTuple):
    """A run's model, and all else that decides its result, in a form that compares quickly."""

    model: TaskModel
    host_settings: Mapping[str, Any]
    data_fingerprint: str

    @classmethod
    def create(cls, experiment: Experiment) -> Self:
        """Returns the identity of `experiment`."""
        values = flatten_config(experiment.config)
        host_settings = {
            key: values[key]
            for key in settings.get_effective_keys(experiment, probe_custom_model=False)
            if key.startswith(_HOST_KEY_PREFIXES)
        }
        return cls(experiment.model, host_settings, experiment.dataset.compute_fingerprint())

    def may_equal(self, other: Self) -> bool:
        """Returns whether the two agree on all but their programs, in the settings both read."""
        shared_keys = self.host_settings.keys() & other.host_settings.keys()
        return (
            self.data_fingerprint == other.data_fingerprint
            and self.model.data == other.model.data
            and all(self.host_settings[key] == other.host_settings[key] for key in shared_keys)
            and self.model.abstract_variables == other.model.abstract_variables
        )


def check_variants(
    variants: Sequence[Variant], plan: Plan, builder: ExperimentBuilder, match: str | None
) -> list[Variant]:
    """Raises `UserError` if a variant cannot train or adds nothing. Returns them, matched."""
    variants = [_exempt_saved_settings(variant, plan) for variant in variants]
    configs = [plan.list_trials(variant, 0)[0].create_config() for variant in variants]
    factories = [import_custom_factory(config.model.name) for config in configs]
    _reject_unused(variants, list(map(settings.find_undeclared_settings, configs, factories)))

    checked, identities, unused_settings, equal_candidates = [], {}, [], []
    targets: dict[float | None, int] = {}
    for index, variant in enumerate(variants):
        log_info(f"Checking variant {index + 1} of {len(variants)}, {variant.name!r}")
        check_memory_before_loading(configs[index], factories[index])
        experiment = _build_trial(plan.list_trials(variant, 0)[0], plan, builder)
        if match:
            count = MEASURES[match](experiment.model)
            if count != (target := targets.setdefault(variant.size, count)):
                width = {"model.width": match_width(experiment.model, match, target)}
                variant = variant._replace(config=update_config(variant.config, width))
                experiment = _build_trial(plan.list_trials(variant, 0)[0], plan, builder)
        candidates = _build_candidates(variant, experiment, plan, builder)
        for name, candidate in candidates.items():
            if match:
                check_mismatch(name, candidate.model, match, targets[variant.size])
            check_trainable(candidate)
        checked.append(variant)
        identities[variant.name] = _Identity.create(experiment)
        unused_settings.append(settings.find_unused_settings(experiment))
        equal_candidates.append(
            _find_equal_pair({name: _Identity.create(x) for name, x in candidates.items()})
        )
    _reject_unused(variants, unused_settings)
    # As a shared setting does, a tuned key need only have an effect on one variant.
    if pair := _find_equal_pair(identities) or (all(equal_candidates) and equal_candidates[0]):
        raise UserError(
            f"The variants {pair[0]!r} and {pair[1]!r} are the same program on the same data, so "
            "there is nothing to compare. Check that the model reads the varied keys."
        )
    return checked


def _exempt_saved_settings(variant: Variant, plan: Plan) -> Variant:
    """Varying a key claims that it has an effect, so a started run does not exempt that."""
    first_run = next(iter(plan.list_runs(plan.list_trials(variant, 0)[0]).values()))
    values = flatten_config(variant.config)
    claimed = {key: values[key] for key in (*variant.varied_keys, *variant.own_keys)}
    config = resume.exempt_saved_settings(variant.config, first_run)
    return variant._replace(config=update_config(config, claimed))


def _build_trial(trial: Trial, plan: Plan, builder: ExperimentBuilder) -> Experiment:
    seed, run = next(iter(plan.list_runs(trial).items()))
    return builder.build(trial.create_config(), seed, run)


def _build_candidates(
    variant: Variant, first: Experiment, plan: Plan, builder: ExperimentBuilder
) -> dict[str, Experiment]:
    """Returns `first`, and each other candidate whose model or data may differ, by name."""
    first_trial, *others = plan.list_trials(variant, 0)
    experiments = {first_trial.name: first}
    for trial in others:
        config = prepare_config(trial.create_config())
        if all(key.startswith("optimizer.") for key in plan.grid):
            continue
        check_memory_before_loading(config, import_custom_factory(config.model.name))
        experiment = experiments[trial.name] = _build_trial(trial, plan, builder)
        for split in ("validation", "test"):
            if (
                len({getattr(x.dataset, split).compute_fingerprint() for x in (first, experiment)})
                > 1
            ):
                raise UserError(
                    f"--tune needs one {split} split for all candidates, but {trial.name!r} and "
                    f"{first_trial.name!r} hold out different examples."
                )
    return experiments


def _reject_unused(variants: Sequence[Variant], reasons: Sequence[Mapping[str, str]]) -> None:
    """A shared setting, such as model.phm_size, need only have an effect on one variant."""
    keys = set(reasons[0]).intersection(*reasons)
    settings.reject_unused_settings({key: reasons[0][key] for key in keys})
    for variant, unused in zip(variants, reasons, strict=True):
        settings.reject_unused_settings({x: unused[x] for x in variant.own_keys if x in unused})


def _find_equal_pair(identities: Mapping[str, _Identity]) -> tuple[str, str] | None:
    """Lowering is slow, so only runs that agree on everything else are lowered."""
    hashes: dict[str, str] = {}
    for first, second in itertools.combinations(identities, 2):
        if not identities[first].may_equal(identities[second]):
            continue
        for name in {first, second} - hashes.keys():
            hashes[name] = hash_program(identities[name].model)
        if hashes[first] == hashes[second]:
            return first, second
    return None
