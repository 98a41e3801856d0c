"""Cells that see their last few inputs, for a short convolution or a token shift."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class WindowedState(NamedTuple):
    """The carry of a `Windowed` cell.

    Attributes:
        recent: the last `window_size - 1` projected inputs, oldest first.
        state: that of the recurrence.
    """

    recent: tuple[Array, ...]
    state: Any


class Windowed:
    """Put before `LinearCell` or `MatrixCell` among a cell's bases, it gives the cell a window of inputs.

        window = project(x[t - window_size + 1]), ..., project(x[t])
        state', y = step(state, features(window, x[t]))

    The window is part of the carry. So it holds real steps only, and is zeros where a sequence starts.

    Example:
        >>> import seqjax
        >>> class SumOfChanges(Windowed, seqjax.LinearCell):
        ...     window_size = 2
        ...     def coefficients(self, window):
        ...         return 1.0, jnp.abs(window[1] - window[0])
        >>> xs, mask = jnp.array([1.0, 99, 3, 2]), [True, False, True, True]
        >>> seqjax.scan(SumOfChanges(), None, xs, mask=mask, implementation="parallel")[1].tolist()
        [1.0, 0.0, 3.0, 4.0]
    """

    @property
    def window_size(self) -> int:
        """The number of steps in the window, the present one included."""
        raise NotImplementedError(f"{type(self).__name__} must define `window_size`.")

    def project(self, x: Any) -> Array:
        """The array that the window keeps of a step's input. Unless overridden, it is the input."""
        return x

    def features(self, window: tuple[Array, ...], x: Any) -> Any:
        """What `coefficients` and `read_out` get in place of x. Unless overridden, it is the window."""
        return window

    def initial_carry(self, x: Any) -> Any:
        recent = self.empty_window(x)
        _, features = self.slide(recent, x)
        return WindowedState(recent, super().initial_carry(features))  # type: ignore[misc]

    def __call__(self, carry: Any, x: Any, *context: Any) -> tuple[Any, Any]:
        recent, state = self.split_carry(carry)
        recent, features = self.slide(recent, x)
        state, y = super().__call__(state, features, *context)  # type: ignore[misc]
        return WindowedState(recent, state), y

    def split_carry(self, carry: Any) -> WindowedState:
        """`carry`, after a check that it is more than the state."""
        if not isinstance(carry, tuple | list) or len(carry) != 2:
            raise ValueError(
                f"This {type(self).__name__} has a carry `WindowedState(recent, state)`, got a "
                f"{type(carry).__name__}. To begin from h, pass `cell.initial_carry(x)._replace(state=h)`."
            )
        return WindowedState(*carry)

    def empty_window(self, x: Any) -> tuple[Array, ...]:
        """The recent inputs where a sequence starts."""
        newest = self.project(x)
        return tuple(jnp.zeros_like(newest) for _ in range(self.window_size - 1))

    def slide(self, recent: tuple[Array, ...], x: Any) -> tuple[tuple[Array, ...], Any]:
        """The recent inputs after a step, and the step's features."""
        newest = self.project(x)
        got, wanted = list(map(jnp.shape, recent)), [jnp.shape(newest)] * (self.window_size - 1)
        if got != wanted:
            raise ValueError(
                f"This {type(self).__name__} keeps recent inputs of shapes {wanted}, but got {got}. "
                "Start from `cell.initial_carry(x)`."
            )
        window = (*recent, newest)
        return window[1:], self.features(window, x)
