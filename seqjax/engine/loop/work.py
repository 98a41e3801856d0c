"""Rough measures of how much work an equation is."""

import math
from collections.abc import Iterable

from seqjax.engine.internals import Equation, Var
from seqjax.engine.tracing import jaxprs

MANY_TO_ONE = ("conv_", "reduce", "arg", "cum", "sort", "top_k", "random", "scan", "while")  # as prefixes
FACTORISATIONS = ("cholesky", "lu", "triangular_solve", "custom_linear_solve")
TRANSCENDENTAL = (
    *("exp", "expm1", "log", "log1p", "tanh", "logistic", "pow", "sin", "cos", "erf", "erfc"),
    *("sqrt", "rsqrt", "div", "custom_jvp_call"),
)
LOOKUPS = ("dynamic_slice", "gather", "dynamic_update_slice", "scatter", "scatter-add")
RESHAPES = ("reshape", "broadcast_in_dim", "squeeze")


def contracted_size(dot: Equation) -> int:
    (axes, _), _ = dot.params["dimension_numbers"]
    return math.prod(jaxprs.avals(dot.invars)[0].shape[axis] for axis in axes)


def is_heavy(eqn: Equation) -> bool:
    """Whether each number of the result takes many to compute. That of an outer product does not."""
    name = eqn.primitive.name
    if name == "dot_general":
        return contracted_size(eqn) > 1
    return name.startswith(MANY_TO_ONE) or name in FACTORISATIONS


def is_heavy_or_transcendental(eqn: Equation) -> bool:
    return is_heavy(eqn) or eqn.primitive.name in TRANSCENDENTAL


def byte_count(variables: Iterable[Var]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in jaxprs.avals(variables))


def operations_in_xla(eqn: Equation) -> int:
    """As `operations`, but XLA does the `LOOKUPS` without touching the rest of the array."""
    if eqn.primitive.name not in LOOKUPS:
        return operations(eqn)
    is_read = eqn.primitive.name in ("dynamic_slice", "gather")
    return max(aval.size for aval in jaxprs.avals(eqn.outvars if is_read else eqn.invars[1:]))


def operations(eqn: Equation) -> int:
    """How many multiply-adds take as long."""
    name = eqn.primitive.name
    if name == "dot_general":
        return jaxprs.avals(eqn.outvars)[0].size * contracted_size(eqn)
    if name in RESHAPES:
        return 0
    size = max(aval.size for aval in jaxprs.avals([*eqn.invars, *eqn.outvars]))
    return 10 * size if name in TRANSCENDENTAL else size
