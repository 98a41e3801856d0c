"""`implementation="parallel"`: all steps of a linear cell or a matrix cell at once.

A `Windowed` cell's windows come first, from `windows`. The recurrence is `associative` or `chunkwise`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from seqjax import engine
from seqjax.cells.base import STATIC
from seqjax.cells.linear import LinearCell
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.window import Windowed
from seqjax.engine import Choice, Closure, close, internals
from seqjax.engine.reference import at_real_steps, where, zeros_like
from seqjax.sequence import associative, chunkwise, windows
from seqjax.sequence.associative import Linear, optional
from seqjax.sequence.carries import is_known_zero, restructured
from seqjax.sequence.layout import Layout, Marks
from seqjax.sequence.records import Options
from seqjax.sequence.types import PyTree, Step, Tree, Types


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A `Windowed` cell's `project`, `x -> newest`, and `features`, `(window, x) -> features`, on one row."""

    project: Closure
    features: Closure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A matrix cell's `coefficients`, of `(x, context)`, and `read_out`, of `(recalled, x, context)`."""

    coefficients: Closure
    read_out: Closure
    precision: PrecisionLike = dataclasses.field(metadata=STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parallel:
    """A cell's parallel form, traced on one row.

    Attributes:
        start: `(x, context) -> carry`, what a sequence begins from, if rows have restarts.
    """

    window: Window | None
    recurrence: Linear | Matrix
    choice: Choice = dataclasses.field(metadata=STATIC)
    start: Closure | None = None


class _Steps(NamedTuple):
    """A recurrence's operands, `[rows, time, ...]` in the order of travel."""

    xs: PyTree
    context: PyTree
    starts: PyTree
    real: Array | None
    marks: Marks


def base_of(cell: Step) -> type | None:
    """`LinearCell` or `MatrixCell`, if the cell's step is that class's, perhaps behind a window."""
    step = type(cell).__call__
    if isinstance(cell, Windowed) and step is Windowed.__call__:
        bases = type(cell).__mro__
        later = bases[bases.index(Windowed) + 1 :]
        step = next((base.__call__ for base in later if "__call__" in vars(base)), step)
    return next((base for base in (LinearCell, MatrixCell) if step is base.__call__), None)


def choose(cell: Step, start: PyTree, x_types: Types, layout: Layout, options: Options) -> Choice | None:
    """Why `cell` runs in parallel, or None if it runs step by step."""
    if options.implementation == "parallel":
        if need := _unmet_need(cell, start, x_types, layout, options):
            raise ValueError(
                f"implementation='parallel' {need}. "
                "Leave `implementation` unset to run the fastest one that can."
            )
        return Choice("parallel", "as requested")
    is_long = isinstance(layout.steps, int) and layout.steps > 1
    is_default = options.implementation is None and is_long and engine.default_platform() != "cpu"
    if is_default and not _unmet_need(cell, start, x_types, layout, options):
        return Choice("parallel", "the cell is linear, and the device is an accelerator")
    return None


def _unmet_need(cell: Step, start: PyTree, x_types: Types, layout: Layout, options: Options) -> str | None:
    base = base_of(cell)
    if base is None:
        return (
            "needs a `seqjax.LinearCell` or `seqjax.MatrixCell` that keeps the inherited `__call__`, got a "
            f"{type(cell).__name__}. Zoneout, a learned carry or a checkpoint around one rules it out too"
        )
    if base is LinearCell:
        return None
    if options.return_states or options.truncate is not None:
        return "forms a matrix state only between chunks of steps, so it takes no return_states or truncate"
    if layout.has_boundaries and (start is not None or not _starts_at_zero(cell, x_types)):
        return "restarts a matrix state from zeros only, so it takes no `start` and no other `initial_carry`"
    return None


def _starts_at_zero(cell: Step, x_types: Types) -> bool:
    assert isinstance(cell, MatrixCell)
    verdicts: list[bool] = []
    close(lambda x: verdicts.extend(map(is_known_zero, jax.tree.leaves(cell.initial_carry(x)))), x_types)
    return all(verdicts)


def trace(cell: Step, carry_types: Types, x_types: Types, context_types: Types, choice: Choice) -> Parallel:
    window = None
    if isinstance(cell, Windowed):
        recent_types, carry_types = carry_types
        project = close(lambda x: cell.project(x), x_types)
        features = close(lambda *args: cell.features(*args), (*recent_types, project.out_avals), x_types)
        window, x_types = Window(project, features), features.out_avals
    if isinstance(cell, MatrixCell):
        return Parallel(window, _trace_matrix(cell, carry_types, x_types, context_types), choice)
    assert isinstance(cell, LinearCell)
    return Parallel(window, associative.trace(cell, carry_types, x_types, context_types), choice)


def _trace_matrix(cell: MatrixCell, state: Types, x_types: Types, context_types: Types) -> Matrix:
    axes = internals.varying_axes([state])

    def like_state(a: Array) -> Array:
        """With its type, and an axis for each of its heads' axes."""
        a = jnp.asarray(a, state.dtype)
        return internals.vary(jnp.expand_dims(a, range(state.ndim - 1 - a.ndim)), axes)

    def coefficients(x: PyTree, context: PyTree) -> Coefficients:
        return jax.tree.map(like_state, cell.coefficients(x, *optional(context)))

    def read_out(recalled: Array, x: PyTree, context: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, cell.read_out(recalled, x, *optional(context)))

    recalled_type = close(lambda state: state.sum(-2), state).out_avals
    return Matrix(
        coefficients=close(coefficients, x_types, context_types),
        read_out=close(read_out, recalled_type, x_types, context_types),
        precision=getattr(cell, "precision", None),
    )


def scan(
    form: Parallel,
    carry: PyTree,
    inputs: tuple[PyTree, Marks],
    real: Array | None,
    context: tuple[PyTree, PyTree],
    reverse: bool,
) -> tuple[PyTree, PyTree, PyTree]:
    """The final carry, the outputs, and every state or else None. The operands are a wrapped step's."""

    def travel(tree: Tree) -> Tree:
        return jax.tree.map(lambda a: jnp.flip(a, 1), tree) if reverse else tree

    (xs, marks), real = travel((inputs, real))
    time = jax.tree.leaves(xs)[0].shape[1]
    context = jax.tree.map(lambda a: jnp.repeat(a[:, None], time, 1), context)
    starts = None if form.start is None else at_real_steps(form.start, real, xs, context)
    steps = _Steps(xs, context[0], starts, real, marks)
    if form.window is None:
        final, ys, states = _recur(form.recurrence, carry, steps)
    else:
        final, ys, states = _recur_on_windows(form.window, form.recurrence, carry, steps)
    if real is not None:
        states = where(real, states, zeros_like(states))
    return final, travel(ys), travel(states)


def _recur_on_windows(
    window: Window, recurrence: Linear | Matrix, carry: PyTree, steps: _Steps
) -> tuple[PyTree, PyTree, PyTree]:
    recent, state = carry
    recent_starts, state_starts = steps.starts or (None, None)
    newest = at_real_steps(window.project, steps.real, steps.xs)
    recent, places = windows.scan(newest, recent, recent_starts, steps.real, steps.marks)
    features = at_real_steps(window.features, steps.real, places, steps.xs)
    state, ys, states = _recur(recurrence, state, steps._replace(xs=features, starts=state_starts))
    carries = None if states is None else restructured((places[1:], states), carry)
    return restructured((recent, state), carry), ys, carries


def _recur(recurrence: Linear | Matrix, state: PyTree, steps: _Steps) -> tuple[PyTree, PyTree, PyTree]:
    xs, context, starts, real, marks = steps
    coefficients = at_real_steps(recurrence.coefficients, real, xs, context)
    if isinstance(recurrence, Matrix):
        final, recalled = chunkwise.scan(coefficients, state, marks.restart, recurrence.precision)
        return final, at_real_steps(recurrence.read_out, real, recalled, xs, context), None
    final, states = associative.scan(recurrence, state, coefficients, starts, real, marks)
    return final, at_real_steps(recurrence.read_out, real, states, xs, context), states
