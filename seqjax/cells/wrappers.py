"""Cells made from other cells."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import like


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    """A cell around another, whose initial carry and feature axes it has."""

    cell: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("initial_carry", "initialize_carry", "num_feature_axes"):
            return getattr(self.cell, name)
        raise AttributeError(name)


def innermost(cell: Any) -> Any:
    return innermost(cell.cell) if isinstance(cell, Wrapper) else cell


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Checkpointed(Wrapper):
    """`jax.checkpoint` for a cell: its gradient saves only the carry at each step, and redoes the rest.

    Example:
        >>> import seqjax
        >>> cell = Checkpointed(seqjax.LSTMCell.init(jax.random.key(0), 3, 5))
        >>> seqjax.scan(cell, None, jnp.ones((2, 4, 3)))[1].shape
        (2, 4, 5)
    """

    def __call__(self, *args: Any, **options: Any) -> Any:
        return jax.checkpoint(lambda *args, **options: self.cell(*args, **options), prevent_cse=False)(
            *args, **options
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LearnedCarry(Wrapper):
    """A cell whose initial carry is a parameter. Every row starts from it, and so does every segment.

    Attributes:
        start: the carry of one row, without batch axes.

    Example:
        >>> import seqjax
        >>> cell = LearnedCarry(lambda h, x: (h + x, h + x), start=jnp.array(10.0))
        >>> seqjax.scan(cell, None, jnp.ones(4), segment_ids=[0, 0, 1, 1])[1].tolist()
        [11.0, 12.0, 11.0, 12.0]
    """

    start: Any

    def initial_carry(self, x: Any) -> Any:
        """`start`, with the batch axes that the cell's own initial carry has."""
        if not hasattr(self.cell, "initial_carry"):
            return self.start
        own, structure = jax.tree.flatten(self.cell.initial_carry(x))
        start = [jnp.asarray(leaf) for leaf in jax.tree.leaves(self.start)]
        if len(start) != len(own) or any(
            jnp.shape(a)[jnp.ndim(a) - b.ndim :] != b.shape for a, b in zip(own, start, strict=True)
        ):
            raise ValueError(
                f"start must be the carry of one row, but has shapes {[a.shape for a in start]} where the "
                f"cell's has {list(map(jnp.shape, own))}. Take it from `cell.initial_carry(x)` of one row."
            )
        own = list(map(jnp.zeros_like, own))  # adding these keeps their sharding
        return jax.tree.unflatten(structure, [a + like(a, b) for a, b in zip(own, start, strict=True)])

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.cell(*args, **options)
