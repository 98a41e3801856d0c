"""The windows of a `Windowed` cell at all steps at once. Arrays are in the order of travel."""

from collections.abc import Sequence

import jax
from jax import Array

from seqjax.engine.reference import held, where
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
        values = held(recent[place], window[0].astype(recent[place].dtype), real)
        older = values[:, :-1]
        if marks.cut is not None:
            older = where(marks.cut, jax.lax.stop_gradient(older), older)
        if marks.restart is not None and starts is not None:
            older = where(marks.restart, starts[place], older)
        finals.insert(0, values[:, -1])
        window.insert(0, older)
    return finals, tuple(window)
