"""The JVP and the transpose of a step, which are steps again. JAX differentiates; this file rearranges."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop import work
from seqjax.engine.loop.residuals import choose_residuals
from seqjax.engine.loop.step import (
    Inputs,
    Outputs,
    Step,
    flat,
    halves,
    joined,
    only,
    regroup,
    trace,
    types_of,
)
from seqjax.engine.loop.work import byte_count
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.jaxprs import avals

T = TypeVar("T")
FEWEST_BYTES_TO_REPLAY = 1024  # of one step's residuals
OPERATIONS_FOR_A_BYTE = 8  # that take as long as writing a byte to fresh memory and reading it back


def is_differentiable(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _merged(values: Sequence[T], chosen: Sequence[bool], replacements: Sequence[T]) -> list[T]:
    source = iter(replacements)
    return [next(source) if replace else value for value, replace in zip(values, chosen, strict=True)]


class Linearized(NamedTuple):
    """A step's JVP as two loops. All three steps name the values that they share by the same variables.

    Attributes:
        forward: the original step, with any saved residuals after its own ys.
        tangent: linear in the tangents. Its first xs are the residuals.
        replay: if the residuals are not saved, the step that makes them again.
        tangent_inputs: one for each perturbed input.
        has_tangent: for each original output.
    """

    forward: Step
    tangent: Step
    replay: Step | None
    tangent_inputs: list[Var]
    has_tangent: list[bool]


@internals.cache
def with_perturbed_carry(step: Step, perturbed: tuple[bool, ...]) -> tuple[bool, ...]:
    """Also marks each carry that a perturbed input reaches in time.

    The others must get no tangent at all: a clock's zero would turn to NaN at `sqrt(0)`.
    """
    reached = set(itertools.compress(flat(step.inputs), perturbed))
    while True:
        for eqn in step.eqns:
            if eqn.primitive.name != "stop_gradient" and not reached.isdisjoint(jaxprs.variables(eqn.invars)):
                reached.update(filter(is_differentiable, eqn.outvars))
        pairs = zip(step.inputs.carry, step.outputs.carry, strict=True)
        carry = {old for old, new in pairs if not reached.isdisjoint(jaxprs.variables([new]))}
        if carry <= reached:
            return tuple(var in reached for var in flat(step.inputs))
        reached |= carry


def _may_have_tangents(step: Step, perturbed: Sequence[bool]) -> list[bool]:
    """For each output."""
    others = [*step.outputs.ys, *step.outputs.totals]
    return [*regroup(perturbed, step.inputs).carry, *map(is_differentiable, others)]


@internals.cache
def linearize(step: Step, perturbed: tuple[bool, ...], may_replay: bool) -> Linearized:
    """Splits the JVP of `step`, by its `perturbed` inputs, into a forward step and a linear one.

    For `h' = tanh(h w + x)`, the JVP is `dh' = (1 - h'^2) (dh w + h dw + dx)`. What reads a tangent goes to
    the linear step. That also needs `1 - h'^2` and `h`: it could be handed those, or any values that they
    follow from, and `choose_residuals` finds the smallest such set, here `h'` and `h`.
    """
    both = _with_tangents(step, perturbed)
    inputs, input_tangents = halves(both.inputs, step.inputs)
    outputs, output_tangents = halves(both.outputs, step.outputs)

    linear = jaxprs.dependents(both.eqns, flat(input_tangents))
    is_nonzero = [not linear.isdisjoint(jaxprs.variables([atom])) for atom in flat(output_tangents)]
    is_nonzero[: len(output_tangents.carry)] = [True] * len(output_tangents.carry)
    output_tangents = only(output_tangents, is_nonzero)
    differentiable = _may_have_tangents(step, perturbed)
    has_tangent = _merged(differentiable, differentiable, is_nonzero)

    primal = Step([e for e in both.eqns if linear.isdisjoint(e.outvars)], inputs, outputs, both.constants)
    _, read = jaxprs.needed(both.eqns, flat(output_tangents), primal.makers)
    wanted = [var for var in read if var not in linear]
    returned = jaxprs.variables(outputs.ys)
    saved = choose_residuals(primal, wanted, None if step.recompute else work.is_heavy, returned)
    replays = may_replay and repays_replay(primal, saved)
    if replays:  # a replay's residuals stay in the cache, so more of them pay
        saved = choose_residuals(primal, wanted, work.is_heavy_or_transcendental, [])

    known = inputs._replace(carry=[], xs=[*saved, *inputs.xs])
    tangent = both.restricted(joined(known, input_tangents), output_tangents)
    saved = [var for var in saved if var in tangent.inputs.xs]
    replay = primal.restricted(inputs, Outputs(outputs.carry, saved, [])) if replays and saved else None
    if replay is None:
        outputs = outputs._replace(ys=[*outputs.ys, *(var for var in saved if var not in returned)])
    forward = Step(jaxprs.needed(primal.eqns, flat(outputs))[0], inputs, outputs, both.constants)
    return Linearized(forward, tangent, replay, flat(input_tangents), has_tangent)


def _with_tangents(step: Step, perturbed: tuple[bool, ...]) -> Step:
    """The step with tangents after the items of each group. No equation makes both a value and a tangent."""
    differentiable = _may_have_tangents(step, perturbed)

    def jvp(both: Inputs[Array]) -> Outputs[Array]:
        primals, tangents = halves(both, step.inputs)

        def of_perturbed(*values: Array) -> list[Array]:
            return flat(step(regroup(_merged(flat(primals), perturbed, values), primals)))

        outputs, push_forward = jax.linearize(of_perturbed, *flat(only(primals, perturbed)))
        output_tangents = regroup(push_forward(*flat(tangents)), step.outputs)
        return joined(regroup(outputs, step.outputs), only(output_tangents, differentiable))

    return trace(jvp, types_of(joined(step.inputs, only(step.inputs, perturbed))))


def repays_replay(step: Step, saved: Sequence[Var]) -> bool:
    """Whether running the recurrence twice more is quicker than a round trip of its residuals to memory."""
    size = byte_count(saved)
    streamed = byte_count([*step.inputs.xs, *step.outputs.ys])
    eqns, _ = jaxprs.needed(step.eqns, [*step.outputs.carry, *saved])
    operations = sum(work.operations(eqn) for eqn in eqns if not step.is_shared(eqn.outvars[0]))
    return size >= max(FEWEST_BYTES_TO_REPLAY, 1.5 * streamed) and operations <= OPERATIONS_FOR_A_BYTE * size


@internals.cache
def transpose(step: Step, linear: tuple[bool, ...], has_cotangent: tuple[bool, ...]) -> Step:
    """The transpose of a step that is linear in the marked inputs, which include its carry.

    Its inputs are the other inputs of `step`, each group followed by cotangents: those of the totals are
    shared, and those of the ys are xs. The cotangent of the context accumulates at the end of the carry.
    """
    known = only(step.inputs, [not flag for flag in linear])
    unknown = only(step.inputs, linear)
    outputs = only(step.outputs, has_cotangent)

    def transposed(both: Inputs[Array]) -> Outputs[Array]:
        values, cotangents = halves(both, known)
        carry, so_far = cotangents.carry[: len(outputs.carry)], cotangents.carry[len(outputs.carry) :]
        given = step.constants | dict(zip(flat(known), flat(values), strict=True))

        def forward(*args: Array) -> list[Array]:
            arguments = dict(zip(flat(unknown), args, strict=True))
            return jaxprs.evaluate(step.eqns, given | arguments, flat(outputs))

        pull_back = jax.linear_transpose(forward, *avals(flat(unknown)))
        pulled = pull_back([*carry, *cotangents.xs, *cotangents.shared])
        # A custom rule may return a wider type than it should.
        found = regroup(map(jnp.asarray, pulled, (aval.dtype for aval in avals(flat(unknown)))), unknown)
        context = [a + b for a, b in zip(so_far, found.context, strict=True)]
        return Outputs([*found.carry, *context], found.xs, found.shared)

    cotangents = Inputs(outputs.totals, [], [*outputs.carry, *unknown.context], outputs.ys)
    types = ([aval.update(weak_type=False) for aval in avals(group)] for group in joined(known, cotangents))
    return trace(transposed, Inputs(*types))
