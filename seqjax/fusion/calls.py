"""A `scan` equation with its operands in groups, and the equation that runs it on the engine."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from seqjax.engine import Choice, internals, jaxprs
from seqjax.engine.internals import Atom, Equation, Var
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.tracing.closure import closure_of
from seqjax.fusion import run
from seqjax.fusion.plan import plan
from seqjax.fusion.records import Scan, Target


class ScanCall(NamedTuple):
    """`body` is a closed jaxpr. `eqn` is the scan that was traced, whose length and direction it has."""

    eqn: Equation
    body: Any
    consts: Sequence[Atom]
    carry: Sequence[Atom]
    xs: Sequence[Atom]
    finals: Sequence[Var]
    ys: Sequence[Var]


class Replacement(NamedTuple):
    eqn: Equation
    rows: int
    choice: Choice


def call_of(scan: Equation) -> ScanCall:
    consts, carry = internals.scan_operand_counts(scan)
    operands = scan.invars[:consts], scan.invars[consts : consts + carry], scan.invars[consts + carry :]
    return ScanCall(scan, scan.params["jaxpr"], *operands, scan.outvars[:carry], scan.outvars[carry:])


def on_the_engine(call: ScanCall, time_major: bool, target: Target) -> Replacement:
    """A `jit` with the operands and the results of the scan. Raises `Unsupported` if it is to stay."""
    eqn, operands, results = call.eqn, [*call.consts, *call.carry, *call.xs], [*call.finals, *call.ys]
    if internals.has_side_effects(eqn):
        raise Unsupported("its body has side effects")
    with internals.as_traced(eqn):
        closure = closure_of(call.body, jax.tree.structure([0] * len(results)))
        scan = Scan(
            closure.code, len(call.consts), len(call.carry), eqn.params["length"], eqn.params["reverse"]
        )
        planned = plan(scan, target, internals.bound_axes())
        if isinstance(planned, str):
            raise Unsupported(planned)
        function = functools.partial(run.fused_scan, closure.consts, plan=planned, time_major=time_major)
        try:
            traced = jax.make_jaxpr(function)(*jaxprs.avals(operands))
            if traced.consts:  # the equation must hold them, as the scan did
                traced = jax.make_jaxpr(jax.jit(function))(*jaxprs.avals(operands))
        except Exception as error:  # a scan that stays is always right
            raise Unsupported(f"JAX refuses its body on one row: {error!r}") from error
    if not all(map(internals.is_same_type, traced.out_avals, jaxprs.avals(results))):
        raise Unsupported("its results vary over different mesh axes")
    (jit,), renamed = traced.jaxpr.eqns, dict(zip(traced.jaxpr.invars, operands, strict=True))
    invars = [renamed[atom] if isinstance(atom, Var) else atom for atom in jit.invars]
    jit = jit.replace(invars=invars, outvars=results, source_info=eqn.source_info)
    return Replacement(jit, planned.rows, planned.choice)
