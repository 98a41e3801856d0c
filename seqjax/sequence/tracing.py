"""Traces a user's step on one row, and checks it against its carry."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.adapters import as_cell
from seqjax.cells.base import STATIC
from seqjax.engine import Closure, close, internals
from seqjax.sequence import carries, listening, parallel, purity
from seqjax.sequence.layout import Layout
from seqjax.sequence.parallel import Parallel
from seqjax.sequence.records import Batch, Direction, Options, Outputs
from seqjax.sequence.types import PyTree, Step, Types

MAX_PROMOTIONS = 4
STEP_BY_STEP = Options("scan")
InitialCarry = Callable[[PyTree], PyTree]


class Arguments(NamedTuple):
    """The types of a step's arguments, on one row."""

    carry: Types
    x: Types
    context: Types


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A `Direction` whose Python functions have become closures, which `jit` can take as arguments.

    Attributes:
        step: `(carry, x, context) -> (carry, Outputs)` on one row.
        initial_carry: `x -> carry` on one row, if a sequence starts from it.
        parallel: the step's parallel form, if that is to run.
        carry: the user's, or None.
        start: what a new sequence begins from, by leaf of the carry, if that is not `initial_carry`.
        structure: that of the step's `Arguments`.
    """

    step: Closure
    initial_carry: Closure | None
    parallel: Parallel | None
    carry: PyTree
    start: list[Array | None] | None
    reverse: bool = dataclasses.field(metadata=STATIC)
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata=STATIC)

    @property
    def arguments(self) -> Arguments:
        return self.structure.unflatten([var.aval for var in self.step.code.jaxpr.invars])


def trace(direction: Direction, batch: Batch, options: Options = STEP_BY_STEP) -> Traced:
    cell, layout = as_cell(direction.step), batch.layout
    initial_carry = getattr(cell, "initial_carry", None)
    if initial_carry is None:
        direction = _with_carry_and_start(direction, layout)
    carries.check_batch_axes("carry", direction.carry, layout)
    carries.check_batch_axes("context", batch.context, layout)
    restarts_from_it = layout.has_boundaries and direction.start is None
    if direction.carry is not None and not restarts_from_it:
        initial_carry = None

    types = Arguments(
        carry=row_types(direction.carry, layout.batch_ndim),
        x=row_types(batch.xs, layout.batch_ndim + 1),
        context=row_types(batch.context, layout.batch_ndim),
    )
    axes = _varying_axes((direction.carry, direction.start, batch))
    parameters = _make_parameters(cell, initial_carry, types)
    step, initial, types = _close_both(cell, initial_carry, types, axes)
    purity.refuse_new_parameters(parameters)
    for closure in filter(None, (step, initial)):
        purity.refuse_shared_noise(closure.code)

    choice = parallel.choose(cell, direction.start, types.x, layout, options)
    return Traced(
        step=step,
        initial_carry=initial,
        parallel=None if choice is None else parallel.trace(cell, *types, choice),
        carry=direction.carry,
        start=None
        if direction.start is None
        else carries.start_by_leaf(direction.start, types.carry, layout),
        reverse=direction.reverse,
        structure=jax.tree.structure(types),
    )


def row_types(tree: PyTree, leading_axes: int) -> Types:
    return jax.tree.map(lambda a: internals.without_axes(jax.typeof(a), leading_axes), tree)


def _with_carry_and_start(direction: Direction, layout: Layout) -> Direction:
    """For a step without an initial carry, each of the two stands in for the other where that is no guess."""
    if direction.carry is None:
        if direction.start is None:
            raise ValueError(
                "carry=None asks the cell for its initial carry, but this step has no `initial_carry(x)` "
                "method. Pass a carry of shape [*batch, ...]."
            )
        return dataclasses.replace(direction, carry=carries.carry_from_start(direction.start, layout))
    if direction.start is not None or not layout.has_boundaries:
        return direction
    if not all(carries.is_key(a) or carries.is_known_zero(a) for a in jax.tree.leaves(direction.carry)):
        raise ValueError(
            "A new sequence needs a state to begin from, but this step has no `initial_carry(x)` method, and "
            "its carry is not known to be zero. Pass that state as `start=`; `start=0` stands for zeros."
        )
    return dataclasses.replace(direction, start=0)


def _make_parameters(cell: Step, initial_carry: InitialCarry | None, types: Arguments) -> int | None:
    """During the `init` of Linen or Haiku, calls the cell once outside our traces, and counts parameters."""
    if purity.parameters_so_far() is None:
        return None
    carry, x, context = jax.tree.map(lambda aval: jnp.zeros(aval.shape, aval.dtype), types)
    if initial_carry is not None:
        carry = initial_carry(x)
    _call(cell, carry, x, context)
    return purity.parameters_so_far()


def _close_both(
    cell: Step, initial_carry: InitialCarry | None, types: Arguments, axes: frozenset[str]
) -> tuple[Closure, Closure | None, Arguments]:
    """The step and the initial carry, traced to vary over the same mesh axes, and the step's final types."""
    if initial_carry is None:
        step, types, _ = _close_step(cell, types, axes)
        return step, None, types
    initial = close(initial_carry, _varying(types.x, axes))
    if types.carry is None:
        types = types._replace(carry=initial.out_avals)
    carries.shaped_like(initial.out_avals, types.carry)
    step, types, all_axes = _close_step(cell, types, axes | _varying_axes(initial.consts))
    return step, initial if all_axes == axes else close(initial_carry, types.x), types


