"""The multiplications that a traced program executes on the default platform, by layer."""

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from qcnn_jax.models.layer_calls import LayerPath, intercept_layer_calls

_SCOPE_PREFIX = "counted_layer_"
# Lowering names a GPU's platform after its vendor.
_GPU_PLATFORMS = ("cuda", "rocm")


def count_executed_products(forward: Callable[..., Any], *arguments: Any) -> dict[LayerPath, int]:
    """Traces `forward`, and counts each layer's multiplications without those of its sublayers."""
    paths: list[LayerPath] = []

    def call_in_scope(
        path: LayerPath, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        paths.append(path)
        with jax.named_scope(f"{_SCOPE_PREFIX}{len(paths) - 1}"):
            return call(*args, **kwargs)

    with intercept_layer_calls(call_in_scope):
        # A new function, so that JAX traces it again. The outputs need not be arrays.
        program = jax.make_jaxpr(lambda *values: forward(*values) is None)(*arguments)
    counts: dict[LayerPath, int] = collections.Counter()
    for scope, count in _iterate_counts(program.jaxpr, scope=""):
        if indices := re.findall(rf"{_SCOPE_PREFIX}(\d+)", scope):
            counts[paths[int(indices[-1])]] += count
    return counts


def _iterate_counts(jaxpr: core.Jaxpr, scope: str) -> Iterator[tuple[str, int]]:
    """Yields the name stack and the count of each equation. A `while` loop counts once."""
    for equation in jaxpr.eqns:
        count, inner_jaxprs = _count_products(equation), _list_inner_jaxprs(equation)
        if not count and not inner_jaxprs:
            continue
        equation_scope = f"{scope}/{equation.source_info.name_stack}"
        yield equation_scope, count
        repetitions = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner_jaxpr in inner_jaxprs:
            for inner_scope, inner_count in _iterate_counts(inner_jaxpr, equation_scope):
                yield inner_scope, repetitions * inner_count


def _list_inner_jaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    jaxprs = list(core.jaxprs_in_params(equation.params))
    if branch_platforms := equation.params.get("branches_platforms"):
        backend = jax.default_backend()
        names = set(_GPU_PLATFORMS if backend == "gpu" else [backend])
        # The default branch has None for its platforms, and comes last.
        branches = zip(jaxprs, branch_platforms, strict=True)
        return [jaxpr for jaxpr, platforms in branches if not platforms or names & {*platforms}][:1]
    return jaxprs


def _count_products(equation: core.JaxprEqn) -> int:
    name, parameters = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated", "mul"):
        return 0
    variables: list[Any] = [*equation.invars, *equation.outvars]
    left_shape, right_shape, output_shape = (variable.aval.shape for variable in variables)
    output_size = math.prod(output_shape)
    if name == "dot_general":
        (contracted_axes, _), _ = parameters["dimension_numbers"]
        return output_size * math.prod(left_shape[axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        _, *window_axes = parameters["dimension_numbers"].rhs_spec
        window_size = math.prod(right_shape[axis] for axis in window_axes)
        return output_size * window_size // math.prod(parameters["lhs_dilation"])
    is_sign = any(isinstance(x, core.Literal) and np.all(abs(x.val) == 1) for x in equation.invars)
    return 0 if is_sign else output_size
