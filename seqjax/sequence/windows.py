"""The windows of a `Windowed` cell at all steps at once. Arrays are in the order of travel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.reference import where
from seqjax.sequence.layout import Marks


def scan(
    newest: Array, recent: Sequence[Array], starts: Sequence[Array] | None, real: Array | None, marks: Marks
) -> tuple[list[Array], tuple[Array, ...]]:
    """The final recent inputs, and each place of the window as `[rows, time, ...]`, oldest first.

    Args:
        newest: the projected inputs, `[rows, time, ...]`.
        recent: those before the first step, each `[rows, ...]`.
        starts: what each place holds at a restart, `[rows, time, ...]`, if there are restarts.
    """
    finals: list[Array] = []
    window = [newest]
    for place in reversed(range(len(recent))):
        held = _held(recent[place], window[0].astype(recent[place].dtype), real)
        older = held[:, :-1]
        if marks.cut is not None:
            older = where(marks.cut, jax.lax.stop_gradient(older), older)
        if marks.restart is not None and starts is not None:
            older = where(marks.restart, starts[place], older)
        finals.insert(0, held[:, -1])
        window.insert(0, older)
    return finals, tuple(window)


def _held(first: Array, values: Array, real: Array | None) -> Array:
    """`[rows, 1 + time, ...]`: `first`, and then after each step the value at the latest real one."""
    values = jnp.concatenate([first[:, None], values], axis=1)
    if real is None:
        return values
    counts = jnp.pad(real, [(0, 0), (1, 0)])
    latest = jax.lax.cummax(jnp.where(counts, jnp.arange(counts.shape[1])[None], 0), axis=1)
    return jax.vmap(lambda row, indices: row.at[indices].get(indices_are_sorted=True))(values, latest)
