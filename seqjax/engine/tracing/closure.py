"""A Python function as a pytree: its traced code, compared by content, and the values it closes over.

`jax.jit` can take such a value as an argument. A new lambda, new weights or a new Python float then reuse the
compiled program, and a function whose globals have changed never runs stale code.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array

from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.custom_rules import has_nonlinear_vjp
from seqjax.engine.tracing.fingerprints import fingerprint
from seqjax.engine.tracing.inlining import lift_values

PyTree = Any


@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that is equal to any other with the same equations."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    out_tree: jax.tree_util.PyTreeDef
    fingerprint: Hashable = dataclasses.field(repr=False, hash=False)
    digest: int  # the fingerprint's hash, taken once


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    consts: list[Array]
    code: Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: PyTree) -> PyTree:
        return self.code.out_tree.unflatten(jaxprs.call(self.code.jaxpr, self.consts + jax.tree.leaves(args)))

    def with_shared(self, change: Callable[[Array], Array]) -> Callable[..., PyTree]:
        """The function with `change` applied, once and now, to the values that no argument affects."""
        jaxpr = self.code.jaxpr
        prelude, shared, rest = jaxprs.split_invariant(
            jaxpr.eqns, jaxpr.invars, jaxpr.outvars, stays=has_nonlinear_vjp
        )
        values = jaxprs.evaluate(prelude, dict(zip(jaxpr.constvars, self.consts, strict=True)), shared)
        known = dict(zip(shared, map(change, values), strict=True))

        def changed(*args: PyTree) -> PyTree:
            given = dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))
            return self.code.out_tree.unflatten(jaxprs.evaluate(rest, known | given, jaxpr.outvars))

        return changed

    @property
    def reads_arguments(self) -> bool:
        jaxpr = self.code.jaxpr
        return not jaxprs.dependents(jaxpr.eqns, jaxpr.invars).isdisjoint(jaxprs.variables(jaxpr.outvars))

    @property
    def out_avals(self) -> PyTree:
        return self.code.out_tree.unflatten(jaxprs.avals(self.code.jaxpr.outvars))


def close(fun: Callable[..., PyTree], *avals: PyTree) -> Closure:
    """Traces `fun` on pytrees of array types."""
    # JAX caches traces by function, which would miss a change in what `fun` closes over.
    closed, shapes = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*avals)
    return closure_of(closed, jax.tree.structure(shapes))


def closure_of(closed: Any, out_tree: jax.tree_util.PyTreeDef) -> Closure:
    """From a closed jaxpr, and the structure of its results."""
    jaxpr, values = lift_values(closed)
    key = fingerprint(jaxpr)
    return Closure(values, Code(jaxpr, out_tree, key, hash(key)))
