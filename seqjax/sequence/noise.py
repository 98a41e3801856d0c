"""Noise as a wrapper: draws the masks of a `Noise` for one layer, and hands them to its steps.

Unlike the other wrappers it comes before the trace, since recurrent dropout reaches inside the cell.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.adapters import as_cell
from seqjax.cells.dropout import Noise, RecurrentDropout, Zoneout, coin_flips, drop_connect, dropout_mask
from seqjax.sequence import tracing
from seqjax.sequence.layout import Layout
from seqjax.sequence.records import Batch, Direction
from seqjax.sequence.types import PyTree, Step

Shape = tuple[int, ...]
MasksByDirection = Sequence[list[Array]]


class Masks(NamedTuple):
    """One direction's. A list is empty if its kind of noise is off."""

    recurrent: list[Array]  # one, `[rows, ...]`
    kept: list[Array]  # zoneout's, `[rows, time, ...]` for each floating array of the carry


def with_noise(
    noise: Noise, key: Array, directions: Sequence[Direction], batch: Batch
) -> tuple[list[Direction], Batch]:
    """The directions and the batch to scan instead."""
    layout = batch.layout
    input_key, *keys = jax.random.split(key, 1 + 2 * len(directions))
    weight_keys, mask_keys = keys[::2], keys[1::2]
    if noise.input_dropout:
        batch = batch._replace(xs=_drop_inputs(input_key, noise.input_dropout, batch.xs, layout))
    if noise.drop_connect:
        directions = [
            dataclasses.replace(direction, step=drop_connect(key, noise.drop_connect, direction.step))
            for key, direction in zip(weight_keys, directions, strict=True)
        ]
    if not noise.recurrent_dropout and not noise.zoneout:
        return list(directions), batch

    masks = [
        _draw(noise, key, _floating_shapes(tracing.trace(direction, batch).arguments.carry), layout)
        for key, direction in zip(mask_keys, directions, strict=True)
    ]
    kept = _sharded_as_inputs([each.kept for each in masks], batch)
    noisy = [
        dataclasses.replace(direction, step=NoisyCell(as_cell(direction.step), jnp.asarray(index > 0)))
        for index, direction in enumerate(directions)
    ]
    xs = batch.xs, layout.from_steps(kept)
    context = layout.from_rows([each.recurrent for each in masks]), batch.context
    return noisy, Batch(xs, context, layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NoisyCell:
    """A step that gets the masks of both directions, since these share their inputs, and applies its own.

    Its direction is an array, so that two like cells still have one code and run in one loop.
    """

    cell: Step
    is_backward: Array

    @property
    def initial_carry(self) -> Callable[[PyTree], PyTree]:
        initial_carry = self.cell.initial_carry  # type: ignore[attr-defined]
        return lambda inputs: initial_carry(inputs[0])

    def __call__(
        self, carry: PyTree, inputs: tuple[PyTree, MasksByDirection], context: tuple[MasksByDirection, PyTree]
    ) -> tuple[PyTree, PyTree]:
        x, kept = inputs
        recurrent, given = context
        shapes = _floating_shapes(carry)
        step = self.cell
        arguments = [] if given is None else [given]
        if recurrent[0]:
            step = RecurrentDropout(step)
            arguments = [*self._own(recurrent, shapes[-1:]), *arguments]
        if kept[0]:
            step = Zoneout(step)
            x = x, self._own(kept, shapes)
        return step(carry, x, *arguments)

    def _own(self, by_direction: MasksByDirection, shapes: list[Shape]) -> list[Array]:
        fitting = [masks for masks in by_direction if [mask.shape for mask in masks] == shapes]
        if len(fitting) == 1:
            return fitting[0]
        return jax.tree.map(
            lambda forward, backward: jnp.where(self.is_backward, backward, forward), *fitting
        )


def _drop_inputs(key: Array, rate: float, xs: PyTree, layout: Layout) -> PyTree:
    leaves, structure = jax.tree.flatten(xs)
    floating = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if not floating:
        raise ValueError(f"input_dropout needs floating inputs, got {leaves[0].dtype}. Embed tokens first.")
    for i, each in zip(floating, jax.random.split(key, len(floating)), strict=True):
        x = jnp.asarray(leaves[i])
        mask = dropout_mask(each, rate, (layout.rows, 1, *x.shape[layout.batch_ndim + 1 :]))
        leaves[i] = x * layout.from_steps(mask).astype(x.dtype)
    return jax.tree.unflatten(structure, leaves)


def _draw(noise: Noise, key: Array, shapes: Sequence[Shape], layout: Layout) -> Masks:
    rates = noise.zoneout if isinstance(noise.zoneout, tuple) else (noise.zoneout,) * len(shapes)
    if not shapes or len(rates) != len(shapes):
        raise ValueError(
            "Zoneout and recurrent dropout need a floating carry, and zoneout one rate or one for each "
            f"of its {len(shapes)} arrays; got zoneout={noise.zoneout}."
        )
    mask_key, *keys = jax.random.split(key, 1 + len(shapes))
    masks = Masks([], [])
    if noise.recurrent_dropout:
        masks.recurrent.append(dropout_mask(mask_key, noise.recurrent_dropout, (layout.rows, *shapes[-1])))
    if noise.zoneout:
        for each, rate, shape in zip(keys, rates, shapes, strict=True):
            masks.kept.append(coin_flips(each, rate, (layout.rows, layout.steps, *shape)))
    return masks


def _sharded_as_inputs(kept: MasksByDirection, batch: Batch) -> MasksByDirection:
    x = batch.layout.to_steps(jax.tree.leaves(batch.xs)[0])
    never = jnp.zeros_like(x, bool).any(range(2, x.ndim))
    return jax.tree.map(lambda a: a | jnp.expand_dims(never, range(2, a.ndim)), kept)


def _floating_shapes(carry: PyTree) -> list[Shape]:
    return [a.shape for a in jax.tree.leaves(carry) if jnp.issubdtype(a.dtype, jnp.inexact)]
