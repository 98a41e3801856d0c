"""A small random batch for a cell, and two ways to run it: a Python loop and `scan`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.sequence import explain, parallel, scan
from seqjax.sequence.carries import is_key, restructured

ROWS = "loop", "padding", "masks", "segments"  # each row of the batch shows one property
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0], [1, 1, 1, 1, 0]], bool)
SEGMENT_IDS = np.array([[0, 0, 0, 0, 0]] * 3 + [[0, 0, 1, 1, 1]])


def is_float(a: Any) -> bool:
    return hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.inexact)


def floats(tree: Any) -> list[Any]:
    return [a for a in jax.tree.leaves(tree) if is_float(a)]


def with_floats(tree: Any, values: list[Any]) -> Any:
    """Undoes `floats`."""
    source = iter(values)
    return jax.tree.map(lambda a: next(source) if is_float(a) else a, tree)


def at(tree: Any, *index: Any) -> Any:
    return jax.tree.map(lambda a: a[index], tree)


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _with_nan(xs: Any, steps: np.ndarray) -> Any:
    return with_floats(xs, [np.where(steps.T, np.nan, a.T).T.astype(a.dtype) for a in floats(xs)])


def _at_least_float32(a: Any) -> jax.Array:
    a = jnp.asarray(a)
    return a.astype(jnp.float32) if is_float(a) and a.itemsize < 4 else a


class Trial:
    """Its `operands` are three lists: the floating arrays of the cell, the inputs and the context."""

    def __init__(self, cell: Any, x: Any, carry: Any, context: Any) -> None:
        self.rng = np.random.default_rng(0)
        x, carry, context = jax.tree.map(jnp.asarray, (x, carry, context))
        xs = jax.tree.map(self._draw, x)
        self.cell, self.xs, self.carry, self.context = cell, _with_nan(xs, ~MASK), carry, context
        self.operands = tuple([jnp.asarray(a) for a in floats(tree)] for tree in (cell, self.xs, context))
        self.step = jax.jit(lambda weights, *args: with_floats(cell, weights)(*args))

    def _draw(self, example: jax.Array) -> Any:
        shape = (*MASK.shape, *example.shape)
        if is_key(example):
            return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(example)), shape)
        a = np.asarray(example)
        if is_float(a):
            return np.where(a, a * self.rng.uniform(0.5, 1, shape), self.rng.normal(size=shape)).astype(
                a.dtype
            )
        return (self.rng.random(shape) * (a + 1)).astype(int).astype(a.dtype)

    def noise(self, arrays: Any) -> Any:
        return jax.tree.map(lambda a: self.rng.normal(size=a.shape).astype(a.dtype), arrays)

    def spoiled(self) -> Any:
        """The operands with NaN throughout the first row."""
        weights, _, context = self.operands
        return (
            weights,
            [*map(jnp.asarray, floats(_with_nan(self.xs, np.indices(MASK.shape)[0] == 0)))],
            context,
        )

    def first_arguments(self, row: int = 0) -> tuple[Any, ...]:
        """The cell's arguments at a row's first real step."""
        x = jax.tree.map(jnp.asarray, at(self.xs, row, MASK[row].argmax()))
        return self._start(self.cell, x), x, *([] if self.context is None else [self.context])

    def _start(self, cell: Any, x: Any, ended: Any = None) -> Any:
        """The carry at the start of a row, or else after a segment that has `ended` with another."""
        if ended is None and self.carry is not None:
            carry = self.carry
        elif hasattr(cell, "initial_carry"):
            carry = cell.initial_carry(x)
        else:  # a key runs on
            first = restructured(self.carry, ended)
            carry = jax.tree.map(lambda first, last: last if is_key(last) else first, first, ended)
        return jax.tree.map(_at_least_float32, carry)

    def looped(self, operands: Any) -> Any:
        """`(carry, ys)` for each direction, by a Python loop over rows and real steps."""
        return [stacked([self._row(operands, row, order) for row in range(len(ROWS))]) for order in (1, -1)]

    def _row(self, operands: Any, row: int, order: int) -> tuple[Any, Any]:
        cell, xs, context = map(with_floats, (self.cell, self.xs, self.context), operands)
        carry, segment, ys = None, None, {}
        for t in np.flatnonzero(MASK[row])[::order]:
            x = at(xs, row, t)
            if SEGMENT_IDS[row, t] != segment:
                carry, segment = self._start(cell, x, carry), SEGMENT_IDS[row, t]
            carry, ys[t] = self.step(operands[0], carry, x, *([] if context is None else [context]))
        zeros = jax.tree.map(jnp.zeros_like, ys[t])
        return carry, stacked([ys.get(t, zeros) for t in range(MASK.shape[1])])

    def scanned(self, operands: Any, implementation: str | None) -> Any:
        """`looped`, by `scan`."""
        return [
            self._call(scan, operands, reverse=flag, implementation=implementation) for flag in (False, True)
        ]

    def is_served_by(self, implementation: str) -> bool:
        if implementation == "parallel":
            return parallel.base_of(self.cell) is not None
        return self._call(explain, self.operands, implementation=implementation).startswith(implementation)

    def _call(self, runner: Callable[..., Any], operands: Any, **options: Any) -> Any:
        cell, xs, context = map(with_floats, (self.cell, self.xs, self.context), operands)
        carry, context = stacked([(self.carry, context)] * len(ROWS))
        start = None if hasattr(cell, "initial_carry") else self.carry
        options |= {"mask": MASK, "segment_ids": SEGMENT_IDS, "start": start, "context": context}
        return runner(cell, carry, xs, **options)
