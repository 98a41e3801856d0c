"""Finds the axes along which a step does independent work, such as rows, heads or channels.

Axes that an equation lines up belong to one *class*. If no equation mixes the places along a class, then the
step is several smaller steps side by side, and each can run on its own core and stay in its cache.
"""

import collections
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.loop import custom_calls
from seqjax.engine.loop.custom_calls import Part
from seqjax.engine.loop.finalize import CUSTOM_CALLS
from seqjax.engine.loop.links import Axis, Link, links_of, shape_of
from seqjax.engine.loop.step import flat
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.fingerprints import RULE_DEPTH

KEEPS_SUMS = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "split"),
    *("neg", "reduce_sum", "psum_invariant"),
)
ADDS = ("add", "add_any", "sub", "concatenate")


class AxisClass(NamedTuple):
    """Attributes:

    axes: the axis of each variable that has one in the class.
    sums: the values that are sums over it. Each part of the class gives one term of those.
    divisor: into how many equal parts it can be cut at most.
    mixers: the equations whose work on one part needs another. Without any, the class is independent.
    """

    axes: dict[Var, int]
    sums: set[Var]
    divisor: int
    mixers: list[Equation]


class Classes:
    """The classes of the axes of some equations.

    Args:
        same: pairs of values that must have the same axis, as the carry before and after a step must.
        pointwise: the names of the pointwise primitives.
        depth: to which order the derivatives of custom calls must keep an axis apart too.
    """

    def __init__(
        self,
        eqns: Sequence[Equation],
        same: Iterable[tuple[Atom, Atom]],
        pointwise: Container[str],
        depth: int = RULE_DEPTH,
    ) -> None:
        self._eqns = eqns
        self._makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self._neighbours: dict[Axis, list[Axis]] = collections.defaultdict(list)
        by_equation = [
            _links_of_call(eqn, pointwise, depth)
            if eqn.primitive.name in CUSTOM_CALLS
            else links_of(eqn, pointwise)
            for eqn in eqns
        ]
        self._linked = [
            {end for link in links for end in link if not isinstance(end[0], Literal)}
            for links in by_equation
        ]
        ties = (((a, axis), (b, axis)) for a, b in same for axis in range(len(shape_of(a))))
        for first, second in [*ties, *flat(by_equation)]:
            if not isinstance(first[0], Literal) and not isinstance(second[0], Literal):
                self._neighbours[first].append(second)
                self._neighbours[second].append(first)

    def of(self, *seeds: Axis) -> AxisClass | None:
        """The class of these axes. None if a value has two of its axes in it, as a square matrix may."""
        members = list(dict.fromkeys(seeds))
        found = set(members)
        for member in members:
            members += [axis for axis in dict.fromkeys(self._neighbours[member]) if axis not in found]
            found.update(self._neighbours[member])
        axes = dict(members)
        if len(axes) < len(members):
            return None

        sums: set[Var] = set()
        mixers = []
        for eqn, linked in zip(self._eqns, self._linked, strict=True):
            own = [(var, axes[var]) for var in jaxprs.variables([*eqn.invars, *eqn.outvars]) if var in axes]
            terms = [not isinstance(atom, Literal) and atom in sums for atom in eqn.invars]
            is_summed = bool(own) and axes.keys().isdisjoint(eqn.outvars)
            if (
                not linked.issuperset(own)
                or (is_summed and not self._adds_up(eqn))
                or (any(terms) and (own or not keeps_sums(eqn, terms)))
            ):
                mixers.append(eqn)
            elif is_summed or any(terms):
                sums.update(eqn.outvars)
        return AxisClass(axes, sums, math.gcd(*(shape_of(var)[axis] for var, axis in members)), mixers)

    def is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not shape_of(atom) and atom.val == 0
        maker = self._makers.get(atom)
        is_spread = maker is not None and maker.primitive.name in ("broadcast_in_dim", "pvary")
        return maker is not None and is_spread and self.is_zero(maker.invars[0])

    def _adds_up(self, eqn: Equation) -> bool:
        if eqn.primitive.name == "scatter-add":
            return self.is_zero(eqn.invars[0])
        return eqn.primitive.name in ("reduce_sum", "dot_general")


def keeps_sums(eqn: Equation, terms: Sequence[bool]) -> bool:
    """Whether applying the equation to each term of its marked operands gives the terms of its result."""
    name = eqn.primitive.name
    if name in ADDS:
        return all(terms)
    if name == "pad":
        return isinstance(eqn.invars[1], Literal) and eqn.invars[1].val == 0
    if name == "div":
        return not terms[1] and eqn.outvars[0].aval.dtype.kind not in "iu"  # type: ignore[attr-defined]
    return name in KEEPS_SUMS or (name in ("mul", "dot_general") and not all(terms))


class Call:
    """The classes within a custom call, whose rules may mix an axis that its function does not."""

    def __init__(self, eqn: Equation, pointwise: Container[str], depth: int = RULE_DEPTH) -> None:
        self.parts = custom_calls.parts_of(eqn, with_derivatives=depth > 0)
        same = flat([*_inputs(part), *_outputs(part)] for part in self.parts)
        self._classes = Classes(flat(part.step.eqns for part in self.parts), same, pointwise, depth - 1)

    def independent(self, *seeds: Axis) -> AxisClass | None:
        found = self._classes.of(*seeds)
        if found is None or found.mixers:
            return None
        return found if all(self._can_divide(part, found) for part in self.parts) else None

    def _can_divide(self, part: Part, found: AxisClass) -> bool:
        """An operand that all places share gets the sum of their cotangents. Nothing else may be a sum."""
        if not found.axes.keys().isdisjoint(part.step.constants):
            return False
        if not part.is_transposed:
            return found.sums.isdisjoint(jaxprs.variables(part.step.outputs.ys))
        placed = found.sums | found.axes.keys()
        return all(
            self._classes.is_zero(y) or (not isinstance(y, Literal) and y in placed)
            for y in part.step.outputs.ys
        )


def _inputs(part: Part) -> Iterable[tuple[Atom, Atom]]:
    return zip(part.step.inputs.xs, part.inputs, strict=True)


def _outputs(part: Part) -> Iterable[tuple[Atom, Atom]]:
    return zip(part.step.outputs.ys, part.outputs, strict=True)


def _links_of_call(eqn: Equation, pointwise: Container[str], depth: int) -> list[Link]:
    if eqn.params.get("symbolic_zeros") or not any(map(shape_of, eqn.outvars)):
        return []
    try:
        call = Call(eqn, pointwise, depth)
    except Exception:  # a rule may raise anything to forbid differentiation
        return []
    atoms = jaxprs.variables([*eqn.invars, *eqn.outvars])
    links: list[Link] = []
    for seed in ((var, axis) for var in eqn.outvars for axis in range(len(shape_of(var)))):
        if (found := call.independent(seed)) is not None:
            links += [(seed, (var, found.axes[var])) for var in atoms if var in found.axes]
    return links
