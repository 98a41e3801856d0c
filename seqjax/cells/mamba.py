"""Mamba's selective state-space layer."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import silu, softplus
from jax.typing import DTypeLike

from seqjax.cells.base import like, scaled
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_optional_sizes, check_sizes
from seqjax.cells.linear import LinearCell
from seqjax.cells.mixing import ConvMixer, ProjectedMixer


class Selection(NamedTuple):
    """A step's input, and what Mamba's equations make of it."""

    x: Array
    u: Array
    time_step: Array
    b: Array
    c: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MambaCell(ConvMixer, ProjectedMixer, LinearCell):
    """Mamba (Gu and Dao 2023). Its state h is `[state_size, channels]`, with `expand * hidden_size` channels.

        u = silu(conv(x W))
        r, B, C = u W_s
        dt = softplus(r W_t + b_t)
        h' = exp(-dt exp(log_rate)) h + B (dt u)^T
        y = ((C^T h' + skip u) silu(x W_g)) W_o

    Attributes:
        selection_weights: W_s, `[channels, rank + 2 * state_size]`.
        time_step_weights, time_step_bias: W_t, `[rank, channels]`, and b_t.
        log_rate: `[state_size, channels]`.
        gate_weights: W_g, `[input_size, channels]`.

    Example:
        >>> cell, x = MambaCell.init(jax.random.key(0), 3, 4), jnp.ones((2, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.shape, y.shape
        ((2, 16, 8), (2, 4))
    """

    selection_weights: Array
    time_step_weights: Array
    time_step_bias: Array
    log_rate: Array
    skip: Array
    gate_weights: Array

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        state_size: int = 16,
        expand: int = 2,
        conv_size: int = 4,
        rank: int | None = None,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, with rates 1 to `state_size`. By default `rank` is a sixteenth of `hidden_size`."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, state_size=state_size)
        check_sizes(expand=expand, conv_size=conv_size)
        check_optional_sizes(rank=rank)
        draw, channels = Draws(key, dtype), expand * hidden_size
        rank = rank or math.ceil(hidden_size / 16)
        return cls(
            input_weights=draw.weights(input_size, channels),
            conv_weights=draw.weights(conv_size, channels),
            conv_bias=draw.fixed(0, channels),
            selection_weights=draw.weights(channels, rank + 2 * state_size),
            time_step_weights=draw.weights(rank, channels),
            time_step_bias=draw.time_step_bias(channels),
            log_rate=draw.fixed(jnp.log(jnp.arange(1.0, state_size + 1))[:, None], state_size, channels),
            skip=draw.fixed(1, channels),
            gate_weights=draw.weights(input_size, channels),
            output_weights=draw.weights(channels, hidden_size),
            precision=precision,
        )

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Selection:
        u = silu(self.convolve(window))
        rank, states = len(self.time_step_weights), len(self.log_rate)
        r, b, c = jnp.split(self.affine(u, self.selection_weights), [rank, rank + states], axis=-1)
        return Selection(x, u, softplus(self.affine(r, self.time_step_weights, self.time_step_bias)), b, c)

    @jit_if_built_in
    def coefficients(self, now: Selection) -> tuple[Array, Array]:
        written = now.b[..., :, None] * (now.time_step * now.u)[..., None, :]
        rate = jnp.exp(like(written, self.log_rate))
        return jnp.exp(-rate * now.time_step[..., None, :]), written

    @jit_if_built_in
    def read_out(self, h: Array, now: Selection) -> Array:
        recalled = (now.c[..., None] * h).sum(-2) + scaled(now.u, self.skip)
        return self.affine(recalled * silu(self.affine(now.x, self.gate_weights)), self.output_weights)
