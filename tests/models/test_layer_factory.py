import dataclasses

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qcnn_jax.config import base_config
from qcnn_jax.models.algebra_specs import ALGEBRAS
from qcnn_jax.models.layer_factory import LayerFactory
from tests import references
from tests.references import normal, relative_error

KEY = jax.random.key(0)
SPACES = [(9,), (6, 7), (5, 6, 7)]


def create_factory(*, vectors=False, **model_settings):
    config = base_config()
    config.model.update(**model_settings)
    return dataclasses.replace(LayerFactory.from_config(config), vectors=vectors)


class Layers(flax.linen.Module):
    layers: LayerFactory

    @flax.linen.compact
    def __call__(self, x):
        hidden = self.layers.conv(x, 12, 3, name="hidden")
        return hidden, self.layers.downsample(hidden, False), self.layers.image_head(hidden, 5, 1)


@pytest.mark.parametrize("space", SPACES)
def test_layers_take_their_rank_from_the_input(space):
    x = normal(0, 2, *space, 8)
    outputs, variables = jax.jit(Layers(create_factory()).init_with_output)(KEY, x)
    hidden, pooled, decoded = outputs
    kernel = np.asarray(variables["params"]["hidden"]["kernel"])
    assert kernel.shape == (4, *[3] * len(space), 2, 3)
    assert relative_error(hidden, references.quaternion_conv(x, kernel, padding="SAME")) < 1e-5
    assert pooled.shape == (2, *[(size + 1) // 2 for size in space], 12)
    assert decoded.shape == (2, *space, 5)


def test_convolution_rejects_input_without_spatial_axes():
    with pytest.raises(ValueError, match=r"got shape \(2, 8\)"):
        create_factory().conv(jnp.ones((2, 8)), 8, 3)


@pytest.mark.parametrize("algebra", ALGEBRAS)
def test_encoder_keeps_every_channel(algebra):
    cases = [(count, False) for count in (1, 2, 3, 4, 5, 6, 200)] + [(3, True), (9, True)]
    for channels, vectors in cases:
        layers = create_factory(algebra=algebra, vectors=vectors)
        matrix = np.asarray(jax.jit(layers.encode)(np.eye(channels, dtype=np.float32)))
        assert matrix.shape[1] % layers.algebra_spec.algebra.size == 0
        assert np.linalg.matrix_rank(matrix) == channels


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"algebra": "quaternion", "colour_parts": "rij"}, [0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9]),
        ({"algebra": "phm", "phm_size": 8}, [0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9, 0, 0, 0, 0]),
        ({"algebra": "phm", "phm_size": 2}, [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]),
        ({"algebra": "real"}, [1, 2, 3, 4, 5, 6, 7, 8, 9]),
    ],
)
def test_vectors_become_pure_quaternions(settings, expected):
    encoded = create_factory(vectors=True, **settings).encode(jnp.arange(1.0, 10).reshape(1, 1, 9))
    assert encoded.tolist() == [[expected]]


@pytest.mark.parametrize("space", SPACES)
def test_pixel_statistics_apply_at_any_rank(space):
    standardized = create_factory(standardize="imagenet").standardize(jnp.ones((2, *space, 3)))
    expected = (1 - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])
    assert standardized.shape == (2, *space, 3)
    assert relative_error(standardized.reshape(-1, 3)[-1], expected) < 1e-6
