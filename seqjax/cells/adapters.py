"""Gives any step the two methods that the library calls, both on one row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.cells.wrappers import Wrapper

PROBE_ROWS = 7919  # a batch size unlike any width


def as_cell(step: Any) -> Any:
    """`step`, with `initial_carry(x)` if it has Flax's `initialize_carry` in its place."""
    if not callable(step):
        raise TypeError(f"The step must be a cell or a function (carry, x) -> (carry, y), got {step!r}.")
    if hasattr(step, "bind") and getattr(step, "scope", True) is None:
        raise TypeError(
            f"A Linen cell needs its parameters, got a bare {type(step).__name__}. "
            "Pass `cell.bind(variables)`."
        )
    is_flax_cell = hasattr(step, "initialize_carry") and not hasattr(step, "initial_carry")
    return FlaxCell(step) if is_flax_cell else step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FlaxCell(Wrapper):
    """A cell of NNX or Linen. One that takes `input_shape[0]` for the batch gets a batch of one row."""

    def initial_carry(self, x: Array) -> Any:
        batch_axes = self._batch_axes(x)
        if batch_axes is None:
            return self._initialize_carry(x.shape)
        return _map_with_axes(jnp.squeeze, self._initialize_carry((1, *x.shape)), batch_axes)

    def __call__(self, carry: Any, x: Any, *context: Any, **options: Any) -> tuple[Any, Any]:
        batch_axes = self._batch_axes(x)
        if batch_axes is None:
            return self.cell(carry, x, *context, **options)
        carry = _map_with_axes(jnp.expand_dims, carry, batch_axes)
        x, context, options = jax.tree.map(lambda a: a[None], (x, context, options))
        carry, y = self.cell(carry, x, *context, **options)
        return _map_with_axes(jnp.squeeze, carry, batch_axes), jax.tree.map(lambda a: a[0], y)

    def _initialize_carry(self, input_shape: tuple[int, ...]) -> Any:
        from flax import nnx  # loaded already, by the cell

        if isinstance(getattr(self.cell.initialize_carry, "__self__", None), nnx.Module):
            return self.cell.initialize_carry(input_shape, nnx.Rngs(0))
        return self.cell.initialize_carry(jax.random.key(0), input_shape)

    def _batch_axes(self, x: Any) -> list[tuple[int, ...]] | None:
        """Where each leaf of the carry has its batch axis, or None if the cell serves a bare row."""
        is_flax_own = getattr(self.cell.initialize_carry, "__module__", "").startswith("flax.")
        if is_flax_own or not hasattr(x, "shape"):
            return None
        of_a_batch = self._carry_shapes((PROBE_ROWS, *x.shape))
        if of_a_batch is None:
            return None
        without_batch = [tuple(size for size in shape if size != PROBE_ROWS) for shape in of_a_batch]
        if self._carry_shapes(x.shape) == without_batch:
            return None
        return [tuple(axis for axis, size in enumerate(shape) if size == PROBE_ROWS) for shape in of_a_batch]

    def _carry_shapes(self, input_shape: tuple[int, ...]) -> list[tuple[int, ...]] | None:
        """None if the cell does not take inputs of this rank."""
        try:
            carry = jax.eval_shape(lambda: self._initialize_carry(input_shape))
        except (AssertionError, IndexError, NotImplementedError, TypeError, ValueError):
            return None
        return [np.shape(leaf) for leaf in jax.tree.leaves(carry)]


def _map_with_axes(function: Any, carry: Any, axes: list[tuple[int, ...]]) -> Any:
    leaves, structure = jax.tree.flatten(carry)
    return jax.tree.unflatten(structure, map(function, leaves, axes))
