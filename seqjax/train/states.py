"""Finds a transformation's state within an optimiser's, however deep chains and wrappers have put it."""

from typing import TypeVar

import jax
import optax

State = TypeVar("State")


def find_states(state: optax.OptState, kind: type[State]) -> list[State]:
    """The outermost parts of `state` that are of this `kind`."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


def replace_states(state: optax.OptState, new: object) -> optax.OptState:
    """`state`, with `new` in place of the outermost parts of its kind."""

    def is_of_kind(part: object) -> bool:
        return isinstance(part, type(new))

    return jax.tree.map(lambda part: new if is_of_kind(part) else part, state, is_leaf=is_of_kind)
