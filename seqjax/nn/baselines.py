"""The models that recurrent networks are compared with, as NNX modules."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

from seqjax.baselines import MarkovCell, WindowCell, time_window
from seqjax.heads.masking import real_steps, zero_padding
from seqjax.nn.methods import Module
from seqjax.nn.recurrent import Recurrent
from seqjax.sequence import scan
from seqjax.sequence.stacks import refuse_segment_ids
from seqjax.sequence.types import PyTree


class Markov(Recurrent):
    """Maps tokens `[*batch, time]` to the log-probabilities of the next, as `baselines.MarkovCell` does.

    `Markov.count` makes one. The constructor makes room for a saved one, from its `settings`.

    Example:
        >>> model = Markov.count([[0, 1, 0, 1, 0]], classes=2, order=1)
        >>> model(jnp.array([[0, 1]])).argmax(-1).tolist()
        [[1, 0]]
    """

    def __init__(
        self, *, classes: int, order: int, discount: float, nodes: int, rngs: nnx.Rngs | None = None
    ) -> None:
        self.classes, self.order, self.discount, self.nodes = classes, order, discount, nodes
        blank = jnp.zeros(nodes + 1, jnp.int32)
        super().__init__(MarkovCell(blank[1:], blank[1:], blank, classes, order, discount))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("classes", "order", "discount", "nodes")}

    @classmethod
    def count(cls, sequences: Sequence[ArrayLike], **options: Any) -> Self:
        """The arguments are those of `MarkovCell.count`."""
        cell = MarkovCell.count(sequences, **options)
        model = cls(classes=cell.classes, order=cell.order, discount=cell.discount, nodes=len(cell.tokens))
        nnx.update(model, nnx.state(Recurrent(cell)))
        return model


class WindowNetwork(Module):
    """A ReLU layer on the `past` steps before each step, the step itself and the `future` steps after it.

    With `future=0` it is a fixed-window autoregressive network (Bengio et al. 2003), and can `stream`.

    Example:
        >>> model = WindowNetwork(3, 8, past=6, future=6, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((2, 20, 3)), lengths=[20, 5]).shape
        (2, 20, 8)
    """

    def __init__(
        self, in_features: int, hidden_features: int, *, past: int, future: int = 0, rngs: nnx.Rngs
    ) -> None:
        if min(past, future) < 0:
            raise ValueError(f"past and future count steps, from 0, got {past} and {future}.")
        self.past, self.future, self.out_features = past, future, hidden_features
        self.linear = nnx.Linear((past + 1 + future) * in_features, hidden_features, rngs=rngs)

    def __call__(self, x: Array, **options: Any) -> Array:
        """`options` are `lengths`, `mask`, and `segment_ids` or `resets`. The outputs are zero at padding."""
        return self._layer(time_window(x, past=self.past, future=self.future, **options), options)

    def stream(self, carry: PyTree, x: Array, **options: Any) -> tuple[PyTree, Array]:
        """Continues from `carry`, None at first, over the next chunk `[*batch, time, features]`."""
        if self.future:
            raise ValueError(
                f"A stream cannot see ahead, got future={self.future}. Call the model on all of x."
            )
        refuse_segment_ids(options.get("segment_ids"))
        carry, windows = scan(WindowCell(self.past + 1), carry, x, **options)
        return carry, self._layer(windows, options)

    def _layer(self, windows: Array, options: dict[str, Any]) -> Array:
        if unknown := sorted(options.keys() - {"lengths", "mask", "segment_ids", "resets", "start"}):
            raise TypeError(f"A WindowNetwork takes no option {unknown[0]!r}.")
        real = real_steps(windows, options.get("lengths"), options.get("mask"))
        return zero_padding(nnx.relu(self.linear(windows)), real)
