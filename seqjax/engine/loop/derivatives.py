"""The JVP and the transpose of a step, which are steps again. JAX differentiates; this file rearranges."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop.residuals import choose_residuals
from seqjax.engine.loop.step import Inputs, Outputs, Step, avals, flat, only, regroup, trace
from seqjax.engine.tracing import jaxprs


def is_differentiable(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _joined(first: Any, second: Any) -> Any:
    return type(first)(*([*a, *b] for a, b in zip(first, second, strict=True)))


def _halves(groups: Any, first_like: Any) -> tuple[Any, Any]:
    """Undoes `_joined`."""
    pairs = [(group[: len(like)], group[len(like) :]) for group, like in zip(groups, first_like, strict=True)]
    return type(groups)(*(a for a, _ in pairs)), type(groups)(*(b for _, b in pairs))


def _merged(values: Sequence[Any], chosen: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    source = iter(replacements)
    return [next(source) if replace else value for value, replace in zip(values, chosen, strict=True)]


class Linearized(NamedTuple):
    forward: Step  # the original step, with residuals after its own ys
    tangent: Step  # linear in the tangents; it reads the forward step's inputs and ys by their variables
    tangent_inputs: list[Var]  # one for each perturbed input
    has_tangent: list[bool]  # for each original output


@functools.lru_cache(1024)
def linearize(step: Step, perturbed: tuple[bool, ...]) -> Linearized:
    """Splits the JVP of `step`, by its `perturbed` inputs, into a forward step and a linear one."""
    differentiable = [is_differentiable(atom) for atom in flat(step.outputs)]

    def jvp(both: Inputs) -> Outputs:
        primals, tangents = _halves(both, step.inputs)

        def of_perturbed(*values: Any) -> list[Any]:
            return flat(step(regroup(_merged(flat(primals), perturbed, values), primals)))

        results = jax.jvp(of_perturbed, flat(only(primals, perturbed)), flat(tangents))
        outputs, output_tangents = (regroup(result, step.outputs) for result in results)
        return _joined(outputs, only(output_tangents, differentiable))

    both = trace(jvp, Inputs(*map(avals, _joined(step.inputs, only(step.inputs, perturbed)))))
    inputs, input_tangents = _halves(both.inputs, step.inputs)
    outputs, output_tangents = _halves(both.outputs, step.outputs)

    linear = jaxprs.dependents(both.eqns, flat(input_tangents))
    moves = [not linear.isdisjoint(jaxprs.variables([atom])) for atom in flat(output_tangents)]
    moves[: len(output_tangents.carry)] = [True] * len(output_tangents.carry)
    output_tangents = only(output_tangents, moves)

    primal = Step([e for e in both.eqns if linear.isdisjoint(e.outvars)], inputs, outputs, both.constants)
    _, read = jaxprs.needed(both.eqns, flat(output_tangents), primal.makers)
    residuals = choose_residuals(primal, [var for var in read if var not in linear], step.recompute)
    tangent = both.restricted(
        _joined(inputs._replace(carry=[], xs=[*inputs.xs, *residuals]), input_tangents), output_tangents
    )
    returned = set(jaxprs.variables(outputs.ys))
    saved = [var for var in residuals if var in tangent.inputs.xs and var not in returned]
    outputs = outputs._replace(ys=[*outputs.ys, *saved])
    forward = Step(jaxprs.needed(primal.eqns, flat(outputs))[0], inputs, outputs, both.constants)
    return Linearized(forward, tangent, flat(input_tangents), _merged(differentiable, differentiable, moves))


@functools.lru_cache(1024)
def transpose(step: Step, linear: tuple[bool, ...], has_cotangent: tuple[bool, ...]) -> Step:
    """The transpose of a step that is linear in the marked inputs, which include its carry.

    Its inputs are the other inputs of `step`, each group followed by cotangents: those of the totals are
    shared, and those of the ys are xs. The cotangent of the context accumulates at the end of the carry.
    """
    known = only(step.inputs, [not flag for flag in linear])
    unknown = only(step.inputs, linear)
    outputs = only(step.outputs, has_cotangent)

    def transposed(both: Inputs) -> Outputs:
        values, cotangents = _halves(both, known)
        carry, so_far = cotangents.carry[: len(outputs.carry)], cotangents.carry[len(outputs.carry) :]
        given = step.constants | dict(zip(flat(known), flat(values), strict=True))

        def forward(*args: Any) -> list[Any]:
            return jaxprs.evaluate(
                step.eqns, given | dict(zip(flat(unknown), args, strict=True)), flat(outputs)
            )

        pull_back = jax.linear_transpose(forward, *avals(flat(unknown)))
        found = regroup(pull_back([*carry, *cotangents.xs, *cotangents.shared]), unknown)
        context = [a + b for a, b in zip(so_far, found.context, strict=True)]
        return Outputs([*found.carry, *context], found.xs, found.shared)

    cotangents = Inputs(outputs.totals, [], [*outputs.carry, *unknown.context], outputs.ys)
    types = ([aval.update(weak_type=False) for aval in avals(group)] for group in _joined(known, cotangents))
    return trace(transposed, Inputs(*types))
