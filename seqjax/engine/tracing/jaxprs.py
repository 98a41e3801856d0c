"""Small tools for lists of jaxpr equations."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import jax

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Aval, Equation, Literal, Var, bind, called_jaxpr

Bind = Callable[[Equation, Sequence[Any]], Sequence[Any]]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The distinct variables among `atoms`, in order."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def avals(atoms: Iterable[Atom]) -> list[Aval]:
    return [atom.aval for atom in atoms]


def made_by(eqns: Iterable[Equation]) -> set[Var]:
    return {var for eqn in eqns for var in eqn.outvars}


def reads_an_rbg_key(eqn: Equation) -> bool:
    """What such a key draws depends on how the equation is batched."""
    return any("rbg" in str(aval.dtype) for aval in avals(eqn.invars))


def evaluate(
    eqns: Iterable[Equation],
    known: Mapping[Var, Any],
    outputs: Iterable[Atom],
    inline: Collection[str] = (),
    bind: Bind = bind,
) -> list[Any]:
    """Runs equations on `known` values. Calls whose primitive is named in `inline` are entered."""
    values = dict(known)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in eqns:
        args = [read(atom) for atom in eqn.invars]
        with internals.at_source_of(eqn):
            if eqn.primitive.name in inline:
                results: Sequence[Any] = call_closed(called_jaxpr(eqn), args, inline, bind)
            else:
                results = bind(eqn, args)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in outputs]


def call(jaxpr: Any, args: Sequence[Any], inline: Collection[str] = (), bind: Bind = bind) -> list[Any]:
    """Runs a jaxpr on its constants and arguments."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))
    return evaluate(jaxpr.eqns, known, jaxpr.outvars, inline, bind)


def call_closed(
    closed: Any, args: Sequence[Any], inline: Collection[str] = (), bind: Bind = bind
) -> list[Any]:
    """`call` for a jaxpr that holds its constants, or has none."""
    return call(getattr(closed, "jaxpr", closed), [*getattr(closed, "consts", ()), *args], inline, bind)


def trace_flat(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval], inline: Collection[str]) -> Any:
    """The closed jaxpr of `fun`, with the calls named in `inline` replaced by their bodies."""
    closed = jax.make_jaxpr(fun)(*avals)
    if not any(eqn.primitive.name in inline for eqn in closed.jaxpr.eqns):
        return closed
    return jax.make_jaxpr(lambda *args: call(closed.jaxpr, [*closed.consts, *args], inline))(*avals)


def dependents(eqns: Iterable[Equation], seeds: Iterable[Var]) -> set[Var]:
    """The `seeds` and every variable computed from them."""
    found = set(seeds)
    for eqn in eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def split_invariant(
    eqns: Sequence[Equation],
    arguments: Iterable[Var],
    outputs: Iterable[Atom],
    stays: Callable[[Equation], bool] = lambda eqn: False,
) -> tuple[list[Equation], list[Var], list[Equation]]:
    """Splits off what no argument or side effect touches: its equations, its results, and the rest.

    An equation for which `stays` holds is left with the rest, and so is all that is computed from it.
    """
    pinned = made_by(eqn for eqn in eqns if eqn.effects or stays(eqn))
    varies = dependents(eqns, [*arguments, *pinned])
    rest = [eqn for eqn in eqns if eqn.effects or not varies.isdisjoint(eqn.outvars)]
    read = variables([*outputs, *(atom for eqn in rest for atom in eqn.invars)])
    invariant = [var for var in read if var not in varies]
    return needed(eqns, invariant)[0], invariant, rest


def needed(
    eqns: Sequence[Equation], outputs: Iterable[Atom], given: Container[Var] = ()
) -> tuple[list[Equation], list[Var]]:
    """The equations that compute `outputs` when the `given` values are at hand, and the values they read."""
    wanted, kept = dict.fromkeys(variables(outputs)), []
    for eqn in reversed(eqns):
        if any(var in wanted and var not in given for var in eqn.outvars):
            kept.append(eqn)
            wanted.update(dict.fromkeys(variables(eqn.invars)))
    made = made_by(kept)
    return kept[::-1], [var for var in wanted if var not in made]
