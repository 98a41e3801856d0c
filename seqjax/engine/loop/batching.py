"""Runs several copies of a loop as one, with the copies as further rows or further tracks."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.loop.contract import Loop, Run
from seqjax.engine.loop.step import Inputs, Outputs

TRACK_AXES = {"shared": 0, "totals": 0, "context": 1, "carry": 1, "xs": 2, "ys": 2}
MOST_SLICES_TO_ADD = 16


class Mapped(NamedTuple):
    """An array with the axis along which the copies lie, or None if they all share it."""

    array: Array
    axis: int | None


def as_more_rows(
    run: Run, loop: Loop, mask: Mapped, operands: Inputs[Mapped], copies: int
) -> Outputs[Mapped]:
    """The copies must share their shared operands, and have no totals."""
    rows = mask.array.shape[1 if mask.axis == 0 else 0]
    merged = functools.partial(_merge, into=0, sizes=(copies, rows))
    by_row = ([merged(operand) for operand in group] for group in operands[1:])
    results = run(loop, merged(mask), Inputs([operand.array for operand in operands.shared], *by_row))
    return Outputs(*([Mapped(a.reshape(copies, rows, *a.shape[1:]), 0) for a in group] for group in results))


def as_more_tracks(
    run: Run,
    loop: Loop,
    mask: Mapped,
    operands: Inputs[Mapped],
    copies: int,
    track_axes: Mapping[str, int] = TRACK_AXES,
) -> Outputs[Mapped]:
    sizes = copies, loop.tracks

    def merged(operand: Mapped, group: str) -> Array:
        axis = track_axes[group]
        serves_all_tracks = operand.axis is None and group == "xs" and operand.array.shape[axis] == 1
        return operand.array if serves_all_tracks else _merge(operand, axis, sizes)

    def parted(a: Array, group: str) -> Mapped:
        axis = track_axes[group]
        return Mapped(a.reshape(*a.shape[:axis], *sizes, *a.shape[axis + 1 :]), axis)

    arrays = Inputs(*([merged(each, name) for each in group] for name, group in operands._asdict().items()))
    results = run(dataclasses.replace(loop, reverse=loop.reverse * copies), merged(mask, "xs"), arrays)
    return Outputs(*([parted(a, name) for a in group] for name, group in results._asdict().items()))


def _merge(operand: Mapped, into: int, sizes: tuple[int, int]) -> Array:
    """Merges the axis of the copies into another, after broadcasting the two to `sizes`."""
    a, axis = operand
    a = jnp.expand_dims(a, into) if axis is None else jnp.moveaxis(a, axis, into)
    return jax.lax.collapse(
        jnp.broadcast_to(a, (*a.shape[:into], *sizes, *a.shape[into + 2 :])), into, into + 2
    )


def sum_over(a: Array, axis: int) -> Array:
    """On a CPU, XLA adds a few slices several times as fast as it reduces an inner axis."""
    if not 0 < a.shape[axis] <= MOST_SLICES_TO_ADD:
        return a.sum(axis)
    return functools.reduce(jnp.add, jnp.unstack(a, axis=axis))
