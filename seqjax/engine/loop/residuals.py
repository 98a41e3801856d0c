"""Chooses what the forward loop saves for its derivative: the fewest numbers, with no product redone.

This is a minimum cut between the values that cannot be recomputed and those that the derivative reads. Of
equally small cuts the latest is taken, so an LSTM saves its gates after their sigmoids and not before.
"""

import collections
import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp

from seqjax.engine.internals import Equation, Var
from seqjax.engine.loop.step import Step
from seqjax.engine.tracing import jaxprs

Capacities = dict[Hashable, dict[Hashable, float]]
NOT_RECOMPUTED = ("dot_general", "conv", "reduce", "cum", "sort", "random")
SOURCE, SINK = "source", "sink"


def choose_residuals(step: Step, wanted: Sequence[Var], redo_products: bool) -> list[Var]:
    """The values of `step` to save, from which `wanted` follows cheaply given the step's other operands."""
    eqns, _ = jaxprs.needed(step.eqns, wanted)
    candidates = [
        *step.inputs.carry,
        *(var for eqn in eqns for var in eqn.outvars if not step.is_shared(var)),
    ]
    returned = set(jaxprs.variables(step.outputs.ys))
    # The derivative of a maximum finds its argument by equality, and XLA may round a second copy otherwise.
    fragile = ["eq"] * any(eqn.primitive.name in ("reduce_max", "reduce_min") for eqn in eqns)
    capacities: Capacities = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        capacities[start][end] = capacity
        capacities[end][start] = 0

    for var in candidates:
        connect((var, "made"), (var, "read"), 0 if var in returned else _cost(var))
        maker = step.makers.get(var)
        if maker is None or (not redo_products and (_is_costly(maker) or maker.primitive.name in fragile)):
            connect(SOURCE, (var, "made"))
        else:
            for operand in jaxprs.variables(maker.invars):
                connect((operand, "read"), (var, "made"))
    for var in wanted:
        connect((var, "read"), SINK)
    after = _sink_side_of_minimum_cut(capacities)
    return [var for var in candidates if (var, "read") in after and (var, "made") not in after]


def _is_costly(eqn: Equation) -> bool:
    return eqn.primitive.name.startswith(NOT_RECOMPUTED) and eqn.primitive.name != "convert_element_type"


def _cost(var: Var) -> int:
    """Kernels hold every value as a float, so saving another type costs a conversion on top."""
    return var.aval.size * (1 if jnp.issubdtype(var.aval.dtype, jnp.inexact) else 2)  # type: ignore[attr-defined]


def _sink_side_of_minimum_cut(capacities: Capacities) -> set[Hashable]:
    """Edmonds-Karp, searching from the sink. Leaves the residual capacities in place."""
    while True:
        toward_sink: dict[Hashable, Hashable] = {SINK: SINK}
        queue: list[Hashable] = [SINK]
        for end in queue:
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
