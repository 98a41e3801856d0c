"""The way into the engine: which steps it serves, and how closures become operands of its primitive."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals, primitive
from seqjax.engine.backends import choice
from seqjax.engine.backends.choice import Choice
from seqjax.engine.loop.contract import KernelUse, Loop
from seqjax.engine.loop.step import (
    Inputs,
    Outputs,
    Step,
    Unsupported,
    as_matrix_product,
    avals,
    describe,
    flat,
    hoist,
    trace,
)
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.closure import Closure, Code

MOST_WEIGHTS_TO_COPY = 1_000_000  # on a CPU, one direction with more than this keeps the cores busy alone


@functools.lru_cache(1024)
def _stage(code: Code, carry: int, context: int) -> tuple[Step, Callable[[Sequence[Any]], list[Any]]]:
    """The step of a closure `(carry, x, context) -> (carry, y)`, given how many leaves those two have."""
    jaxpr = code.jaxpr
    arguments = avals(jaxpr.invars)
    first_context = len(arguments) - context
    types = Inputs(
        avals(jaxpr.constvars), arguments[first_context:], arguments[:carry], arguments[carry:first_context]
    )

    def fun(values: Inputs) -> Outputs:
        out = jaxprs.call(jaxpr, [*values.shared, *values.carry, *values.xs, *values.context], inline=["jit"])
        return Outputs(out[:carry], out[carry:], [])

    step = trace(fun, types)
    recompute = any(eqn.primitive.name == internals.CHECKPOINT for eqn in step.eqns)
    step, prepare = hoist(trace(step, types, inline=["jit", internals.CHECKPOINT]) if recompute else step)
    return dataclasses.replace(step, recompute=recompute), prepare


def _staged(step: Closure, carry: Any, context: Any) -> tuple[Step, Callable[[Sequence[Any]], list[Any]]]:
    return _stage(step.code, len(jax.tree.leaves(carry)), len(jax.tree.leaves(context)))


def has_ordinary_arrays(tree: Any) -> bool:
    """Whether no array is empty or of symbolic shape. Those are left to `lax.scan`."""
    return all(isinstance(n, int) and n for a in jax.tree.leaves(tree) for n in jax.typeof(a).shape)


def _check(step: Closure, carry: Any, xs: Any, context: Any) -> None:
    """Raises `Unsupported` unless the engine can run this step on these operands. `carry` may be types."""
    if not has_ordinary_arrays((step, xs, context)):
        raise Unsupported("an operand is empty or has a symbolic shape")
    if step.code.jaxpr.effects:
        raise Unsupported("the step has side effects or collectives")
    staged, _ = _staged(step, carry, context)
    if not all(aval.size for aval in avals(flat(staged.outputs))):
        raise Unsupported("the carry or an output is empty")
    if len({internals.varying_axes([aval]) for aval in avals(flat(staged.inputs))}) > 1:
        raise Unsupported("a value that the step closes over varies over other mesh axes than its inputs")
    for eqn in staged.eqns:
        if eqn.primitive.name != "custom_jvp_call" and any(internals.jaxprs_in_params(eqn.params)):
            raise Unsupported(f"the step contains `{eqn.primitive.name}`")
        # The gradient of such an operand would be held in full for every row and step.
        by_row = [atom for atom in [*eqn.invars, *eqn.outvars] if not staged.is_shared(atom)]
        largest = max(aval.size for aval in avals(by_row))
        if any(aval.size > largest for aval in avals(eqn.invars)) and not as_matrix_product(staged, eqn):
            raise Unsupported(f"{describe(eqn)} reads a large shared array, and is no vector-matrix product")


def choose(
    step: Closure, carry: Any, xs: Any, context: Any, shape: tuple[int, int], name: str | None
) -> Choice:
    """How to run a step on `shape`, (rows, steps), given the `name` of the implementation asked for."""
    if name == "scan":
        return Choice("scan", "as requested")
    try:
        _check(step, carry, xs, context)
    except Unsupported as why:
        return Choice("scan", str(why))
    return choice.choose(_staged(step, carry, context)[0], *shape, name)


def report(
    step: Closure, carry: Any, xs: Any, context: Any, shape: tuple[int, int], name: str | None, stages: bool
) -> list[str]:
    """What there is to say of a step beyond the `Choice`: with `stages`, its equations."""
    return [str(step.code.jaxpr)] if stages else []


def can_share_a_loop(steps: Sequence[Closure]) -> bool:
    """Whether closures should run as tracks of one loop, which takes one code and a copy of their weights."""
    weights = sum(jax.typeof(a).size for a in steps[0].consts)
    copy_pays = weights <= MOST_WEIGHTS_TO_COPY or choice.default_platform() != "cpu"
    return copy_pays and len({closure.code for closure in steps}) == 1


def scan(
    steps: Sequence[Closure],
    carries: Sequence[Any],
    xs: Sequence[Any],
    mask: Array | None,
    context: Any,
    reverse: tuple[bool, ...],
    kernel: KernelUse,
) -> tuple[Any, Any]:
    """Runs closures of one code side by side, each as a track with its own carry, inputs and direction.

    Operands are pytrees of `[rows, time, ...]` or `[rows, ...]`. Returns the final carries as
    `[rows, tracks, ...]` and the outputs as `[rows, time, tracks, ...]`.
    """
    step, prepare = _staged(steps[0], carries[0], context)

    def side_by_side(trees: Sequence[Any], axis: int) -> list[Array]:
        return [jnp.stack(leaves, axis) for leaves in zip(*map(jax.tree.leaves, trees), strict=True)]

    def by_step(leaves: Sequence[Array]) -> Array:
        return jnp.stack(leaves[:1] if all(leaf is leaves[0] for leaf in leaves) else leaves, 2)

    inputs = Inputs(
        shared=side_by_side([prepare(closure.consts) for closure in steps], 0),
        context=side_by_side([context] * len(steps), 1),
        carry=side_by_side(carries, 1),
        xs=[by_step(leaves) for leaves in zip(*map(jax.tree.leaves, xs), strict=True)],
    )
    real = jnp.ones(inputs.xs[0].shape[:2], bool) if mask is None else mask
    real = internals.vary(real, internals.varying_axes([jax.typeof(inputs.xs[0])]))
    loop = Loop(step, reverse, ragged=mask is not None, kernel=kernel)
    return steps[0].code.out_tree.unflatten(flat(primitive.run(loop, real[..., None], inputs)))
