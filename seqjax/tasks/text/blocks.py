"""Residual blocks around the sequence-mixing layers, which their papers never use bare."""

from typing import Any

import jax
from flax import nnx

from seqjax import nn

MIXERS = {
    "slstm": nn.SLSTM,
    "mlstm": nn.MLSTM,
    "mamba": nn.Mamba,
    "mamba2": nn.Mamba2,
    "gla": nn.GLA,
    "gated-deltanet": nn.GatedDeltaNet,
    "rwkv7": nn.RWKV7,
    "rglru": nn.RGLRU,
}


class Block(nnx.Module):
    """Adds a mixer's output to its input, and then a feed-forward network's. Each reads a normalised copy."""

    def __init__(
        self, kind: str, width: int, inner: int, dropout: float, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.mixer_norm = nnx.RMSNorm(width, rngs=rngs)
        self.mixer = MIXERS[kind](width, width, rngs=rngs, **options)
        self.network_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, inner, rngs=rngs)
        self.down = nnx.Linear(inner, width, rngs=rngs)
        self.dropout = nn.Dropout(dropout, rngs=rngs)

    def stream(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, jax.Array]:
        carry, mixed = self.mixer.stream(carry, self.mixer_norm(x), **layout)
        x = x + self.dropout(mixed)
        return carry, x + self.dropout(self.down(nnx.relu(self.up(self.network_norm(x)))))


class Blocks(nnx.Module):
    """`depth` blocks and a last norm. `inner` is the width of their networks; `options` go to the mixers."""

    def __init__(
        self,
        kind: str,
        width: int,
        *,
        depth: int,
        inner: int,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.blocks = nnx.List(Block(kind, width, inner, dropout, rngs=rngs, **options) for _ in range(depth))
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def stream(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, jax.Array]:
        finals = []
        for block, state in zip(self.blocks, carry or [None] * len(self.blocks), strict=True):
            state, x = block.stream(state, x, **layout)
            finals.append(state)
        return tuple(finals), self.norm(x)
