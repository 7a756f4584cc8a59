"""Folding the scales and offsets that follow a convolution into its kernel and one bias."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives

from qcnn_jax.inference.graph import Atom, Graph, filter_variables

_OPERATIONS: dict[core.Primitive, Callable[[Array, Array], Array]] = {
    primitives.add_p: jnp.add,
    primitives.sub_p: jnp.subtract,
    primitives.mul_p: jnp.multiply,
    primitives.div_p: jnp.divide,
}

# An arithmetic operation, and its second operand: a scalar, or a value for each channel.
type _Step = tuple[Callable[[Array, Array], Array], Atom]


def fold_affine_maps(graph: Graph, results: Sequence[Atom]) -> None:
    """Rewrites each of XLA's convolutions in `graph` with the bias and the batch norm after it.

    oneDNN then applies the bias, and any ReLU, as it writes the convolution's output.
    """
    producers = {var: equation for equation in graph.equations for var in equation.outvars}
    consumers: dict[core.Var, list[Any]] = collections.defaultdict(list)
    for equation in graph.equations:
        for variable in filter_variables(equation.invars):
            consumers[variable].append(equation)
    for variable in filter_variables(results):
        consumers[variable].clear()

    def get_channel_values(atom: Any) -> Atom | None:
        """Returns the array that `atom` broadcasts, if it varies on the last axis alone."""
        if graph.is_dynamic(atom):
            return None
        if all(size == 1 for size in atom.aval.shape[:-1]):
            return atom
        producer = producers.get(atom) if isinstance(atom, core.Var) else None
        if not producer or producer.primitive is not primitives.broadcast_in_dim_p:
            return None
        keeps_last_axis = producer.params["broadcast_dimensions"][-1:] in [
            (),
            (atom.aval.ndim - 1,),
        ]
        return get_channel_values(producer.invars[0]) if keeps_last_axis else None

    def find_steps(output: Any) -> tuple[Any, list[_Step]]:
        """Follows the sole consumers of `output`. Returns the last result, and the steps to it."""
        steps: list[_Step] = []
        while len(consumers[output]) == 1:
            (equation,) = consumers[output]
            if equation.invars[0] is not output:
                break
            shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
            if equation.primitive in _OPERATIONS:
                values = get_channel_values(equation.invars[1])
                if values is None or equation.outvars[0].aval != output.aval:
                    break
                steps.append((_OPERATIONS[equation.primitive], values))
            elif not (
                equation.primitive is primitives.reshape_p
                and equation.params["dimensions"] is None
                and shape[-1:] == output.aval.shape[-1:]
            ):
                break
            (output,) = equation.outvars
        return output, steps

    replacements = {}
    for equation in filter(functools.partial(_is_foldable, graph), graph.equations):
        output, steps = find_steps(*equation.outvars)
        if steps:
            replacements[output] = equation, steps

    # The replaced equations lose their consumers, so `Graph.evaluate` skips them.
    equations, graph.equations = graph.equations, []
    for equation in equations:
        if equation.outvars and equation.outvars[0] in replacements:
            _append_folded(graph, equation.outvars[0], *replacements[equation.outvars[0]])
        else:
            graph.equations.append(equation)


def _is_foldable(graph: Graph, equation: Any) -> bool:
    """Returns whether `equation` is a float32 convolution of the inputs, with channels last."""
    if equation.primitive is not primitives.conv_general_dilated_p:
        return False
    x, kernel = equation.invars
    _, kernel_spec, output_spec = equation.params["dimension_numbers"]
    return (
        graph.is_dynamic(x)
        and not graph.is_dynamic(kernel)
        and kernel.aval.dtype == equation.outvars[0].aval.dtype == jnp.float32
        and kernel_spec[0] == output_spec[1] == x.aval.ndim - 1
    )


def _append_folded(graph: Graph, output: Any, conv: core.JaxprEqn, steps: list[_Step]) -> None:
    """Appends equations that define `output` as the convolution `conv` and then `steps`."""
    operations, operands = zip(*steps, strict=True)

    def convolve(x: Array, kernel: Array, *operands: Array) -> Array:
        bias = jnp.zeros(kernel.shape[-1], kernel.dtype)
        for operation, operand in zip(operations, operands, strict=True):
            bias = operation(bias, operand.ravel())
            if operation in (jnp.multiply, jnp.divide):
                kernel = operation(kernel, lax.broadcast_to_rank(operand.ravel(), kernel.ndim))
        y = conv.primitive.bind(x, kernel, **conv.params)
        return (y + lax.broadcast(bias, y.shape[:-1])).reshape(output.aval.shape)

    graph.append_function(convolve, *conv.invars, *operands)
    graph.equations[-1] = graph.equations[-1].replace(outvars=[output])
