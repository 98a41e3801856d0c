"""Divides a step along an independent class of axes, cuts its operands to match, and joins its results."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.loop import batching, custom_calls
from seqjax.engine.loop.axes import AxisClass, Call
from seqjax.engine.loop.batching import Mapped
from seqjax.engine.loop.finalize import CUSTOM_CALLS
from seqjax.engine.loop.links import shape_of
from seqjax.engine.loop.refusals import refusal
from seqjax.engine.loop.step import Inputs, Outputs, Step
from seqjax.engine.tracing import jaxprs

SHAPES_OF_RESULTS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


class Division:
    """One of `parts` equal parts of the steps in which the variables have these `axes`."""

    def __init__(self, axes: Mapping[Var, int], parts: int, pointwise: Container[str]) -> None:
        self._axes: Mapping[Any, int] = axes
        self._parts, self._pointwise = parts, pointwise
        self._smaller = {
            var: Var(var.aval.update(shape=self._divided(shape_of(var), var))) for var in self._axes
        }

    def __call__(self, step: Step) -> Step:
        inputs, outputs = Inputs(*map(self._renamed, step.inputs)), Outputs(*map(self._renamed, step.outputs))
        return Step([*map(self._equation, step.eqns)], inputs, outputs, step.constants, step.recompute)

    def _divided(self, shape: Sequence[int], var: Atom) -> tuple[int, ...]:
        return tuple(
            size // self._parts if axis == self._axes[var] else size for axis, size in enumerate(shape)
        )

    def _renamed(self, atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else self._smaller.get(atom, atom) for atom in atoms]

    def _equation(self, eqn: Equation) -> Equation:
        divided = [var for var in jaxprs.variables([*eqn.invars, *eqn.outvars]) if var in self._axes]
        if not divided:
            return eqn
        params = (
            self._of_call(eqn, divided) if eqn.primitive.name in CUSTOM_CALLS else self._sizes(eqn, divided)
        )
        return eqn.replace(
            invars=self._renamed(eqn.invars), outvars=self._renamed(eqn.outvars), params=params
        )

    def _sizes(self, eqn: Equation, divided: Sequence[Var]) -> dict[str, Any]:
        params, name = dict(eqn.params), SHAPES_OF_RESULTS.get(eqn.primitive.name)
        if name is not None:
            params[name] = self._divided(params[name], eqn.outvars[0])
        if (
            "slice_sizes" in params and eqn.invars[0] is divided[0]
        ):  # an axis of a batch of look-ups has size 1
            params["slice_sizes"] = tuple(
                max(size, 1) for size in self._divided(params["slice_sizes"], divided[0])
            )
        return params

    def _of_call(self, eqn: Equation, divided: Sequence[Var]) -> dict[str, Any]:
        call = Call(eqn, self._pointwise)
        found = call.independent(*((var, self._axes[var]) for var in divided))
        if found is None or found.divisor % self._parts:
            raise refusal(eqn, "a custom derivative mixes the rows")
        division = Division(found.axes, self._parts, self._pointwise)
        steps = [functools.cache(functools.partial(division, part.step)) for part in call.parts]
        return custom_calls.parameters_from(eqn, steps, jaxprs.avals(self._renamed(eqn.invars)))


def cut(a: Array, var: Any, axis_class: AxisClass, parts: int) -> Mapped:
    """An operand, which may have leading axes that `var` lacks, with one more for the parts."""
    if var not in axis_class.axes:
        return Mapped(a, None)
    axis = a.ndim - var.aval.ndim + axis_class.axes[var]
    return Mapped(a.reshape(*a.shape[:axis], parts, -1, *a.shape[axis + 1 :]), axis)


def join(result: Mapped, atom: Atom, axis_class: AxisClass) -> Array:
    """A whole result, from that of each part."""
    a, by_part = result
    assert by_part is not None
    if not isinstance(atom, Literal) and atom in axis_class.axes:
        axis = a.ndim - 1 - atom.aval.ndim + axis_class.axes[atom]
        return jax.lax.collapse(jnp.moveaxis(a, by_part, axis), axis, axis + 2)
    if not isinstance(atom, Literal) and atom in axis_class.sums:
        return batching.sum_over(a, by_part)
    return jax.lax.index_in_dim(a, 0, by_part, keepdims=False)
