"""Cells whose state follows h' = a h + b, with a and b from the input alone. They run parallel in time."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.base import STATIC, DenseCell


class LinearCell:
    """The base of linear cells: define `coefficients`, and the step and the parallel form both follow.

        a, b = coefficients(x)
        h' = multiply(a, h) + b
        y = read_out(h', x)

    A `context` given to `scan` is a further argument of `coefficients` and `read_out`.

    Example:
        >>> import seqjax
        >>> class MovingAverage(LinearCell):
        ...     def coefficients(self, x):
        ...         return 0.5, 0.5 * x
        >>> seqjax.scan(MovingAverage(), None, jnp.full(3, 8.0), implementation="parallel")[1].tolist()
        [4.0, 6.0, 7.0]
    """

    def coefficients(self, x: Any, *context: Any) -> tuple[Any, Any]:
        """a and b for one step's input. b is shaped like the state, which may be a pytree."""
        raise NotImplementedError(f"{type(self).__name__} must define `coefficients(x) -> (a, b)`.")

    @staticmethod
    def multiply(a: Any, h: Any) -> Any:
        """The product a h, leaf by leaf unless overridden. It must be associative: h may be another a."""
        return jax.tree.map(jnp.multiply, a, h)

    def read_out(self, h: Any, x: Any, *context: Any) -> Any:
        """The output, from the new state and the input. Unless overridden, it is the state."""
        return h

    def initial_carry(self, x: Any) -> Any:
        """Zeros shaped like b. A cell that takes a `context` must override this, or be given a carry."""
        return jax.tree.map(jnp.zeros_like, self.coefficients(x)[1])

    def __call__(self, h: Any, x: Any, *context: Any) -> tuple[Any, Any]:
        a, b = self.coefficients(x, *context)
        got, wanted = ([jnp.shape(leaf)[-1:] for leaf in jax.tree.leaves(tree)] for tree in (h, b))
        if got != wanted:
            raise ValueError(
                f"This {type(self).__name__} has a state of widths {wanted}, but got one of widths {got}. "
                "Start from `cell.initial_carry(x)`."
            )
        h = jax.tree.map(jnp.add, self.multiply(a, h), b)
        return h, self.read_out(h, x, *context)


@dataclasses.dataclass(frozen=True, eq=False)
class DenseLinearCell(LinearCell):
    """A linear cell that multiplies and checks its input as a `DenseCell` does."""

    input_weights: Array
    precision: Any = dataclasses.field(default=None, kw_only=True, metadata=STATIC)
    num_feature_axes: ClassVar[int] = 1
    input_size: ClassVar[Any] = DenseCell.input_size
    affine: ClassVar[Any] = DenseCell.affine
    check_widths: ClassVar[Any] = DenseCell.check_widths
