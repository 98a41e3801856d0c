"""The reasons to leave a scan as it is. Each check raises `Unsupported`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from seqjax.engine import internals, jaxprs
from seqjax.engine.internals import Equation
from seqjax.engine.ir.equations import obstacle
from seqjax.engine.loop import work
from seqjax.engine.loop.normalise import CALLS
from seqjax.engine.loop.partition import Partition
from seqjax.engine.loop.refusals import Unsupported, refusal
from seqjax.engine.loop.step import Step, flat
from seqjax.engine.tracing.custom_rules import has_effects_in_vjp, has_nonlinear_vjp
from seqjax.fusion.records import Scan, Target
from seqjax.fusion.rows import Level

FEWEST_STEPS = 4  # fewer do not repay the call of a kernel
OPAQUE = ("callback", "ffi_call", "pallas_call", "custom_vmap", "custom_partitioning")  # within their names
MOST_IDLE_WORK = 0.5  # in branches that a step may not take, as a share of the body's
MOST_WORK_OUTSIDE = 2  # times that in the loop
OPERATIONS_FOR_A_DRAW = 50
SMALL_BYTES = 2**25  # in all steps, which are never too many to hold
MOST_STACKED = 3  # times the bytes of the scan's own xs and ys


def operands(scan: Scan, target: Target) -> None:
    types = jaxprs.avals([*flat(scan.inputs), *flat(scan.outputs)])
    if target.implementation == "scan":
        raise Unsupported("as requested")
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in types):
        raise Unsupported("an operand is not an array")
    if not all(isinstance(n, int) for n in [scan.length, *flat(aval.shape for aval in types)]):
        raise Unsupported("an operand has a symbolic shape")
    if scan.length < FEWEST_STEPS:
        raise Unsupported("so few steps do not repay the call of a kernel")
    for mesh in [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types)]:
        left_to_xla = [*mesh.explicit_axes, *(mesh.auto_axes if target.platform == "cpu" else ())]
        if any(mesh.shape[axis] > 1 for axis in left_to_xla):
            raise Unsupported("XLA cannot divide a kernel among devices. Put the scan in a `shard_map`")


def body(jaxpr: Any, target: Target) -> None:
    """The body as it was traced. The engine runs every branch of a `cond`, where the scan runs one."""
    idle = 0
    for eqn in _all_equations(jaxpr):
        name = eqn.primitive.name
        if any(part in name for part in OPAQUE):
            raise Unsupported(f"its body holds a `{name}`, which must be called step by step")
        if has_effects_in_vjp(eqn):
            raise Unsupported("the backward rule of a `custom_vjp` has side effects")
        if name == "rng_bit_generator" or jaxprs.reads_an_rbg_key(eqn):
            raise Unsupported("what an `rbg` key draws depends on how its steps are batched")
        if name == "cond" and not eqn.params.get("branches_platforms"):
            amounts = list(map(_work_in, eqn.params["branches"]))
            idle += sum(amounts) - min(amounts)
            leaves = flat(list(_plain_equations(branch)) for branch in eqn.params["branches"])
            if target.implementation is None and any(map(obstacle, leaves)):
                raise Unsupported("every step would run a branch of a `cond` that the kernel does not serve")
    if target.implementation is None and idle > MOST_IDLE_WORK * _work_in(jaxpr):
        raise Unsupported("every step would run all the branches of a `cond`, which are most of its work")


def _all_equations(jaxpr: Any) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in internals.jaxprs_in_params(eqn.params):
            yield from _all_equations(inner)


def _plain_equations(jaxpr: Any) -> Iterator[Equation]:
    return (eqn for eqn in _all_equations(jaxpr) if eqn.primitive.name not in (*CALLS, "cond", "scan"))


def _work_in(jaxpr: Any) -> int:
    return sum(map(_operations, _plain_equations(jaxpr)))


def _operations(eqn: Equation) -> int:
    if eqn.primitive.name == "random_bits":
        return OPERATIONS_FOR_A_DRAW * jaxprs.avals(eqn.outvars)[0].size
    return work.operations_in_xla(eqn) if eqn.outvars else 0


def straight_line(step: Step) -> None:
    for eqn in step.eqns:
        if eqn.primitive.name in ("scan", "while"):
            raise refusal(eqn, "its body holds a long loop")
        if step.is_shared(eqn.outvars[0]) and has_nonlinear_vjp(eqn):
            raise refusal(eqn, "a `custom_vjp` of the weights alone must see each step's gradient")


def collectives(core: Step) -> None:
    """The `psum` of a weight's gradient is none of these: it is taken once, of the total."""
    for eqn in core.eqns:
        if eqn.effects:
            raise Unsupported(f"its body holds the collective `{eqn.primitive.name}`")


def repeated_rules(levels: Sequence[Level]) -> None:
    for step, axis_class in levels:
        for eqn in step.eqns:
            is_repeated = axis_class.divisor > 1 and axis_class.axes.keys().isdisjoint(eqn.outvars)
            if is_repeated and has_nonlinear_vjp(eqn):
                raise refusal(eqn, "a `custom_vjp` must see the summed gradient of all rows")


def _outside(core: Step, parts: Partition) -> list[Equation]:
    """What runs before or after the loop, for all steps at once."""
    return [eqn for eqn in [*parts.before.eqns, *parts.after.eqns] if not core.is_shared(eqn.outvars[0])]


def work_outside(core: Step, parts: Partition, target: Target) -> None:
    """But for matrix products, XLA is slower on all steps at once than on one that stays in the cache."""
    amount = sum(_operations(eqn) for eqn in _outside(core, parts) if eqn.primitive.name != "dot_general")
    if target.implementation is None and amount > MOST_WORK_OUTSIDE * sum(map(_operations, parts.loop.eqns)):
        raise Unsupported("most of its work, such as drawing random numbers, would stay with XLA")


def memory(scan: Scan, core: Step, parts: Partition, levels: Sequence[Level], rows: int) -> None:
    """What the scan made and dropped at each step may now be held for all steps at once."""
    own = jaxprs.variables([*scan.inputs.xs, *scan.outputs.ys])
    largest = max((work.byte_count([var]) for var in jaxprs.made_by(_outside(core, parts))), default=0)
    streamed = jaxprs.variables([*parts.loop.inputs.xs, *parts.loop.outputs.ys])
    by_row = levels[0].axis_class.axes
    held = rows + largest  # a mask, and XLA's largest array
    held += sum(work.byte_count([var]) * (1 if var in by_row else rows) for var in streamed if var not in own)

    # A table that the steps index, or an array that they write to, takes the place of xs or ys.
    tables = work.byte_count([*scan.inputs.shared, *scan.inputs.carry]) // scan.length
    if held * scan.length > SMALL_BYTES and held > MOST_STACKED * (work.byte_count(own) + tables):
        raise Unsupported(f"it would hold {held * scan.length / 1e6:,.0f} MB that the scan does not")
