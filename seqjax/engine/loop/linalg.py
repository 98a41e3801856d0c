"""Factorisations of small matrices, as one rank-one update for each row. They match JAX's primitives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LARGEST = 16  # rows or columns; the code grows with their square


def _row(matrix: Array, index: int) -> Array:
    return lax.index_in_dim(matrix, index, 0, keepdims=False)


def _outer(column: Array, row: Array) -> Array:
    return lax.dot_general(column, row, (((), ()), ((), ())))


@jax.jit
def cholesky(a: Array) -> Array:
    """The lower factor of `a`, from its lower triangle. All NaN unless `a` is positive definite."""
    rest, rows = a.T, []
    for index in range(len(a)):
        row = _row(rest, index)
        row = row / lax.sqrt(_row(row, index))
        rest = rest - _outer(row, row)
        rows.append(row)
    is_definite = _row(rows[-1], len(a) - 1) > 0  # a pivot that is not positive has made the last one NaN
    return jnp.where(is_definite, jnp.triu(jnp.stack(rows)), jnp.nan).T


@jax.jit
def lu(a: Array) -> tuple[Array, Array, Array]:
    """Gaussian elimination with partial pivoting: both factors in one matrix, the swaps, and their effect."""
    rows, columns = (jnp.arange(size, dtype=np.int32) for size in a.shape)
    permutation, pivots = rows, []
    for index in range(min(a.shape)):
        pivot = index + lax.argmax(lax.abs(_row(a.T, index)[index:]), 0, np.int32)
        swapped = jnp.where(rows == index, pivot, jnp.where(rows == pivot, index, rows))
        a, permutation = (
            x.at[swapped].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in (a, permutation)
        )
        row, column = _row(a, index), _row(a.T, index)
        diagonal = _row(row, index)
        factors = column / jnp.where(diagonal == 0, 1, diagonal)
        eliminated = jnp.where(columns == index, factors[:, None], a - _outer(factors, row))
        a = jnp.where((rows > index)[:, None] & (columns >= index), eliminated, a)
        pivots.append(pivot)
    return a, jnp.stack(pivots), permutation


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: bool
) -> Array:
    """Solves `a x = b`, or `x a = b`, by substitution. It reads only the named triangle of `a`."""
    if transpose_a == left_side:
        a, lower = a.T, not lower
    solution = _substitute(a, b if left_side else b.T, lower, unit_diagonal)
    return solution if left_side else solution.T


@jax.jit(static_argnums=(2, 3))
def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    solved = {}
    for index in range(len(a)) if lower else reversed(range(len(a))):
        column, row = _row(a.T, index), _row(b, index)
        solved[index] = row if unit_diagonal else row / _row(column, index)
        b = b - _outer(column, solved[index])  # only the rows still to solve are read again
    return jnp.stack([solved[index] for index in range(len(a))])
