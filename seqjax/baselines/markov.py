"""An order-k Markov model, whose n-grams form a trie. As a cell, its state is a place in that trie."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

UNSEEN, ROOT = 0, 1  # the node of every n-gram that was never counted, and that of the empty one


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MarkovCell:
    """Reads a token, and gives the log-probabilities `[classes]` of the next, given the last `order` tokens.

    It is smoothed by interpolated Kneser-Ney (Chen and Goodman 1998). From a uniform p, and for ever longer
    contexts h that were seen:

        p(x) <- (max(n(hx) - discount, 0) + discount |{y: n(hy) > 0}| p(x)) / sum_y n(hy)

    For the longest contexts n is the count; for the others, the number of distinct tokens seen before hx.

    Attributes:
        tokens, counts: `[nodes]`, the last token of each n-gram, and its n.
        first_child: `[nodes + 1]`. The n-grams that extend node i are `first_child[i] : first_child[i + 1]`.

    Example:
        >>> import seqjax
        >>> cell = MarkovCell.count([[0, 1, 2, 0, 1, 2, 0]], classes=3, order=2)
        >>> _, log_p = seqjax.scan(cell, None, jnp.array([[0, 1, 2]]))
        >>> log_p.argmax(-1).tolist()
        [[1, 2, 0]]
    """

    tokens: Array
    counts: Array
    first_child: Array
    classes: int = dataclasses.field(metadata={"static": True})
    order: int = dataclasses.field(metadata={"static": True})
    discount: float = dataclasses.field(default=0.85, metadata={"static": True})
    num_feature_axes: ClassVar[int] = 0

    def __post_init__(self) -> None:
        if self.order < 0 or not 0 < self.discount <= 1:
            raise ValueError(
                f"Markov needs order >= 0 and 0 < discount <= 1, got {self.order} and {self.discount}."
            )

    @classmethod
    def count(
        cls, sequences: Sequence[ArrayLike], *, classes: int, order: int, discount: float = 0.85
    ) -> Self:
        """Count the n-grams of unpadded `sequences` of tokens, in memory near `order` times their size."""
        text, position = _joined(sequences, classes)
        parents, tokens, counts = [np.array([-1, -1])], [np.zeros(2, int)], [np.zeros(2, int)]
        shorter = np.full(len(text), ROOT)  # by position, the node of the n-gram that ends there
        first_node = 2
        for n in range(order + 1):
            [ends] = np.nonzero(position >= n)
            keys = shorter[ends - 1] * classes + text[ends]
            keys, example, which, count = np.unique(
                keys, return_index=True, return_inverse=True, return_counts=True
            )
            if n:
                size = len(counts[-1])
                counts[-1] = np.bincount(shorter[ends[example]] - (first_node - size), minlength=size)
            parents, tokens, counts = [*parents, keys // classes], [*tokens, keys % classes], [*counts, count]
            shorter[ends], first_node = first_node + which, first_node + len(keys)
        first_child = np.searchsorted(np.concatenate(parents), np.arange(first_node + 1))
        arrays = np.concatenate(tokens), np.concatenate(counts), first_child
        return cls(*(jnp.asarray(array, jnp.int32) for array in arrays), classes, order, discount)  # type: ignore[call-arg, arg-type]

    def initial_carry(self, x: Array) -> Array:
        """The nodes of the last 0, 1, ..., `order` tokens, `[*batch, order + 1]`, before there are any."""
        return jnp.zeros_like(x, jnp.int32)[..., None] + jnp.where(jnp.arange(self.order + 1), UNSEEN, ROOT)

    def __call__(self, nodes: Array, x: Array) -> tuple[Array, Array]:
        """One step on one row. A token outside the classes is a context never seen."""
        children = self._children(nodes[:-1])
        nodes = nodes.at[1:].set(jnp.where(self.tokens[children] == x, children, UNSEEN).max(-1))
        children = self._children(nodes)
        counts = jax.vmap(lambda c: jnp.zeros(self.classes).at[self.tokens[c]].add(self.counts[c]))(children)
        p = jnp.full(self.classes, 1 / self.classes)
        for n in counts:
            shared = jnp.maximum(n - self.discount, 0) + self.discount * (n > 0).sum() * p
            p = jnp.where(n.any(), shared / jnp.maximum(n.sum(), 1), p)
        return nodes, jnp.log(p)

    def _children(self, nodes: Array) -> Array:
        """`[len(nodes), classes]`: the children of each node, filled up with UNSEEN."""
        children = self.first_child[nodes][:, None] + jnp.arange(self.classes, dtype=jnp.int32)
        return jnp.where(children < self.first_child[nodes + 1][:, None], children, UNSEEN)


def _joined(sequences: Sequence[ArrayLike], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """All the tokens end to end, and the position of each within its sequence."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    for array in arrays:
        if array.ndim != 1 or not np.isin(array, np.arange(classes)).all():
            raise ValueError(
                f"Each sequence must be a list of tokens in 0..{classes - 1}, got "
                f"{np.array2string(array, threshold=8)}. Pass a list of sequences, without their padding."
            )
    positions = [np.arange(len(array)) for array in arrays]
    return np.concatenate([[], *arrays]).astype(np.int64), np.concatenate([[], *positions])
