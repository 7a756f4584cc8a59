"""A traced function as one list of equations, in which those of the weights alone are known."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

type Atom = core.Var | core.Literal
# Takes the CPU branch and the default branch of `lax.platform_dependent`, and returns one.
type BranchSelector = Callable[[Any, Any], Any]

# The primitives that only call a jaxpr when nothing is differentiated, and its parameter.
_CALL_PARAMETERS = {
    core.primitives.jit_p: "jaxpr",
    core.primitives.custom_jvp_call_p: "call_jaxpr",
    core.primitives.custom_vjp_call_p: "call_jaxpr",
    core.primitives.remat_p: "jaxpr",
}


@dataclasses.dataclass
class Graph:
    """Equations in order of execution, without nested calls.

    Attributes:
        select_branch: Resolves each `lax.platform_dependent`, whose branches would hide work on
            the weights.
        constants: The values that the function closed over.
        dynamic: The variables that depend on the inputs, or on an effect.
    """

    select_branch: BranchSelector
    equations: list[core.JaxprEqn] = dataclasses.field(default_factory=list)
    constants: dict[core.Var, Any] = dataclasses.field(default_factory=dict)
    dynamic: set[core.Var] = dataclasses.field(default_factory=set)

    def is_dynamic(self, atom: Atom) -> bool:
        """Returns whether `atom` can differ between calls with the same weights."""
        return isinstance(atom, core.Var) and atom in self.dynamic

    def append_function(self, function: Callable[..., Any], *arguments: Atom) -> list[Atom]:
        """Traces `function`, appends its equations, and returns its results."""
        jaxpr = jax.make_jaxpr(function)(*map(get_abstract_array, arguments))
        return self.append_jaxpr(jaxpr, arguments)

    def append_jaxpr(self, jaxpr: Any, arguments: Sequence[Atom]) -> list[Atom]:
        """Appends the equations of an open or closed `jaxpr`, and returns its results."""
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        # One jaxpr may be called many times, so each copy gets new variables.
        renamed: dict[core.Var, Atom] = dict(zip(jaxpr.invars, arguments, strict=True))
        renamed |= {variable: variable for variable in jaxpr.constvars}
        self.constants |= zip(jaxpr.constvars, constants, strict=True)
        for equation in jaxpr.eqns:
            operands = _rename_atoms(equation.invars, renamed)
            results = self._append_equation(equation, operands)
            renamed |= zip(equation.outvars, results, strict=True)
        return _rename_atoms(jaxpr.outvars, renamed)

    def _append_equation(self, equation: core.JaxprEqn, operands: list[Atom]) -> list[Any]:
        is_dynamic = bool(equation.effects) or any(map(self.is_dynamic, operands))
        if is_dynamic and (name := _CALL_PARAMETERS.get(equation.primitive)):
            return self.append_jaxpr(equation.params[name], operands)
        if equation.params.get("branches_platforms") == (("cpu",), None):
            return self.append_jaxpr(self.select_branch(*equation.params["branches"]), operands[1:])
        results = [core.Var(variable.aval) for variable in equation.outvars]
        self.equations.append(equation.replace(invars=operands, outvars=results))
        if is_dynamic:
            self.dynamic.update(results)
        return results

    def select_equations(
        self, results: Iterable[Atom], arguments: Iterable[core.Var], *, effects: bool = False
    ) -> list[core.JaxprEqn]:
        """Returns the equations that compute `results` from `arguments`, and any `effects`."""
        given, selected = set(arguments), []
        required = set(filter_variables(results)) - given
        for equation in reversed(self.equations):
            if required.intersection(equation.outvars) or (effects and equation.effects):
                selected.append(equation)
                required |= set(filter_variables(equation.invars)) - given
        return selected[::-1]

    def evaluate(
        self, results: Sequence[Atom], arguments: dict[core.Var, Any], *, effects: bool = False
    ) -> list[Any]:
        """Computes `results` from the values in `arguments`, which may be tracers."""
        values = self.constants | arguments
        equations = self.select_equations(results, values, effects=effects)
        debug_info = core.DebugInfo("inference", "graph", None, None)
        jaxpr = core.Jaxpr([], list(values), results, equations, debug_info=debug_info)
        return jax.core.eval_jaxpr(jaxpr, [], *values.values())


def select_cpu_branch(cpu_branch: Any, _: Any) -> Any:
    """The `BranchSelector` that compiling for a CPU would apply."""
    return cpu_branch


def select_default_branch(_: Any, default_branch: Any) -> Any:
    """The `BranchSelector` that compiling for an accelerator would apply."""
    return default_branch


def find_largest_activation(function: Callable[..., Any], weights: Any, inputs: Any) -> int:
    """Returns the size of the largest array in `function` that depends on `inputs`, on a CPU."""
    jaxpr = jax.make_jaxpr(function)(weights, inputs)
    graph = Graph(select_cpu_branch, dynamic={jaxpr.jaxpr.invars[-1]})
    graph.append_jaxpr(jaxpr, jaxpr.jaxpr.invars)
    return max(getattr(variable.aval, "size", 1) for variable in graph.dynamic)


def filter_variables(atoms: Iterable[Atom]) -> list[core.Var]:
    """Returns `atoms` without the literals, which are not hashable."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def get_abstract_array(atom: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and the type of `atom`."""
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype, weak_type=atom.aval.weak_type)


def _rename_atoms(atoms: Iterable[Atom], renamed: dict[core.Var, Atom]) -> list[Atom]:
    return [renamed[atom] if isinstance(atom, core.Var) else atom for atom in atoms]
