"""Replaces equations by jaxprs in place. It renames variables and traces nothing, so it is quick."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Equation, Jaxpr, Literal, Var
from seqjax.engine.tracing.custom_rules import CUSTOM_VJP, with_frozen_rule

# From an equation and those before it to the jaxpr that takes its place, or None to keep it.
BodyOf = Callable[[Equation, Sequence[Equation]], Any]
STRUCTURAL_NUMBERS = (0, 0.5, 1, 2, np.inf)  # masks, pads and powers: few are annealed, and many fold away


def body_of_jit(eqn: Equation, _: Sequence[Equation]) -> Any:
    return internals.called_jaxpr(eqn) if eqn.primitive.name == "jit" else None


class Inliner:
    """Collects equations, with those that `body_of` has a jaxpr for replaced by it, at any depth.

    Attributes:
        eqns: the equations so far.
        constants: the arrays that the inlined jaxprs closed over.
    """

    def __init__(self, body_of: BodyOf = body_of_jit) -> None:
        self._body_of = body_of
        self.eqns: list[Equation] = []
        self.constants: dict[Var, Any] = {}

    def add(self, eqns: Iterable[Equation], outputs: Iterable[Atom]) -> list[Atom]:
        """Adds equations under their own variables, and returns what now stands for `outputs`."""
        return self._add(eqns, outputs, {}, is_copy=False, caller=None)

    def _add(
        self,
        eqns: Iterable[Equation],
        outputs: Iterable[Atom],
        renamed: dict[Var, Atom],
        is_copy: bool,
        caller: Equation | None,
    ) -> list[Atom]:
        """`caller` is the user's call of the JAX function that these equations belong to, if any."""

        def read(atom: Atom) -> Atom:
            return self._literal(atom, caller) if isinstance(atom, Literal) else renamed.get(atom, atom)

        for original in eqns:
            eqn = original.replace(
                invars=[read(atom) for atom in original.invars],
                outvars=[Var(var.aval) for var in original.outvars] if is_copy else original.outvars,
                source_info=(caller or original).source_info,
            )
            body = self._body_of(eqn, self.eqns)
            results = self._keep(eqn) if body is None else self._enter(eqn, body, caller)
            renamed.update(zip(original.outvars, results, strict=True))
        return [read(atom) for atom in outputs]

    def _enter(self, eqn: Equation, body: Any, caller: Equation | None) -> list[Atom]:
        jaxpr = getattr(body, "jaxpr", body)
        constants = [Var(var.aval) for var in jaxpr.constvars]
        self.constants.update(zip(constants, getattr(body, "consts", ()), strict=True))
        renamed = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *eqn.invars], strict=True))
        if caller is None and any(
            map(internals.is_from_jax, [jaxpr, *internals.jaxprs_in_params(eqn.params)])
        ):
            caller = eqn
        return self._add(jaxpr.eqns, jaxpr.outvars, renamed, is_copy=True, caller=caller)

    def _keep(self, eqn: Equation) -> Sequence[Atom]:
        self.eqns.append(eqn)
        return eqn.outvars

    def _literal(self, literal: Literal, caller: Equation | None) -> Atom:
        return literal


class _Lifter(Inliner):
    """Also turns the user's Python floats into constants, one for each value, and freezes custom rules."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[tuple[Any, bytes], Var] = {}

    def _literal(self, literal: Literal, caller: Equation | None) -> Atom:
        aval: Any = literal.aval
        if caller is not None or aval.shape or not jnp.issubdtype(aval.dtype, jnp.inexact):
            return literal
        value = np.asarray(literal.val, aval.dtype)
        if abs(value) in STRUCTURAL_NUMBERS or np.isnan(value):
            return literal
        var = self._numbers.setdefault((aval, value.tobytes()), Var(aval))
        self.constants[var] = value
        return var

    def _keep(self, eqn: Equation) -> Sequence[Atom]:
        """A checkpoint stays a call, so what its body holds becomes further arguments of it."""
        if eqn.primitive.name == internals.CHECKPOINT and isinstance(eqn.params["prevent_cse"], bool):
            body, inner = internals.called_jaxpr(eqn), _Lifter()
            outputs = inner.add(body.eqns, body.outvars)
            body = body.replace(invars=[*inner.constants, *body.invars], eqns=inner.eqns, outvars=outputs)
            eqn = eqn.replace(invars=[*inner.constants, *eqn.invars], params=eqn.params | {"jaxpr": body})
            self.constants |= inner.constants
        return super()._keep(with_frozen_rule(eqn) if eqn.primitive.name == CUSTOM_VJP else eqn)


def lift_values(closed: Any) -> tuple[Jaxpr, list[Any]]:
    """Separates a closed jaxpr into code, and all the values that may differ in its next trace.

    Those are the arrays that it or an inner `jit` closes over, and Python floats such as an annealed rate.
    """
    jaxpr = closed.jaxpr
    if jaxpr.effects:  # an effect names its operand by position
        return internals.rebuilt(jaxpr, jaxpr.constvars), list(closed.consts)
    lifter = _Lifter()
    outputs = lifter.add(jaxpr.eqns, jaxpr.outvars)
    code = internals.rebuilt(jaxpr, [*jaxpr.constvars, *lifter.constants], eqns=lifter.eqns, outvars=outputs)
    return code, [*closed.consts, *lifter.constants.values()]
