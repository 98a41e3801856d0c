"""Finds the rows of a batched body: the independent classes of axes along which to divide it.

Not every independent class is worth dividing. The engine itself serves the heads and the channels of one row,
and a body without rows is one row.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from seqjax.engine import jaxprs
from seqjax.engine.internals import Equation, Var
from seqjax.engine.ir.equations import POINTWISE
from seqjax.engine.loop.axes import AxisClass, Classes
from seqjax.engine.loop.division import Division
from seqjax.engine.loop.links import Axis, shape_of
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Step
from seqjax.engine.loop.work import operations
from seqjax.fusion.carries import updates_of

FEWEST_WEIGHTS = 256  # of a matrix that rows gain much by sharing


class Rows(NamedTuple):
    """A class, and an axis of the carry that belongs to it."""

    axis_class: AxisClass
    var: Var
    axis: int


class Level(NamedTuple):
    """A step, which divides along a class into as many copies of the next level's step as that allows."""

    step: Step
    axis_class: AxisClass


ONE_ROW = AxisClass({}, set(), 1, [])


def classes_of(step: Step) -> Classes:
    return Classes(step.eqns, updates_of(step).items(), POINTWISE)


def find_rows(step: Step, is_independent: Callable[[AxisClass], bool]) -> list[Rows]:
    """The last of them become the engine's rows, and the others are mapped around those."""
    found = [rows for rows in _candidates(step) if is_independent(rows.axis_class)]
    found = [rows for rows in found if _repeats_little(step, rows.axis_class)]
    products = [eqn for eqn in step.eqns if _weights(step, eqn) is not None]
    sharing = [rows for rows in found if any(_shares(step, eqn, rows.axis_class) for eqn in products)]
    if sharing:
        inner = max(sharing, key=lambda rows: rows.axis_class.divisor)
        outer = [rows for rows in found if rows in sharing or _is_outside(rows, inner)]
        return [*(rows for rows in outer if rows is not inner), inner]
    first = [rows for rows in found if rows.axis == 0 and len(shape_of(rows.var)) > 1][:1]
    return [
        rows for rows in first if not any(_weights(step, eqn) in rows.axis_class.axes for eqn in products)
    ]


def _candidates(step: Step) -> Iterator[Rows]:
    """The classes of the carry's axes, from its largest array's first axis on."""
    classes = classes_of(step)
    seen: set[Axis] = set()
    for var in sorted(step.inputs.carry, key=lambda var: -jaxprs.avals([var])[0].size):
        for axis in range(len(shape_of(var))):
            found = None if (var, axis) in seen else classes.of((var, axis))
            if found is not None and found.divisor > 1:
                seen.update(found.axes.items())
                yield Rows(found, var, axis)


def _repeats_little(step: Step, axis_class: AxisClass) -> bool:
    """Every row redoes the part of the recurrence that has no rows, and reads its own copy of such xs."""

    def is_by_row(eqn: Equation) -> bool:
        return not axis_class.axes.keys().isdisjoint(jaxprs.variables([*eqn.invars, *eqn.outvars]))

    recurrence, _ = jaxprs.needed(step.eqns, step.outputs.carry)
    waits = jaxprs.dependents(recurrence, step.inputs.carry)
    repeated = sum(operations(eqn) for eqn in recurrence if eqn.outvars[0] in waits and not is_by_row(eqn))
    repeated += sum(aval.size for aval in jaxprs.avals(x for x in step.inputs.xs if x not in axis_class.axes))
    return repeated * axis_class.divisor <= sum(operations(eqn) for eqn in step.eqns if is_by_row(eqn)) / 2


def _weights(step: Step, eqn: Equation) -> Var | None:
    """The operand of a matrix product that is the same at every step."""
    shared = [var for var in jaxprs.variables(eqn.invars) if step.is_shared(var)]
    is_product = eqn.primitive.name == "dot_general" and len(shared) == 1
    return shared[0] if is_product and jaxprs.avals(shared)[0].size >= FEWEST_WEIGHTS else None


def _shares(step: Step, product: Equation, axis_class: AxisClass) -> bool:
    return product.outvars[0] in axis_class.axes and _weights(step, product) not in axis_class.axes


def _is_outside(rows: Rows, inner: Rows) -> bool:
    """As the seeds of an ensemble are, whose members each have a batch and weights of their own."""
    return rows.axis_class.axes.get(inner.var, inner.axis) < inner.axis


def levels_of(step: Step, found: list[Rows]) -> tuple[list[Level], Step]:
    """Divides the step by each class in turn, and also returns what is left: the step of one row."""
    levels = []
    for index, axis in [(step.inputs.carry.index(rows.var), rows.axis) for rows in found]:
        axis_class = classes_of(step).of((step.inputs.carry[index], axis))
        if (
            axis_class is None
            or axis_class.mixers
            or axis_class.sums & {*jaxprs.variables(step.outputs.carry)}
        ):
            raise Unsupported("its outputs mix its rows")
        levels.append(Level(step, axis_class))
        step = Division(axis_class.axes, axis_class.divisor, POINTWISE)(step)
    return levels or [Level(step, ONE_ROW)], step
