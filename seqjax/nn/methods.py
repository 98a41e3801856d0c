"""Methods that `jit` cannot mistake for ones that it has traced before."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar

from flax import nnx

Value = TypeVar("Value")


class Module(nnx.Module):
    """A module whose public methods are new functions at each access.

    `jax.jit(model.step)` and `jax.lax.scan(model.step, ...)` close over the weights, and look for an earlier
    trace by equality of functions. Ordinary bound methods are equal, so they would find the old weights.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and (name == "__call__" or not name.startswith("_")):
                setattr(cls, name, _NewAtEachAccess(member))


class _NewAtEachAccess:
    def __init__(self, function: FunctionType) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        old = self.function
        if instance is None:
            return old
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        new.__dict__ = old.__dict__
        return MethodType(new, instance)


class derived(Generic[Value]):
    """A `property` that a subclass may replace by setting an attribute of that name."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return property(self.function)  # type: ignore[return-value]
        return self.function(instance)
