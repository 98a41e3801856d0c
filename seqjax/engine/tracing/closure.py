"""A Python function as a pytree: its traced code, compared by content, and the arrays it closes over.

`jax.jit` can take such a value as an argument. A new lambda or new weights then reuse the compiled program,
and a function whose globals have changed never runs stale code.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from seqjax.engine import internals
from seqjax.engine.internals import Atom, ClosedJaxpr, Equation, Jaxpr, Literal
from seqjax.engine.tracing import jaxprs

RULE_DEPTH = 2  # custom JVP rules call themselves, so they are compared to this order of derivative
_fingerprints: weakref.WeakKeyDictionary[Jaxpr, dict[int, Hashable]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that is equal to any other with the same equations."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    out_tree: Any
    fingerprint: Hashable = dataclasses.field(repr=False, hash=False)
    digest: int  # the fingerprint's hash, taken once


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    consts: list[Any]
    code: Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        return self.code.out_tree.unflatten(jaxprs.call(self.code.jaxpr, self.consts + jax.tree.leaves(args)))

    def with_shared(self, change: Callable[[Any], Any]) -> Callable[..., Any]:
        """The function with `change` applied, once and now, to the values that no argument affects."""
        code, types = self.code, [var.aval for var in self.code.jaxpr.invars]
        flat = jaxprs.trace_flat(lambda *args: jaxprs.call(code.jaxpr, [*self.consts, *args]), types, ["jit"])
        jaxpr = flat.jaxpr
        prelude, shared, later = jaxprs.split_invariant(jaxpr.eqns, jaxpr.invars, jaxpr.outvars)
        values = jaxprs.evaluate(prelude, dict(zip(jaxpr.constvars, flat.consts, strict=True)), shared)
        known = dict(zip(shared, map(change, values), strict=True))

        def changed(*args: Any) -> Any:
            given = dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))
            return code.out_tree.unflatten(jaxprs.evaluate(later, known | given, jaxpr.outvars))

        return changed

    @property
    def reads_arguments(self) -> bool:
        jaxpr = self.code.jaxpr
        return not jaxprs.dependents(jaxpr.eqns, jaxpr.invars).isdisjoint(jaxprs.variables(jaxpr.outvars))

    @property
    def out_avals(self) -> Any:
        return self.code.out_tree.unflatten([atom.aval for atom in self.code.jaxpr.outvars])


def close(fun: Callable[..., Any], *avals: Any) -> Closure:
    """Traces `fun` on pytrees of array types."""
    # JAX caches traces by function, which would miss a change in what `fun` closes over.
    closed, shapes = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*avals)
    key = _of_jaxpr(closed.jaxpr, RULE_DEPTH)
    code = Code(internals.without_values(closed), jax.tree.structure(shapes), key, hash(key))
    return Closure(list(closed.consts), code)


class _Identity:
    """Compares a value that has no usable equality by its address, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _of_jaxpr(jaxpr: Any, depth: int) -> Hashable:
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def of_atom(atom: Atom) -> Hashable:
        return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else numbers[atom]

    parts: list[Hashable] = [tuple(var.aval for var in numbers)]
    for index, eqn in enumerate(jaxpr.eqns):
        parts.append((eqn.primitive, tuple(map(of_atom, eqn.invars)), _of_params(eqn, depth)))
        numbers.update({var: (index, i) for i, var in enumerate(eqn.outvars)})  # type: ignore[misc]
    return (*parts, tuple(map(of_atom, jaxpr.outvars)))


def _of_params(eqn: Equation, depth: int) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name == "custom_jvp_call":  # its rule is a new object in every trace
        params["jvp_jaxpr_fun"] = _of_rule(eqn, depth)
    return tuple((name, _of_value(value, depth)) for name, value in params.items())


def _of_rule(eqn: Equation, depth: int) -> Hashable:
    if not depth:
        return None
    try:
        rule, consts = internals.custom_jvp_rule(eqn)
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return _Identity(eqn)
    return _of_jaxpr(rule, depth - 1), tuple(map(_Identity, consts))


def _of_value(value: Any, depth: int) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        known = _fingerprints.setdefault(jaxpr, {})
        if depth not in known:
            known[depth] = _of_jaxpr(jaxpr, depth)
        return known[depth], tuple(map(_Identity, getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(_of_value(item, depth) for item in value)
    return value if isinstance(value, Hashable) and not isinstance(value, jax.Array) else _Identity(value)
