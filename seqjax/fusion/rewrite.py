"""Replaces the scans of a jaxpr, at any depth, by calls of the engine. All else stays as it was traced."""

import functools
from typing import Any, NamedTuple

import jax

from seqjax.engine import Choice, internals, jaxprs
from seqjax.engine.internals import ClosedJaxpr, Equation, Jaxpr
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.tracing.closure import closure_of
from seqjax.fusion import run
from seqjax.fusion.layouts import Layouts
from seqjax.fusion.plan import Scan, Target, plan

ENTERED = (
    *("jit", "closed_call", internals.CHECKPOINT, "shard_map", "cond", "while", "scan"),
    *("custom_jvp_call", "custom_vjp_call"),  # their functions, as their rules are traced later
)
FEWEST_STEPS_OF_AN_INNER_LOOP = 16  # a shorter one is first tried as part of the step around it


class Finding(NamedTuple):
    """What happens to one scan. `rows` is None if it stays as it is."""

    place: str
    steps: int
    rows: int | None
    choice: Choice

    def __str__(self) -> str:
        rows = "" if self.rows is None else f" of {self.rows} row{'' if self.rows == 1 else 's'}"
        return f"{self.choice.implementation}: {self.place}, {self.steps} steps{rows}: {self.choice.reason}"


def rewrite(jaxpr: Any, target: Target) -> tuple[Any, list[Finding]]:
    """For a jaxpr, open or closed. It is returned itself if no scan of it changes."""
    changed, findings = _rewritten(jaxpr, target, internals.bound_axes())
    return jaxpr if changed is None else changed, findings


@internals.weak_cache
def _rewritten(jaxpr: Any, target: Target, _axes: object) -> tuple[Any | None, list[Finding]]:
    """Cached, since JAX files what it compiles under the identity of a jaxpr."""
    layouts, eqns, findings = Layouts(jaxpr), [], []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan":
            new, found = _rewrite_scan(eqn, layouts, target)
        else:
            new, found = _rewrite_inside(eqn, target)
        eqns.append(new)
        findings += found
    is_changed = any(new is not old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return internals.with_equations(jaxpr, eqns) if is_changed else None, findings


def _rewrite_inside(eqn: Equation, target: Target) -> tuple[Equation, list[Finding]]:
    if eqn.primitive.name not in ENTERED:
        return eqn, []
    findings: list[Finding] = []

    def rewritten(value: Any) -> Any:
        if type(value) is tuple and value and isinstance(value[0], ClosedJaxpr | Jaxpr):
            return tuple(map(rewritten, value))
        if isinstance(value, ClosedJaxpr | Jaxpr):
            value, found = rewrite(value, target)
            findings.extend(found)
        return value

    with internals.inside(eqn):
        params = {name: rewritten(value) for name, value in eqn.params.items()}
    is_changed = any(finding.rows is not None for finding in findings)
    return eqn.replace(params=params) if is_changed else eqn, findings


def _rewrite_scan(eqn: Equation, layouts: Layouts, target: Target) -> tuple[Equation, list[Finding]]:
    place, steps = _place(eqn), eqn.params["length"]
    around, inner = _rewrite_inside(eqn, target)
    if any(each.rows is not None and each.steps >= FEWEST_STEPS_OF_AN_INNER_LOOP for each in inner):
        return around, [
            Finding(place, steps, None, Choice("scan", "the engine runs the scans inside it")),
            *inner,
        ]
    time_major = layouts.is_time_major(eqn)
    try:
        call, rows, choice = _on_the_engine(eqn, time_major, target)
    except Unsupported as why:
        return around, [Finding(place, steps, None, Choice("scan", str(why))), *inner]
    layouts.note(eqn, time_major)
    return call, [Finding(place, steps, rows, choice)]


def _on_the_engine(eqn: Equation, time_major: bool, target: Target) -> tuple[Equation, int, Choice]:
    """A `jit` with the operands and the results of the scan, its rows, and what runs them."""
    body, types = eqn.params["jaxpr"], jaxprs.avals(eqn.invars)
    if eqn.effects:
        raise Unsupported("its body has side effects or collectives")
    with eqn.ctx.manager, jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
        closure = closure_of(body, jax.tree.structure([0] * len(eqn.outvars)))
        counts = internals.scan_operand_counts(eqn)
        scan = Scan(closure.code, *counts, eqn.params["length"], eqn.params["reverse"])
        planned = plan(scan, target, internals.bound_axes())
        if isinstance(planned, str):
            raise Unsupported(planned)
        function = functools.partial(run.fused_scan, closure.consts, plan=planned, time_major=time_major)
        try:
            traced = jax.make_jaxpr(function)(*types)
            if traced.consts:  # the equation must hold them, as the scan did
                traced = jax.make_jaxpr(jax.jit(function))(*types)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"JAX refuses its body on one row: {error}") from error
    (call,) = traced.jaxpr.eqns
    if not all(map(internals.is_same_type, traced.out_avals, jaxprs.avals(eqn.outvars))):
        raise Unsupported("its results vary over different mesh axes")
    renamed = dict(zip(traced.jaxpr.invars, eqn.invars, strict=True))
    operands = [renamed[atom] if isinstance(atom, internals.Var) else atom for atom in call.invars]
    call = call.replace(invars=operands, outvars=eqn.outvars, source_info=eqn.source_info)
    return call, planned.rows, planned.choice


def _place(eqn: Equation) -> str:
    """The user's line, and the scan's own if that is in an installed library."""
    own, calling = internals.source_line(eqn), internals.source_line(eqn, skip="site-packages")
    if own is None:
        return "a scan in JAX's own code"
    place, text = calling or own
    return place + (f" (`{text}`)" if text else "") + ("" if place == own[0] else f", through {own[0]}")