def _close_step(
    cell: Step, types: Arguments, axes: frozenset[str]
) -> tuple[Closure, Arguments, frozenset[str]]:
    """A step may widen its carry's type, or make it vary over more mesh axes: trace it until that settles."""

    def row_step(carry: PyTree, x: PyTree, context: PyTree) -> tuple[PyTree, Outputs]:
        new_carry, y = _call(cell, carry, x, context)
        new_carry = jax.tree.map(carries.widened, carries.shaped_like(new_carry, carry), carry)
        results = jax.tree.map(lambda a: carries.cast(a, jnp.result_type(a)), (new_carry, Outputs(y)))
        return jax.tree.map(lambda a: internals.vary(a, _varying_axes(x)), results)

    carry_types = jax.tree.map(carries.at_least_float32, types.carry)
    for _ in range(MAX_PROMOTIONS):
        types = _varying(types._replace(carry=carry_types), axes)
        step = close(row_step, *types)
        new_axes = axes | _varying_axes(step.consts)
        new_types = jax.tree.map(carries.at_least_float32, step.out_avals[0])
        if new_axes == axes and _dtypes(new_types) == _dtypes(carry_types):
            return step, types, axes
        carry_types, axes = new_types, new_axes
    raise ValueError(f"The step must keep its carry's types, but changes them each time: {carry_types}.")


def _call(cell: Step, carry: PyTree, x: PyTree, context: PyTree) -> tuple[PyTree, PyTree]:
    try:
        with purity.refusing_nnx_updates(), listening.reporting_to(None):  # a scan in a step is no layer
            result = cell(carry, x) if context is None else cell(carry, x, context)
    except (TypeError, ValueError) as error:
        shapes = jax.tree.map(lambda a: list(jnp.shape(a)), (carry, x))
        error.add_note(
            f"The step was called on one row, with a carry of shape {shapes[0]} and x of shape {shapes[1]}. "
            "If those axes are not the ones meant, pass `batch_ndim`."
        )
        raise
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"The step must return a pair (carry, y), got {jax.tree.map(jax.typeof, result)}.")
    return result[0], result[1]


def _varying_axes(tree: PyTree) -> frozenset[str]:
    return internals.varying_axes(map(jax.typeof, jax.tree.leaves(tree)))


def _varying(types: Types, axes: frozenset[str]) -> Types:
    return jax.tree.map(lambda aval: internals.varying_over(aval, axes), types)


def _dtypes(types: Types) -> list[tuple[jnp.dtype, bool]]:
    return [(aval.dtype, aval.weak_type) for aval in jax.tree.leaves(types)]
