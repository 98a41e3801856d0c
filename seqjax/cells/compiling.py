"""Which cells `jit` may trace once and for all.

`jit` keeps a trace for as long as its arguments' structure and types stay. That is right only for code that
reads nothing but its arguments, which is known of seqjax's own and of no one else's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

Method = TypeVar("Method", bound=Callable[..., Any])
ACTIVATION_FIELDS = "activation", "gate_activation"


def is_built_in(cell: object) -> bool:
    """Whether a cell is seqjax's own, and so is any cell or activation that it holds, or else JAX's."""
    cls: type = type(cell)
    if not _is_own_class(cls):
        return False
    fields = vars(cell)
    if not any(map(callable, fields.values())):
        return True
    return all(
        _is_jax_own(value) if name in ACTIVATION_FIELDS else is_built_in(value)
        for name, value in fields.items()
        if callable(value)
    )


def jit_if_built_in(method: Method) -> Method:
    """`jax.jit` for a cell's method, except in a subclass or around a user's activation."""
    compiled = jax.jit(method)

    @functools.wraps(method)
    def call(self: object, *args: Any, **options: Any) -> Any:
        return (compiled if is_built_in(self) else method)(self, *args, **options)

    return cast(Method, call)


@functools.lru_cache(64)
def _is_own_class(cls: type) -> bool:
    return cls.__module__.startswith("seqjax.") and dataclasses.is_dataclass(cls)


def _is_jax_own(function: object) -> bool:
    name = getattr(function, "__name__", "")
    return any(vars(module).get(name) is function for module in (jax.nn, jnp, jax.lax))
