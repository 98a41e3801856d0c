"""`fuse`, and what it says of its work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import jax

from seqjax.engine import default_platform, internals, jaxprs
from seqjax.fusion import modules
from seqjax.fusion.records import Target
from seqjax.fusion.rewrite import Finding, rewrite
from seqjax.sequence.purity import parameters_so_far
from seqjax.sequence.records import requested
from seqjax.sequence.types import PyTree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class Fused(Protocol[Arguments, Result]):
    """What `fuse` returns."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def explain(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """For each scan of such a call: its line of source, its rows, what runs it, and why."""


def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]:
    """The same function, with its `lax.scan`s and fixed-count `fori_loop`s on seqjax's engine.

    Results and derivatives agree to rounding, and random numbers bit for bit. A scan that the engine cannot
    serve, or would not speed up, stays as it is. `.explain(*args)` says what happens to each.

    Args:
        function: any that `jax.jit` could trace. Its arguments are passed on as they are, so none needs to be
            marked as static. NNX modules among them are updated in place. It may take gradients itself,
            though it gains most inside `jax.grad`.

    Example:
        >>> import jax.numpy as jnp
        >>> @fuse
        ... def last_state(w, xs):
        ...     step = lambda h, x: (jnp.tanh(h @ w + x), None)
        ...     return jax.lax.scan(step, jnp.zeros((8, 32)), xs)[0]
        >>> w, xs = jnp.eye(32), jnp.ones((100, 8, 32))
        >>> jax.grad(lambda w: last_state(w, xs).sum())(w).shape
        (32, 32)
        >>> "100 steps of 8 rows" in last_state.explain(w, xs)
        True
    """
    if not callable(function):
        raise TypeError(
            f"fuse takes a function, got a {type(function).__name__}. Write `fuse(f)(x)`, not `fuse(f(x))`."
        )

    @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
    def fused(*args: Any, **kwargs: Any) -> Result:
        if parameters_so_far() is not None:  # Linen or Haiku would keep our tracers as parameters
            return function(*args, **kwargs)
        return modules.call_through(lambda thunk: _trace(thunk).run(), function, args, kwargs)

    def explain(*args: Any, **kwargs: Any) -> str:
        findings = _trace(modules.on_copies(function, args, kwargs)).findings
        return "\n".join(map(str, findings)) or "The function runs no `lax.scan`."

    fused.explain = explain  # type: ignore[attr-defined]
    return cast(Fused[Arguments, Result], fused)


class _Program(NamedTuple):
    """A rewritten call. Each None among the `leaves` of its result stands for an output of `jaxpr`."""

    jaxpr: Any
    operands: list[Any]
    findings: list[Finding]
    leaves: list[Any]
    structure: jax.tree_util.PyTreeDef

    def run(self) -> PyTree:
        results = iter(jaxprs.call_closed(self.jaxpr, self.operands))
        return self.structure.unflatten(next(results) if a is None else a for a in self.leaves)


def _trace(thunk: Callable[[], PyTree]) -> _Program:
    """The arguments are closed over, so that static ones stay static. So may any leaf of the result be."""
    returned: list[Any] = []

    def traced_results() -> list[Any]:
        leaves, structure = jax.tree.flatten(thunk())
        returned.extend(
            [[None if internals.is_tracer(leaf) else _checked(leaf) for leaf in leaves], structure]
        )
        return [leaf for leaf in leaves if internals.is_tracer(leaf)]

    closed = jax.make_jaxpr(traced_results)()
    rewritten, findings = rewrite(
        internals.without_dead_code(closed), Target(default_platform(), requested(None))
    )
    return _Program(rewritten, closed.consts, findings, *returned)


def _checked(leaf: object) -> object:
    if any(map(internals.is_tracer, jax.tree.leaves(list(getattr(leaf, "__dict__", {}).values())))):
        raise TypeError(
            f"A fused function must return its arrays in pytrees, got them in a {type(leaf).__name__}. "
            "Return a tuple, or register the class with `jax.tree_util.register_dataclass`."
        )
    return leaf
