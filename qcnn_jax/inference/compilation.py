"""Compiling a function of weights and inputs so that the work on the weights is done once."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Var, primitives

from qcnn_jax.inference import cpu_kernels
from qcnn_jax.inference.folding import fold_affine_maps
from qcnn_jax.inference.graph import (
    Atom,
    BranchSelector,
    Graph,
    filter_variables,
    select_cpu_branch,
    select_default_branch,
)
from qcnn_jax.runs.state import Variables
from qcnn_jax.runtime.program_cache import compile_lowered
from qcnn_jax.tasks.task_model import RUN_ONCE_OPTIONS

# For each batch size. Kernels that do not fit are expanded and transformed in every call.
MAX_PRECOMPUTED_BYTES = 2**28
# The number of batch sizes whose precomputed arrays are kept.
_MAX_CACHE_SIZE = 3
# XLA fuses these into their consumers, so storing their results would only take memory.
_VIEWS = (primitives.broadcast_in_dim_p, primitives.reshape_p, primitives.squeeze_p)


class StagedProgram(NamedTuple):
    """A function of weights and inputs, compiled in two stages.

    Attributes:
        precompute: Maps the leaves of the weights to the first argument of `apply`.
        apply: Maps those arrays and the inputs to the function's result.
    """

    precompute: Callable[[Sequence[Array]], list[Array]]
    apply: Callable[[Sequence[Array], np.ndarray], Array]


class StagedFunction:
    """Like `jax.jit` of `function(variables, inputs)`, but caches all that `inputs` cannot change.

    That includes expanded kernels, their Winograd transforms and the factors of batch norms, in a
    custom model as in a built-in one.
    """

    def __init__(self, function: Callable[[Variables, Array], Array]) -> None:
        self._function = function
        self._programs: dict[Any, StagedProgram] = {}
        self._cache: dict[Any, tuple[list[Array], Callable[[np.ndarray], Array]]] = {}

    def bind(self, variables: Variables, inputs: np.ndarray) -> Callable[[np.ndarray], Array]:
        """Returns the function of arrays with the shape and the type of `inputs`."""
        weights, structure = jax.tree.flatten(variables)
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        key = structure, inputs.shape, inputs.dtype, precision
        cached_weights, function = self._cache.get(key, ((), None))
        # The user may have replaced some of `variables` since the last call.
        if not function or any(map(operator.is_not, weights, cached_weights)):
            program_key = key, *map(jax.typeof, weights)
            if program_key not in self._programs:
                self._programs[program_key] = compile_stages(self._function, variables, inputs)
            program = self._programs[program_key]
            function = functools.partial(program.apply, program.precompute(weights))
            entries = self._cache | {key: (weights, function)}
            self._cache = dict(list(entries.items())[-_MAX_CACHE_SIZE:])
        return function


def is_on_cpu(variables: Variables) -> bool:
    """Returns whether a function of `variables` runs on a CPU."""
    weight = jax.tree.leaves(variables)[0]
    if not isinstance(weight, Array):
        return jax.default_backend() == "cpu"
    return all(device.platform == "cpu" for device in weight.devices())


def compile_stages(
    function: Callable[[Variables, Array], Array], variables: Variables, inputs: np.ndarray
) -> StagedProgram:
    """Partially evaluates `function` for the shapes and the types of its arguments."""
    jaxpr = jax.make_jaxpr(function)(variables, inputs)
    *weight_vars, input_var = jaxpr.jaxpr.invars
    select_branch: BranchSelector = (
        select_cpu_branch if is_on_cpu(variables) else select_default_branch
    )
    selects_kernels = select_branch is select_cpu_branch and cpu_kernels.has_onednn()
    if selects_kernels:
        select_branch = cpu_kernels.select_branch
    graph = Graph(select_branch, dynamic={input_var})
    results = graph.append_jaxpr(jaxpr, jaxpr.jaxpr.invars)
    if selects_kernels:
        fold_affine_maps(graph, results)
    stored_vars = _select_stored_variables(graph, weight_vars, results)
    equations = graph.select_equations(results, stored_vars, effects=True)
    # Each argument adds to the time of a call, so the unused weights are left out.
    used_vars = set(filter_variables([*results, *(x for each in equations for x in each.invars)]))
    is_used = [var in used_vars for var in weight_vars]
    argument_vars = [*stored_vars, *itertools.compress(weight_vars, is_used)]

    def compute_stored(weights: Sequence[Array]) -> list[Array]:
        return graph.evaluate(stored_vars, dict(zip(weight_vars, weights, strict=True)))

    leaves = jax.tree.leaves(variables)
    # A program's text does not name its device.
    name = f"predict on {getattr(leaves[0], 'sharding', None)}"
    lowered_stored = jax.jit(compute_stored).lower(leaves)
    compiled_stored = compile_lowered(name, lowered_stored, RUN_ONCE_OPTIONS)

    def precompute(weights: Sequence[Array]) -> list[Array]:
        return [*compiled_stored(weights), *itertools.compress(weights, is_used)]

    def predict(arguments: Sequence[Array], inputs: Array) -> Array:
        values = dict(zip(argument_vars, arguments, strict=True)) | {input_var: inputs}
        return graph.evaluate(results, values, effects=True)[0]

    options = cpu_kernels.select_compiler_options(graph, equations) if selects_kernels else None
    # Ahead of time, because other threads call it, and JAX's settings are thread-local.
    arguments = [*lowered_stored.out_info, *itertools.compress(leaves, is_used)]
    lowered = jax.jit(predict).lower(arguments, inputs)
    return StagedProgram(precompute, compile_lowered(name, lowered, options))


def _select_stored_variables(
    graph: Graph, weight_vars: Sequence[Var], results: Sequence[Atom]
) -> list[Var]:
    """Returns the functions of the weights alone that are worth keeping between calls."""
    # Those of constants alone stay in the program, where XLA simplifies them.
    derived = set(weight_vars)
    for equation in graph.equations:
        if derived.intersection(filter_variables(equation.invars)):
            derived.update(equation.outvars)
    derived -= graph.dynamic

    stored, free_bytes = [], MAX_PRECOMPUTED_BYTES
    required = set(filter_variables(results))
    # Storing the parts of an array that does not fit would fill the memory and save little time.
    recomputed: set[Var] = set()
    for equation in reversed(graph.equations):
        outputs: list[Any] = [var for var in equation.outvars if var in required]
        if not outputs and not equation.effects:
            continue
        operands = filter_variables(equation.invars)
        if recomputed.intersection(outputs):
            recomputed.update(operands)
        elif outputs and derived.issuperset(outputs) and equation.primitive not in _VIEWS:
            size = sum(math.prod(var.aval.shape) * var.aval.dtype.itemsize for var in outputs)
            if size <= free_bytes:
                stored += outputs
                free_bytes -= size
                continue
            recomputed.update(operands)
        required.update(operands)
    return stored
