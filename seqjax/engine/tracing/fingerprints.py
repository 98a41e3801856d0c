"""Reduces a jaxpr to a hashable value, which is equal for two jaxprs only if they compute the same."""

import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from seqjax.engine import internals
from seqjax.engine.internals import Atom, ClosedJaxpr, Equation, Jaxpr, Literal, Var
from seqjax.engine.tracing.custom_rules import CUSTOM_JVP, CUSTOM_VJP, traced_vjp

RULE_DEPTH = 2  # custom rules call their own function, so they are compared to this order of derivative
RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")  # new objects in every trace
_known: weakref.WeakKeyDictionary[Jaxpr, dict[int, Hashable]] = weakref.WeakKeyDictionary()


class _Identity:
    """Compares a value that has no usable equality by its address, and keeps it alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(jaxpr: Jaxpr, depth: int = RULE_DEPTH) -> Hashable:
    numbers: dict[Var, Hashable] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def of_atom(atom: Atom) -> Hashable:
        return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else numbers[atom]

    parts: list[Hashable] = [tuple(var.aval for var in numbers)]
    for index, eqn in enumerate(jaxpr.eqns):
        parts.append((eqn.primitive, tuple(map(of_atom, eqn.invars)), _of_parameters(eqn, depth)))
        numbers.update({var: (index, i) for i, var in enumerate(eqn.outvars)})
    return (*parts, tuple(map(of_atom, jaxpr.outvars)))


def _of_parameters(eqn: Equation, depth: int) -> Hashable:
    parameters = dict(eqn.params)
    if eqn.primitive.name in (CUSTOM_JVP, CUSTOM_VJP):
        parameters = {name: value for name, value in parameters.items() if name not in RULE_PARAMETERS}
        parameters["rule"] = _of_rule(eqn, depth) if depth else None
    return tuple((name, _of_value(value, depth)) for name, value in parameters.items())


def _of_rule(eqn: Equation, depth: int) -> Hashable:
    try:
        if eqn.primitive.name == CUSTOM_JVP:
            rule, constants = internals.custom_jvp_rule(eqn)
        else:
            closed = traced_vjp(eqn)
            rule, constants = closed.jaxpr, closed.consts
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return _Identity(eqn)
    return fingerprint(rule, depth - 1), tuple(map(_of_constant, constants))


def _of_constant(value: Any) -> Hashable:
    """A NumPy array can change in place, so it is compared by content."""
    if isinstance(value, jax.Array):
        return _Identity(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _of_value(value: Any, depth: int) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        by_depth = _known.setdefault(jaxpr, {})
        if depth not in by_depth:
            by_depth[depth] = fingerprint(jaxpr, depth)
        return by_depth[depth], tuple(map(_of_constant, getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(_of_value(item, depth) for item in value)
    return value if isinstance(value, Hashable) and not isinstance(value, jax.Array) else _Identity(value)
