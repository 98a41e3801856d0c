"""A decoder with attention as an NNX module."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqjax.attention import AttentionCell, ScoreName, Source
from seqjax.nn.recurrent import Recurrent
from seqjax.sequence import stack
from seqjax.sequence.types import Integers, PyTree, Step


class Attention(Recurrent):
    """A layer of `seqjax.AttentionCell` around `cell`, which takes `in_features + source_features` features.

    Calls, `step` and `stream` take `context=model.source(states, lengths=)`. An output is the cell's, and
    then what was read from the source.

    Args:
        cell: seqjax's, Flax's, or your own pytree or module.
        score, attention_features: as `score` and `attention_size` of `AttentionCell.init`.
        **options: those of `Recurrent`, such as the rates of noise.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> model = Attention(nnx.GRUCell(3 + 6, 5, rngs=rngs), 3, 6, score="dot", rngs=rngs)
        >>> source = model.source(jnp.ones((2, 4, 6)), lengths=[4, 2])
        >>> model(jnp.ones((2, 7, 3)), context=source).shape
        (2, 7, 11)
    """

    def __init__(
        self,
        cell: Step,
        in_features: int,
        source_features: int,
        *,
        score: ScoreName = "additive",
        attention_features: int | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        if isinstance(cell, Recurrent):
            raise TypeError(
                f"Attention wraps one cell, got a {type(cell).__name__}, which runs whole sequences. "
                "Pass its `cells[0]`, and put any further layers after the attention."
            )
        attention = AttentionCell.init(
            rngs.params(),
            cell,
            in_features,
            source_features,
            score=score,
            attention_size=attention_features,
            dtype=param_dtype,
        )
        super().__init__(attention, rngs=rngs, **options)

    def source(self, states: ArrayLike, *, lengths: Integers = None, mask: Integers = None) -> Source:
        """The context for `states`, `[*batch, places, source_features]`, whatever `time_major` is."""
        return self.cells[0].source(states, lengths=lengths, mask=mask)

    def weights(self, x: Array, *, context: Source, initial_carry: PyTree = None, **options: Any) -> Array:
        """Where each step of a call without noise looks: `[*batch, time, places]`, zero at padding."""
        options |= {"time_major": self.time_major, "implementation": self.implementation}
        layers = [self.cells[0].with_weights()]
        _, (_, weights) = stack(layers, initial_carry, x, context=context, **options)
        return weights
