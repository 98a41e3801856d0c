"""`remat`: runs time in chunks, so that a gradient keeps one carry a chunk and redoes the rest."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.sequence.layout import Layout
from seqjax.sequence.records import AUTOMATIC_CHUNKS
from seqjax.sequence.types import Tree

Carry = TypeVar("Carry")
Ys = TypeVar("Ys")


def size_of(remat: int, steps: int) -> int | None:
    """The number of steps in a chunk, or None for no chunks."""
    if not remat or steps == 0:
        return None
    if jax.export.is_symbolic_dim(steps):
        raise ValueError(f"remat needs a fixed number of steps, got the symbolic {steps}. Leave it unset.")
    return math.isqrt(steps - 1) + 1 if remat == AUTOMATIC_CHUNKS else min(remat, steps)


def scan(
    run_chunk: Callable[[Carry, Array | int, int], tuple[Carry, Ys]],
    carry: Carry,
    layout: Layout,
    size: int,
    reverse: bool,
) -> tuple[Carry, Ys]:
    """Calls `run_chunk(carry, first step, size)` along time, and writes its outputs into place."""
    axis = layout.time_axis
    whole_chunks = (layout.steps - 1) // size
    odd_steps = layout.steps - whole_chunks * size

    def checkpointed(carry: Carry, first: Array | int, size: int) -> tuple[Carry, Ys]:
        return jax.checkpoint(lambda carry, first: run_chunk(carry, first, size))(carry, first)

    def blank(y: Array) -> Array:
        return jnp.repeat(jnp.zeros_like(jax.lax.slice_in_dim(y, 0, 1, axis=axis)), layout.steps, axis)

    def write(outputs: Ys, ys: Ys, first: Array | int) -> Ys:
        return jax.tree.map(lambda a, y: _fill(a, y, first, axis), outputs, ys)

    def advance(so_far: tuple[Carry, Ys], first: Array) -> tuple[tuple[Carry, Ys], None]:
        carry, outputs = so_far
        carry, ys = checkpointed(carry, first, size)
        return (carry, write(outputs, ys, first)), None

    # The first chunk takes the odd steps, and gives the outputs their types.
    first = whole_chunks * size if reverse else 0
    carry, ys = checkpointed(carry, first, odd_steps)
    outputs = write(jax.tree.map(blank, ys), ys, first)
    firsts = size * jnp.arange(whole_chunks) + (0 if reverse else odd_steps)
    return jax.lax.scan(advance, (carry, outputs), firsts, reverse=reverse)[0]


def sliced(tree: Tree, first: Array | int, size: int, axis: int) -> Tree:
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, size, axis), tree)


def _fill(zeros: Array, part: Array, first: Array | int, axis: int) -> Array:
    """Puts `part` where `zeros` is still blank. XLA adds in place, but copies all to transpose a write."""
    if not jnp.issubdtype(part.dtype, jnp.inexact):
        return jax.lax.dynamic_update_slice_in_dim(zeros, part, first, axis)
    return zeros + jax.lax.dynamic_update_slice_in_dim(jnp.zeros_like(zeros), part, first, axis)
