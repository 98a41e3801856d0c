"""Cells made from other cells."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Checkpointed:
    """`jax.checkpoint` for a cell: its gradient saves only the carry at each step, and redoes the rest.

    Example:
        >>> import jax.numpy as jnp, seqjax
        >>> cell = Checkpointed(seqjax.LSTMCell.init(jax.random.key(0), 3, 5))
        >>> seqjax.scan(cell, None, jnp.ones((2, 4, 3)))[1].shape
        (2, 4, 5)
    """

    cell: Any

    def __call__(self, *args: Any) -> Any:
        return jax.checkpoint(lambda *args: self.cell(*args), prevent_cse=False)(*args)

    def __getattr__(self, name: str) -> Any:
        if name in ("initial_carry", "initialize_carry", "num_feature_axes"):
            return getattr(self.cell, name)
        raise AttributeError(name)
