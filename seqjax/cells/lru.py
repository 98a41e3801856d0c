"""The linear recurrent unit."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from seqjax.cells.base import init_affine, like
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.linear import DenseLinearCell


class LRUState(NamedTuple):
    """A complex vector as two real ones."""

    real: Array
    imag: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LRUCell(DenseLinearCell):
    """The linear recurrent unit (Orvieto et al. 2023). Its carry is an `LRUState` of `state_size` units.

        h' = exp(-exp(log_decay) + i exp(log_phase)) h + exp(log_gain) (x B)
        y = Re(h' C) + x D

    Attributes:
        input_weights: [Re B, Im B], `[input_size, 2 * state_size]`.
        output_weights: Re C above -Im C, `[2 * state_size, hidden_size]`.
        skip_weights: D, `[input_size, hidden_size]`.

    Example:
        >>> cell, x = LRUCell.init(jax.random.key(0), 3, 5, state_size=8), jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> h.real.shape, y.shape
        ((2, 8), (2, 5))
    """

    output_weights: Array
    skip_weights: Array
    log_decay: Array
    log_phase: Array
    log_gain: Array

    @property
    def hidden_size(self) -> int:
        return self.skip_weights.shape[-1]

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        state_size: int | None = None,
        radii: tuple[float, float] = (0.9, 0.999),
        max_phase: float = 2 * math.pi,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, with eigenvalues uniform on the ring between `radii`, at angles up to `max_phase`."""
        if not (0 <= radii[0] <= radii[1] <= 1 and max_phase > 0):
            raise ValueError(
                f"An LRU needs 0 <= radii <= 1 in order and max_phase > 0, got {radii}, {max_phase}."
            )
        states = hidden_size if state_size is None else state_size
        arrays = _init_lru(key, input_size, hidden_size, states, dtype, radii, max_phase)
        return cls(*arrays, precision=precision)

    @jit_if_built_in
    def coefficients(self, x: Array) -> tuple[LRUState, LRUState]:
        self.check_widths(x)
        real, imag = jnp.split(self.affine(x, self.input_weights), 2, axis=-1)
        decay, phase, gain = (jnp.exp(like(real, a)) for a in (self.log_decay, self.log_phase, self.log_gain))
        radius = jnp.exp(-decay)
        return LRUState(radius * jnp.cos(phase), radius * jnp.sin(phase)), LRUState(gain * real, gain * imag)

    @staticmethod
    def multiply(a: LRUState, h: LRUState) -> LRUState:
        return LRUState(a[0] * h[0] - a[1] * h[1], a[0] * h[1] + a[1] * h[0])

    @jit_if_built_in
    def read_out(self, h: LRUState, x: Array) -> Array:
        recalled = self.affine(jnp.concatenate(h, -1), self.output_weights)
        return recalled + self.affine(x, self.skip_weights)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _init_lru(
    key: Array, inputs: int, outputs: int, states: int, dtype: DTypeLike, radii: Any, max_phase: float
) -> list[Array]:
    key, *keys = jax.random.split(key, 4)
    sizes = (inputs, states, 2), (2 * states, outputs, 1), (inputs, outputs, 1)
    weights = [init_affine(each, *size, dtype)[0] for each, size in zip(keys, sizes, strict=True)]
    ring, angle = jax.random.uniform(key, (2, states), minval=1e-6)
    squared = jnp.clip(radii[0] ** 2 + ring * (radii[1] ** 2 - radii[0] ** 2), 1e-6, 1 - 1e-6)
    positives = -jnp.log(squared) / 2, max_phase * angle, jnp.sqrt(1 - squared)
    return [*weights, *(jnp.log(a).astype(dtype) for a in positives)]
