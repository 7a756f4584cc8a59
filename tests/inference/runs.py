"""Run directories with random weights, which take no training."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import qcnn_jax
from qcnn_jax.config import validate_config
from qcnn_jax.models.custom import import_custom_factory
from qcnn_jax.runs.directory import RunDirectory
from qcnn_jax.runs.state import TrainCounters, TrainState
from qcnn_jax.training.experiment import Experiment, RunOrigin, load_run_dataset

COUNT = 7
POINTWISE = "tests.inference.runs:Pointwise"


class Pointwise(nn.Module):
    """Each output depends on the input at its own position alone."""

    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes, name="head")(jnp.sin(4 * nn.Dense(5)(x)))


@dataclasses.dataclass
class Run:
    path: object
    experiment: Experiment
    variables: dict
    code: dict

    def load(self):
        return qcnn_jax.load(self.path, **self.code)

    @property
    def flags(self):
        return [f"--workdir={self.path}", *(f"--{key}={x}" for key, x in self.code.items())]

    def predict_test_split(self):
        """Returns the predictions for the batches that evaluation reads."""
        test = self.experiment.dataset.test
        inputs = test.read(np.arange(len(test)))["inputs"]
        return np.asarray(jax.jit(self.experiment.model.predict)(self.variables, inputs))


def create_run(path, x=None, y=None, **settings):
    """The test split is the last `COUNT` rows. Double underscores in a key stand for dots."""
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    defaults = {"data.name": "npz", "model.name": "mlp", "model.hidden": (8,)}
    config = validate_config(defaults | {"train.batch_size": 4} | settings)
    arrays = None
    if x is not None:
        y = np.arange(len(x)) % 3 if y is None else y
        arrays = {"x_train": x[:-COUNT], "y_train": y[:-COUNT]}
        arrays |= {"x_test": x[-COUNT:], "y_test": y[-COUNT:]}
    origin, factory = RunOrigin(), import_custom_factory(config.model.name)
    dataset = load_run_dataset(config, origin, arrays)
    experiment = Experiment.create(config, origin, dataset, factory)
    rng = np.random.default_rng(0)
    variables = jax.tree.map_with_path(
        lambda path, leaf: rng.normal(3 * (path[-1].key == "var"), 0.4, leaf.shape).astype("f4"),
        experiment.model.abstract_variables,
    )
    directory = RunDirectory(path)
    manifest = {"format_version": 3, "data": dataset.spec.to_json() | {"fingerprint": ""}}
    digests = {"before": origin.pretrained_digests, "after": dataset.train.digests}
    directory.write_metadata(manifest, config, digests)
    directory.checkpoints.save(TrainState(variables, [np.zeros(1)]), TrainCounters(step=1))
    names = {"model": config.model.name, "task": config.task}
    return Run(path, experiment, variables, {key: x for key, x in names.items() if ":" in x})


def draw_values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(30, *shape))


def draw_pixels(*shape, high=256):
    return np.random.default_rng(0).integers(high, size=(30, *shape), dtype=np.uint8)
