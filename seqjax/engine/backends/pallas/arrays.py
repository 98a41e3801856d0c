"""A recurrence's operands and results in the form that a kernel reads and writes: float32, piece by piece."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends.pallas.plan import Piece, Span, Stage, Vector, plan, span_of, spans_of
from seqjax.engine.internals import Atom
from seqjax.engine.ir.nodes import Product
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.step import Inputs, Outputs


class Operands(NamedTuple):
    """A kernel's arguments.

    Attributes:
        reverse: int32 `[G]`, 1 for the tracks that run backward.
        real: `[G or 1, T, B]`, positive at real steps; or None if all steps are.
        inputs: `[..., pieces read * units]` for each operand that is read other than as a matrix.
        matrices: `[G, pieces of the row * units, pieces read * units]` for each stage.
    """

    reverse: Array
    real: Array | None
    inputs: Inputs[Array]
    matrices: Sequence[Array]


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def call(
    kernel: Callable[[Operands], Any], loop: Loop, real: Array, inputs: Inputs[Array], units: int, rows: int
) -> Outputs[Array]:
    """A `Recur` through `kernel`, which returns the carry and the ys with pieces of `units`, for `rows`."""
    results = internals.without_varying_axes(kernel, _operands(loop, real, inputs, units, rows))
    return _results(loop, real, *results)


def _operands(loop: Loop, real: Array, inputs: Inputs[Array], units: int, rows: int) -> Operands:
    planned = plan(loop.step)

    def in_pieces(a: Array, var: Atom, reads: Vector) -> Array:
        vector = a.reshape(*a.shape[: a.ndim - var.aval.ndim], -1).astype(jnp.float32)
        return _spread(vector, list(map(span_of, reads)), units, vector.ndim - 1)

    groups = map(zip, inputs, loop.step.inputs, planned.reads)
    shared, *by_row = ([in_pieces(*each) for each in group if each[2]] for group in groups)
    return Operands(
        jnp.array(loop.reverse, jnp.int32),
        _padded(real.astype(jnp.float32), rows, 2) if loop.ragged else None,
        Inputs(shared, *jax.tree.map(lambda a: _padded(a, rows, a.ndim - 2), by_row)),
        [_matrix(stage, inputs.shared, units) for stage in planned.stages],
    )


def _results(loop: Loop, real: Array, carry: Sequence[Array], ys: Sequence[Array]) -> Outputs[Array]:
    planned, varying = plan(loop.step), internals.varying_axes([jax.typeof(real)])

    def whole(a: Array, vector: Vector, atom: Atom) -> Array:
        a, units = a[..., : real.shape[2], :], a.shape[-1] // len(vector)
        if any(piece.width != units for piece in vector):
            a = jnp.concatenate([a[..., i * units : i * units + p.width] for i, p in enumerate(vector)], -1)
        return internals.vary(a.reshape(*a.shape[:-1], *atom.aval.shape).astype(atom.aval.dtype), varying)

    return Outputs(
        list(map(whole, carry, planned.carry, loop.step.outputs.carry)),
        list(map(whole, ys, planned.ys, loop.step.outputs.ys)),
        [],
    )


def _matrix(stage: Stage, shared: Sequence[Array], units: int) -> Array:
    def columns(product: Product, reads: Iterable[Piece]) -> Array:
        matrix = product.matrix
        shape = (matrix.width, matrix.depth) if matrix.transposed else (matrix.depth, matrix.width)
        weights = shared[matrix.buffer.index].astype(jnp.float32).reshape(-1, *shape)
        return _spread(weights.mT if matrix.transposed else weights, [*map(span_of, reads)], units, 2)

    def of_row(row: Vector, terms: Iterable[tuple[Product, Piece]]) -> Array:
        by_product = itertools.groupby(terms, lambda term: term[0])
        blocks = [columns(product, (read for _, read in group)) for product, group in by_product]
        return _spread(jnp.concatenate(blocks, 2), spans_of(row), units, 1)

    return jnp.concatenate([*map(of_row, stage.rows, zip(*stage.terms, strict=True))], 1)


def _spread(a: Array, spans: Sequence[Span], units: int, axis: int) -> Array:
    """Gives each span of an axis `units` places."""
    if a.shape[axis] == len(spans) * units and list(spans) == [(i * units, units) for i in range(len(spans))]:
        return a
    parts = (jax.lax.slice_in_dim(a, offset, offset + width, axis=axis) for offset, width in spans)
    return jnp.concatenate(
        [(jnp.repeat if part.shape[axis] == 1 else _padded)(part, units, axis) for part in parts], axis
    )


def _padded(a: Array, size: int, axis: int) -> Array:
    return jnp.pad(a, [(0, size - n if i == axis else 0) for i, n in enumerate(a.shape)])
