"""Random variables, so that a test exercises biases and scales too."""

import jax

from tests.references import normal


def draw_variables(layer, *inputs):
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), *inputs))
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten([normal(i, *leaf.shape) / 3 for i, leaf in enumerate(leaves)])
