"""The names of the types that the signatures in this package use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from jax.typing import ArrayLike

PyTree: TypeAlias = Any  # arrays, nested in tuples, dictionaries or dataclasses
Types: TypeAlias = Any  # a pytree of the types of arrays
Tree = TypeVar("Tree")  # a pytree whose structure a function keeps

Step: TypeAlias = Callable[..., tuple[PyTree, PyTree]]  # (carry, x) or (carry, x, context) to (carry, y)
Integers: TypeAlias = ArrayLike | Sequence[Any] | None  # lengths, flags or ids: an array or nested lists
