"""Finds the axes along which a step does independent work, such as heads or channels.

Axes that an equation lines up belong to one *class*. If no equation mixes the places along a class, then the
step is several smaller steps side by side, and each can run on its own core and stay in its cache.
"""

import collections
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.tracing import jaxprs

Axis = tuple[Atom, int]
Link = tuple[Axis, Axis]
KEEPS_SUMS = ("reshape", "squeeze", "transpose", "broadcast_in_dim", "neg", "reduce_sum", "pad", "slice")
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_or", "reduce_and")


class AxisClass(NamedTuple):
    """Attributes:

    axes: the axis of each variable that has one in the class.
    sums: the values that are sums over it. Each part of the class gives one term of those.
    divisor: into how many equal parts it can be cut at most.
    """

    axes: dict[Var, int]
    sums: set[Var]
    divisor: int


def independent_class(
    eqns: Sequence[Equation], seed: Axis, same: Iterable[tuple[Var, Atom]], pointwise: Container[str]
) -> AxisClass | None:
    """The class of the `seed` axis, unless an equation mixes it.

    Args:
        same: pairs of values that must have the same axis, as the carry before and after a step must.
        pointwise: the names of the pointwise primitives.
    """
    by_equation = [_links(eqn, pointwise) for eqn in eqns]
    neighbours = collections.defaultdict(list)
    ties = (((a, axis), (b, axis)) for a, b in same for axis in range(len(_shape(a))))
    for first, second in [*ties, *(link for links in by_equation for link in links)]:
        if not isinstance(first[0], Literal) and not isinstance(second[0], Literal):
            neighbours[first].append(second)
            neighbours[second].append(first)
    members = [seed]
    found = set(members)
    for member in members:
        members += [axis for axis in dict.fromkeys(neighbours[member]) if axis not in found]
        found.update(neighbours[member])
    axes = dict(members)
    if len(axes) < len(members):  # a value has two of its axes in the class, as a square matrix may
        return None

    sums: set[Var] = set()
    for eqn, links in zip(eqns, by_equation, strict=True):
        own = [(var, axes[var]) for var in jaxprs.variables([*eqn.invars, *eqn.outvars]) if var in axes]
        linked = {end for link in links for end in link if not isinstance(end[0], Literal)}
        if any(axis not in linked for axis in own):
            return None
        is_summed = bool(own) and eqn.outvars[0] not in axes
        if is_summed and eqn.primitive.name not in ("reduce_sum", "dot_general"):
            return None
        terms = [not isinstance(atom, Literal) and atom in sums for atom in eqn.invars]
        if any(terms) and (own or not _keeps_sums(eqn, terms)):
            return None
        if is_summed or any(terms):
            sums.update(eqn.outvars)
    return AxisClass(axes, sums, math.gcd(*(_shape(var)[axis] for var, axis in members)))


def _shape(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape


def _keeps_sums(eqn: Equation, terms: Sequence[bool]) -> bool:
    """Whether applying the equation to each term of its marked operands gives the terms of its result."""
    name = eqn.primitive.name
    if name in ("add", "add_any", "sub", "concatenate"):
        return all(terms)
    if name == "pad":
        return isinstance(eqn.invars[1], Literal) and eqn.invars[1].val == 0
    return name in KEEPS_SUMS or (name in ("mul", "dot_general") and not all(terms))


def _links(eqn: Equation, pointwise: Container[str]) -> list[Link]:
    """The pairs of axes that the equation lines up. It mixes any axis that is in no pair."""
    name, params, out = eqn.primitive.name, eqn.params, eqn.outvars[0]
    out_shape = _shape(out)
    if name == "optimization_barrier":
        return []
    if name in pointwise:
        return [link for atom in eqn.invars for link in _unchanged(atom, out)] + _unchanged(out, out)
    if name == "iota":
        return [((out, i), (out, i)) for i in range(len(out_shape)) if i != params["dimension"]]
    x = eqn.invars[0]
    if name == "broadcast_in_dim":
        kept = [(i, j) for i, j in enumerate(params["broadcast_dimensions"]) if _shape(x)[i] == out_shape[j]]
        return [((x, i), (out, j)) for i, j in kept] + _unchanged(out, out)
    if (
        name in ("reshape", "squeeze")
        and params.get("new_sizes" if name == "squeeze" else "dimensions") is None
    ):
        starts = _leading_axes(out_shape)
        return [((x, i), (out, starts[n])) for n, i in _leading_axes(_shape(x)).items() if n in starts]
    if name == "transpose":
        return [((x, i), (out, j)) for j, i in enumerate(params["permutation"])]
    if name in ("slice", "split", "concatenate"):
        return [link for a in eqn.invars for b in eqn.outvars for link in _unchanged(a, b)]
    if name == "pad":
        return [((x, i), (out, i)) for i, padding in enumerate(params["padding_config"]) if not any(padding)]
    if name in REDUCTIONS:
        remaining = [i for i in range(len(_shape(x))) if i not in params["axes"]]
        return [((x, i), (out, j)) for j, i in enumerate(remaining)] + _unchanged(x, x)
    if name == "dot_general":
        return _links_of_product(eqn)
    return []


def _unchanged(a: Atom, b: Atom) -> list[Link]:
    return [((a, i), (b, i)) for i, size in enumerate(_shape(a)) if size == _shape(b)[i]]


def _leading_axes(shape: Sequence[int]) -> dict[int, int]:
    """Each axis by how many elements the axes before it span. Heads lead in `[heads * size]` too."""
    return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}


def _links_of_product(dot: Equation) -> list[Link]:
    (left, right), out = dot.invars, dot.outvars[0]
    contracted, batch = dot.params["dimension_numbers"]
    links: list[Link] = [((left, i), (right, j)) for i, j in zip(*contracted, strict=True)]
    free: list[Axis] = []
    for operand, summed, paired in zip(dot.invars, contracted, batch, strict=True):
        links += [((operand, i), (out, j)) for j, i in enumerate(paired)]
        free += [(operand, i) for i in range(len(_shape(operand))) if i not in (*summed, *paired)]
    return links + [(axis, (out, len(batch[0]) + j)) for j, axis in enumerate(free)]
