"""Chooses what a forward loop saves for its derivative: the fewest bytes, with nothing costly redone.

This is a minimum cut between the values that cannot be recomputed and those that the derivative reads. Of
equally small cuts the latest is taken, so an LSTM saves its gates after their sigmoids and not before.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from seqjax.engine.internals import Equation, Var
from seqjax.engine.loop.step import Step
from seqjax.engine.loop.work import RESHAPES, byte_count
from seqjax.engine.tracing import jaxprs

Capacities = dict[Hashable, dict[Hashable, float]]
SOURCE, SINK = "source", "sink"
EXTREMES = ("max", "min", "reduce_max", "reduce_min")


def choose_residuals(
    step: Step, wanted: Sequence[Var], is_costly: Callable[[Equation], bool] | None, at_hand: Iterable[Var]
) -> list[Var]:
    """The values of `step` to save, from which `wanted` follows given the step's other operands.

    Args:
        is_costly: which equations must not be redone, or None if any may be.
        at_hand: values that are stored anyway, and so are free.
    """
    eqns, _ = jaxprs.needed(step.eqns, wanted)
    candidates = [*step.inputs.carry, *(v for eqn in eqns for v in eqn.outvars if not step.is_shared(v))]
    costs: dict[Var, float] = {var: byte_count([var]) for var in candidates} | dict.fromkeys(at_hand, 0)

    # The derivative of a maximum finds its argument by equality, and a second copy may be rounded otherwise.
    # So either the comparison is saved, or the maximum is redone together with its argument.
    compared = [(eqn, _extremes_in(step, eqn)) for eqn in eqns if eqn.primitive.name == "eq"]
    if is_costly is None:
        fixed = set()
        costs |= {var: math.inf for _, extremes in compared for var in extremes}
    else:
        fixed = jaxprs.made_by([*filter(is_costly, eqns), *(eqn for eqn, extremes in compared if extremes)])

    capacities: Capacities = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        capacities[start][end] = capacity
        capacities[end][start] = 0

    for var in candidates:
        connect((var, "made"), (var, "read"), costs[var])
        if var in fixed or var not in step.makers:
            connect(SOURCE, (var, "made"))
        else:
            for operand in jaxprs.variables(step.makers[var].invars):
                connect((operand, "read"), (var, "made"))
    for var in wanted:
        connect((var, "read"), SINK)
    after = _sink_side_of_minimum_cut(capacities)
    return [var for var in candidates if (var, "read") in after and (var, "made") not in after]


def _extremes_in(step: Step, comparison: Equation) -> list[Var]:
    """The maxima and minima that a comparison reads, each with its reshaped forms."""

    def chain(atom: Any) -> list[Var]:
        maker = step.maker(atom)
        if maker is None or maker.primitive.name not in (*EXTREMES, *RESHAPES):
            return []
        if maker.primitive.name in EXTREMES:
            return [atom]
        rest = chain(maker.invars[0])
        return [atom, *rest] if rest else []

    return [var for atom in comparison.invars for var in chain(atom)]


def _sink_side_of_minimum_cut(capacities: Capacities) -> set[Hashable]:
    """Edmonds-Karp, searching from the sink. Leaves the residual capacities in place."""
    while True:
        toward_sink: dict[Hashable, Hashable] = {SINK: SINK}
        queue: list[Hashable] = [SINK]
        for end in queue:
            if SOURCE in toward_sink:
                break
            for start in capacities[end]:
                if start not in toward_sink and capacities[start][end] > 0:
                    toward_sink[start] = end
                    queue.append(start)
        if SOURCE not in toward_sink:
            return set(toward_sink)
        path: list[tuple[Hashable, Hashable]] = [(SOURCE, toward_sink[SOURCE])]
        while (node := path[-1][1]) != SINK:
            path.append((node, toward_sink[node]))
        flow = min(capacities[start][end] for start, end in path)
        for start, end in path:
            capacities[start][end] -= flow
            capacities[end][start] += flow
