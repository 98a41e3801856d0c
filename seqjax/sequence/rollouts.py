"""A scan without inputs: its axes come from the carry, and blanks stand in for `xs`."""

import dataclasses
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.cells.base import STATIC
from seqjax.sequence import sharding
from seqjax.sequence.axes import Axes
from seqjax.sequence.layout import DESCRIPTIONS, as_array, find_layout
from seqjax.sequence.records import Batch, Direction
from seqjax.sequence.types import PyTree, Step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WithoutInputs:
    """A step that gets `nothing`, the user's empty `xs`, in place of each blank."""

    cell: Step
    nothing: jax.tree_util.PyTreeDef = dataclasses.field(metadata=STATIC)

    @property
    def initial_carry(self) -> Callable[[Array], PyTree]:
        initial_carry = self.cell.initial_carry  # type: ignore[attr-defined]
        return lambda _: initial_carry(self.nothing.unflatten([]))

    def __call__(self, carry: PyTree, _: Array, *context: PyTree) -> tuple[PyTree, PyTree]:
        return self.cell(carry, self.nothing.unflatten([]), *context)


def without_inputs(
    direction: Direction, nothing: PyTree, context: PyTree, length: int | None, axes: Axes
) -> tuple[Direction, Batch]:
    """The direction and the batch of a scan over `length` steps, whose `xs` is a pytree without arrays."""
    is_count = isinstance(length, numbers.Integral) and not isinstance(length, bool) and int(length) >= 0
    if length is None or not (is_count or jax.export.is_symbolic_dim(length)):
        raise ValueError(
            f"A scan without inputs needs `length=`, a number of steps from 0, got {length!r}. "
            "Pass that, or xs [*batch, time, *features]."
        )
    by_row = jax.tree.leaves((direction.carry, context))
    batch_shape = _batch_shape(by_row, axes)
    shape = (length, *batch_shape) if axes.get("time_major") else (*batch_shape, length)
    blanks = jnp.zeros(shape, jnp.float32)
    layout = find_layout(blanks, **(axes | {"batch_ndim": len(batch_shape)}))
    if batch_shape and by_row and np.shape(by_row[0])[: len(batch_shape)] == batch_shape:
        blanks = layout.from_steps(sharding.sharded_like(layout.to_rows(by_row[0]), layout.to_steps(blanks)))
    step = WithoutInputs(direction.step, jax.tree.structure(nothing))
    return dataclasses.replace(direction, step=step), Batch(blanks, context, layout)


def _batch_shape(by_row: list[Array], axes: Axes) -> tuple[int, ...]:
    for name in DESCRIPTIONS:
        if (array := as_array(axes.get(name))) is not None:  # type: ignore[arg-type]
            if name == "lengths":
                return array.shape
            return array.shape[1:] if axes.get("time_major") else array.shape[:-1]
    batch_ndim = axes.get("batch_ndim")
    if batch_ndim is None:
        batch_ndim = _infer_batch_ndim(by_row)
    shape = np.shape(by_row[0]) if by_row else ()
    if not isinstance(batch_ndim, numbers.Integral) or not 0 <= batch_ndim <= len(shape):
        raise ValueError(
            f"Without xs, the carry must show the {batch_ndim!r} batch axes, but has shape {shape}. "
            "Pass a carry [*batch, ...], or `lengths`."
        )
    return shape[:batch_ndim]


def _infer_batch_ndim(by_row: list[Array]) -> int:
    if not by_row or not all(map(np.ndim, by_row)):
        return 0
    ranks = {np.ndim(leaf) for leaf in by_row if jnp.issubdtype(leaf.dtype, jnp.inexact)}
    if len(ranks) != 1:
        raise ValueError(
            f"Without xs, the batch axes of a carry of shapes {list(map(np.shape, by_row))} are ambiguous: "
            "only floating arrays of one rank are taken to have one feature axis. Pass `batch_ndim`."
        )
    return ranks.pop() - 1
