"""Cells whose state is a matrix that decays, is corrected and is written to. They run in chunks of steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Coefficients(NamedTuple):
    """One step of a `MatrixCell`. Leading axes, such as heads, broadcast against each other.

    Attributes:
        query, key: `[..., keys]`.
        value: `[..., values]`.
        log_decay: at most zero. `[..., keys]`, or `[..., 1]` for one decay a head, which is cheaper.
        b: `[..., keys]`, what the correction reads of the old state. None for no correction.
        a: `[..., keys]`, where the correction is written. None for the key, as in a delta rule.
    """

    query: Array
    key: Array
    value: Array
    log_decay: Array
    b: Array | None = None
    a: Array | None = None

    def state_shape(self) -> tuple[int, ...]:
        """`[..., keys, values]`. It checks that the coefficients fit each other."""
        shapes = {name: jnp.shape(array) for name, array in self._asdict().items() if array is not None}
        widths = {shapes[name][-1:] for name in ("query", "key", "b", "a") if name in shapes}
        fits = all(shapes.values()) and len(widths) == 1 and shapes["log_decay"][-1:] in (*widths, (1,))
        if not fits or (self.a is not None and self.b is None):
            raise ValueError(
                "query, key, b and a must end in one axis of keys, log_decay in that or an axis of 1, and "
                f"a needs b; got shapes {shapes}. Give one decay a head as `log_decay[..., None]`."
            )
        heads = jnp.broadcast_shapes(*(shape[:-1] for shape in shapes.values()))
        return *heads, shapes["key"][-1], shapes["value"][-1]


class MatrixCell:
    """The base of matrix states: define `coefficients`, and the step and the chunkwise form both follow.

        S' = (diag(exp(log_decay)) + a b^T) S + key value^T
        y = read_out(query^T S', x)

    A `context` given to `scan` is a further argument of `coefficients` and `read_out`.

    Example:
        >>> import seqjax
        >>> class DeltaRule(MatrixCell):
        ...     def coefficients(self, x):
        ...         key, value = x[:2], x[2:]
        ...         return Coefficients(key, key, value, log_decay=jnp.zeros(1), b=-key)
        >>> xs = jnp.array([[1.0, 0, 5], [0, 1, 6], [1, 0, 7]])
        >>> seqjax.scan(DeltaRule(), None, xs, implementation="parallel")[0].tolist()
        [[7.0], [6.0]]
    """

    def coefficients(self, x: Any, *context: Any) -> Coefficients:
        """Those of one step, from its input alone."""
        raise NotImplementedError(f"{type(self).__name__} must define `coefficients(x) -> Coefficients`.")

    def read_out(self, recalled: Array, x: Any, *context: Any) -> Any:
        """The output, from what the query recalls, `[..., values]`. Unless overridden, it is that."""
        return recalled

    def initial_carry(self, x: Any) -> Any:
        """Zeros `[..., keys, values]`. A cell that takes a `context` must override this, or get a carry."""
        step = self.coefficients(x)
        return jnp.broadcast_to(jnp.zeros_like(_outer(step.key, step.value)), step.state_shape())

    def __call__(self, state: Any, x: Any, *context: Any) -> tuple[Any, Any]:
        step = self.coefficients(x, *context)
        if jnp.shape(state) != step.state_shape():
            raise ValueError(
                f"This {type(self).__name__} has a state of shape {step.state_shape()}, but got one of shape "
                f"{jnp.shape(state)}. Start from `cell.initial_carry(x)`."
            )
        if step.b is None:
            written = _outer(step.key, step.value)
        elif step.a is None:
            written = _outer(step.key, step.value + _read(step.b, state))
        else:
            written = _outer(step.key, step.value) + _outer(step.a, _read(step.b, state))
        state = jnp.exp(step.log_decay)[..., None] * state + written
        return state, self.read_out(_read(step.query, state), x, *context)


def _outer(key: Array, value: Array) -> Array:
    return key[..., :, None] * value[..., None, :]


def _read(query: Array, state: Array) -> Array:
    return (query[..., None] * state).sum(-2)
