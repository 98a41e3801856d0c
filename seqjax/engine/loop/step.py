"""The step of a loop: a flat list of equations on one row."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

import jax
from jax import Array

from seqjax.engine.internals import Atom, Aval, Equation, Literal, Var
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.inlining import BodyOf, Inliner, body_of_jit

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """One list for each way in which a loop's operands vary. `Loop` gives their shapes."""

    shared: Sequence[T]  # the same for every row and step
    context: Sequence[T]  # by row
    carry: Sequence[T]  # by row, and replaced at each step
    xs: Sequence[T]  # by row and step


class Outputs(NamedTuple, Generic[T]):
    carry: Sequence[T]
    ys: Sequence[T]  # by row and step
    totals: Sequence[T]  # summed over all rows and steps, as the gradient of a shared operand is


Groups = TypeVar("Groups", bound=tuple[Sequence[Any], ...])  # `Inputs` or `Outputs`


def flat(groups: Iterable[Sequence[T]]) -> list[T]:
    return [item for group in groups for item in group]


@overload
def regroup(items: Iterable[T], like: Inputs[Any]) -> Inputs[T]: ...
@overload
def regroup(items: Iterable[T], like: Outputs[Any]) -> Outputs[T]: ...
def regroup(items: Iterable[T], like: Inputs[Any] | Outputs[Any]) -> Inputs[T] | Outputs[T]:
    """Undoes `flat`, with groups as long as those of `like`."""
    source = iter(items)
    return type(like)(*([next(source) for _ in group] for group in like))


def only(groups: Groups, chosen: Sequence[bool]) -> Groups:
    """The chosen items, still in their groups."""
    flags = iter(chosen)
    return type(groups)(*([item for item in group if next(flags)] for group in groups))


def joined(first: Groups, second: Groups) -> Groups:
    """Each group of `first`, followed by that of `second`."""
    return type(first)(*([*a, *b] for a, b in zip(first, second, strict=True)))


def halves(groups: Groups, first_like: Iterable[Sequence[object]]) -> tuple[Groups, Groups]:
    """Undoes `joined`."""
    pairs = list(zip(groups, map(len, first_like), strict=True))
    return type(groups)(*(each[:n] for each, n in pairs)), type(groups)(*(each[n:] for each, n in pairs))


def types_of(groups: Groups) -> Groups:
    return type(groups)(*map(jaxprs.avals, groups))


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Equations from one row's `inputs` to its `outputs`."""

    eqns: Sequence[Equation]
    inputs: Inputs[Var]
    outputs: Outputs[Atom]
    constants: dict[Var, Any]  # arrays that the equations name directly
    recompute: bool = False  # whether derivatives should redo its products rather than save their results

    def __call__(self, values: Inputs[Array], bind: jaxprs.Bind = jaxprs.bind) -> Outputs[Array]:
        known = self.constants | dict(zip(flat(self.inputs), flat(values), strict=True))
        return regroup(jaxprs.evaluate(self.eqns, known, flat(self.outputs), bind=bind), self.outputs)

    def __repr__(self) -> str:
        return f"Step({' '.join(eqn.primitive.name for eqn in self.eqns)})"

    @functools.cached_property
    def row_values(self) -> set[Var]:
        """The variables that differ from row to row."""
        return jaxprs.dependents(self.eqns, flat(self.inputs[1:]))

    @functools.cached_property
    def makers(self) -> dict[Var, Equation]:
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    def maker(self, atom: Atom) -> Equation | None:
        return None if isinstance(atom, Literal) else self.makers.get(atom)

    def is_shared(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom not in self.row_values

    def restricted(self, inputs: Inputs[Var], outputs: Outputs[Atom]) -> "Step":
        """The part that leads from `inputs` to `outputs`, without the inputs that it does not read."""
        eqns, read = jaxprs.needed(self.eqns, flat(outputs), set(flat(inputs)))
        keep = {*read, *inputs.carry}
        inputs = Inputs(*([var for var in group if var in keep] for group in inputs))
        return dataclasses.replace(self, eqns=eqns, inputs=inputs, outputs=outputs)

    def inlined(self, body_of: BodyOf = body_of_jit) -> "Step":
        """The step with each equation that `body_of` has a jaxpr for replaced by it, and no dead code."""
        inliner = Inliner(body_of)
        outputs = inliner.add(jaxprs.needed(self.eqns, flat(self.outputs))[0], flat(self.outputs))
        return dataclasses.replace(
            self,
            eqns=jaxprs.needed(inliner.eqns, outputs)[0],
            outputs=regroup(outputs, self.outputs),
            constants=self.constants | inliner.constants,
        )


def trace(fun: Callable[[Inputs[Array]], Outputs[Array]], types: Inputs[Aval]) -> Step:
    """Traces `fun` on one row's array types."""
    closed, shapes = jax.make_jaxpr(lambda *args: fun(regroup(args, types)), return_shape=True)(*flat(types))
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    return Step(jaxpr.eqns, regroup(jaxpr.invars, types), regroup(jaxpr.outvars, shapes), constants).inlined()
