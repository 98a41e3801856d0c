"""Draws the masks of a `Noise` for one layer, and hands them to its steps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.dropout import Noise, RecurrentDropout, Zoneout, coin_flips, drop_connect, dropout_mask
from seqjax.sequence.layout import Layout
from seqjax.sequence.tracing import initial_carry_of, trace_direction


def with_noise(
    noise: Noise,
    key: Array,
    cells: Sequence[Any],
    carries: Sequence[Any],
    xs: Any,
    context: Any,
    layout: Layout,
) -> tuple[Sequence[Any], Any, Any]:
    """The steps, inputs and context to scan instead. `cells` and `carries` are by direction."""
    input_key, *keys = jax.random.split(key, 1 + 2 * len(cells))
    if noise.input_dropout:
        xs = _drop_inputs(input_key, noise.input_dropout, xs, layout)
    if noise.drop_connect:
        cells = [
            drop_connect(key, noise.drop_connect, cell) for key, cell in zip(keys[::2], cells, strict=True)
        ]
    if not noise.recurrent_dropout and not noise.zoneout:
        return cells, xs, context
    draws = [
        _draw(noise, key, _shapes(trace_direction(cell, carry, xs, context, layout).carry_types), layout)
        for key, cell, carry in zip(keys[1::2], cells, carries, strict=True)
    ]
    masks, kept = zip(*draws, strict=True)
    x = layout.to_steps(jax.tree.leaves(xs)[0])
    never = jnp.zeros_like(x, bool).any(range(2, x.ndim))  # gives the masks the sharding of the inputs
    kept = jax.tree.map(lambda a: a | jnp.expand_dims(never, range(2, a.ndim)), kept)
    steps = [NoisyCell(cell, jnp.asarray(index > 0)) for index, cell in enumerate(cells)]
    return steps, (xs, layout.from_steps(kept)), (layout.from_rows(masks), context)


def _drop_inputs(key: Array, rate: float, xs: Any, layout: Layout) -> Any:
    leaves, structure = jax.tree.flatten(xs)
    floating = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if not floating:
        raise ValueError(f"input_dropout needs floating inputs, got {leaves[0].dtype}. Embed tokens first.")
    for i, each in zip(floating, jax.random.split(key, len(floating)), strict=True):
        x = jnp.asarray(leaves[i])
        mask = dropout_mask(each, rate, (layout.rows, 1, *x.shape[layout.batch_ndim + 1 :]))
        leaves[i] = x * layout.from_steps(mask).astype(x.dtype)
    return jax.tree.unflatten(structure, leaves)


def _draw(
    noise: Noise, key: Array, shapes: Sequence[tuple[int, ...]], layout: Layout
) -> tuple[list[Array], list[Array]]:
    """One direction's recurrent mask `[rows, ...]` and zoneout masks `[rows, time, ...]`; empty if unused."""
    rates = noise.zoneout if isinstance(noise.zoneout, tuple) else (noise.zoneout,) * len(shapes)
    if not shapes or len(rates) != len(shapes):
        raise ValueError(
            "Zoneout and recurrent dropout need a floating carry, and zoneout one rate or one for each "
            f"of its {len(shapes)} arrays; got zoneout={noise.zoneout}."
        )
    mask_key, *keys = jax.random.split(key, 1 + len(shapes))
    mask, kept = [], []
    if noise.recurrent_dropout:
        mask = [dropout_mask(mask_key, noise.recurrent_dropout, (layout.rows, *shapes[-1]))]
    if noise.zoneout:
        kept = [*map(coin_flips, keys, rates, ((layout.rows, layout.steps, *shape) for shape in shapes))]
    return mask, kept


def _shapes(carry: Any) -> list[tuple[int, ...]]:
    return [a.shape for a in jax.tree.leaves(carry) if jnp.issubdtype(a.dtype, jnp.inexact)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NoisyCell:
    """A step that gets the masks of both directions, since these share their inputs, and applies its own.

    Its direction is an array, so that two like cells still have one code and run in one loop.
    """

    cell: Any
    is_backward: Array

    @property
    def initial_carry(self) -> Callable[[Any], Any]:
        if (start := initial_carry_of(self.cell)) is None:
            raise AttributeError("initial_carry")
        return lambda now: start(now[0])

    def __call__(self, carry: Any, now: tuple[Any, Any], context: tuple[Any, Any]) -> tuple[Any, Any]:
        (x, kept), (masks, given), shapes = now, context, _shapes(carry)
        step, arguments = self.cell, [] if given is None else [given]
        if masks[0]:
            step, arguments = RecurrentDropout(step), [*self._own(masks, shapes[-1:]), *arguments]
        if kept[0]:
            step, x = Zoneout(step), (x, self._own(kept, shapes))
        return step(carry, x, *arguments)

    def _own(self, by_direction: Sequence[list[Array]], shapes: list[tuple[int, ...]]) -> list[Array]:
        first, *other = (masks for masks in by_direction if [mask.shape for mask in masks] == shapes)
        return jax.tree.map(lambda a, b: jnp.where(self.is_backward, b, a), first, *other) if other else first
