"""Replaces the scans of a jaxpr, at any depth, by calls of the engine. All else stays as it was traced."""

import contextlib
import os
from typing import Any, NamedTuple

from seqjax.engine import Choice, internals
from seqjax.engine.internals import ClosedJaxpr, Equation, Jaxpr
from seqjax.engine.loop.refusals import Unsupported
from seqjax.fusion.calls import Replacement, ScanCall, call_of, on_the_engine
from seqjax.fusion.layouts import Layouts
from seqjax.fusion.records import Target
from seqjax.fusion.residuals import with_fewer_residuals

ENTERED = (
    *("jit", "closed_call", internals.CHECKPOINT, "shard_map", "cond", "while", "scan"),
    *("custom_jvp_call", "custom_vjp_call"),  # their functions, as their rules are traced later
)
LIBRARIES = "site-packages", os.path.dirname(__file__)  # within the paths of files that are not the user's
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
    scans, eqns, findings = _Scans(jaxpr, target), [], []
    for eqn in jaxpr.eqns:
        new, found = scans.rewrite(eqn) if eqn.primitive.name == "scan" else _rewrite_inside(eqn, target)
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


class _Scans:
    """Rewrites the scans of one jaxpr, in order."""

    def __init__(self, jaxpr: Any, target: Target) -> None:
        self._layouts, self._target = Layouts(jaxpr), target
        self._decided: dict[int, Replacement] = {}  # backward scans, by the identity of their equations

    def rewrite(self, eqn: Equation) -> tuple[Equation, list[Finding]]:
        place, steps = _place(eqn), eqn.params["length"]
        around, inner = _rewrite_inside(eqn, self._target)
        try:
            new, rows, choice = self._decided.get(id(eqn)) or self._replace(call_of(eqn), inner)
        except Unsupported as why:
            return around, [Finding(place, steps, None, Choice("scan", str(why))), *inner]
        return new, [Finding(place, steps, rows, choice)]

    def _replace(self, call: ScanCall, inner: list[Finding]) -> Replacement:
        if any(each.rows is not None and each.steps >= FEWEST_STEPS_OF_AN_INNER_LOOP for each in inner):
            raise Unsupported("the engine runs the scans inside it")
        if (pair := self._with_its_reader(call)) is not None:
            with contextlib.suppress(Unsupported):  # then each is tried as it was traced
                forward, self._decided[id(pair[1].eqn)] = map(self._on_the_engine, pair)
                return forward
        return self._on_the_engine(call)

    def _with_its_reader(self, call: ScanCall) -> tuple[ScanCall, ScanCall] | None:
        """A forward scan and its backward scan, with fewer residuals between them."""
        reader, private = self._layouts.only_reader(call) or (None, [])
        if reader is None or id(reader.eqn) in self._decided:
            return None
        if call.eqn.effects or internals.has_side_effects(reader.eqn):
            return None
        with internals.as_traced(call.eqn):
            return with_fewer_residuals(call, reader, private)

    def _on_the_engine(self, call: ScanCall) -> Replacement:
        time_major = self._layouts.is_time_major(call)
        replacement = on_the_engine(call, time_major, self._target)
        self._layouts.note(call, time_major)
        return replacement


def _place(eqn: Equation) -> str:
    """The user's line, and the scan's own if that is in an installed library."""
    own, calling = internals.source_line(eqn), internals.source_line(eqn, skip=LIBRARIES)
    if own is None:
        return "a scan in JAX's own code"
    place, text = calling or own
    return place + (f" (`{text}`)" if text else "") + ("" if place == own[0] else f", through {own[0]}")
