"""Traces a user's step on one row, and checks it against its carry."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import Closure, Code, close, internals, jaxprs
from seqjax.sequence.layout import Layout

DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")
MAX_PROMOTIONS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """One pass over a batch, in a form that `jit` can take as an argument.

    Attributes:
        step: `(carry, (x, restart), context) -> (carry, y)` on one row; `restart` is None without segments.
        start: `x -> carry` on one row, if the user gave no `carry`.
        arguments: the structure of the arguments of `step`.
    """

    step: Closure
    start: Closure | None
    carry: Any
    arguments: Any = dataclasses.field(metadata={"static": True})

    @property
    def argument_types(self) -> Any:
        return self.arguments.unflatten([var.aval for var in self.step.code.jaxpr.invars])

    @property
    def carry_types(self) -> Any:
        return self.step.out_avals[0]


def trace_direction(cell: Any, carry: Any, xs: Any, context: Any, layout: Layout) -> Direction:
    if not callable(cell):
        raise TypeError(f"The step must be a cell or a function (carry, x) -> (carry, y), got {cell!r}.")
    if hasattr(cell, "bind") and getattr(cell, "scope", True) is None:
        raise TypeError(
            f"A Linen cell needs its parameters, got a bare {type(cell).__name__}. "
            "Pass `cell.bind(variables)`."
        )
    _check_batch_axes("carry", carry, layout)
    _check_batch_axes("context", context, layout)
    axes = internals.varying_axes(map(jax.typeof, jax.tree.leaves((carry, xs, context, layout))))
    x_types, context_types = _row_types(xs, layout.batch_ndim + 1), _row_types(context, layout.batch_ndim)
    restart_type = None if layout.segment_ids is None else _flag_type(jax.tree.leaves(x_types)[0])
    initial_carry, start = initial_carry_of(cell), None
    if carry is not None:
        carry_types = _row_types(carry, layout.batch_ndim)
    elif initial_carry is not None:
        start = close(initial_carry, _varying(x_types, axes))
        _refuse_shared_noise(start.code)
        carry_types = start.out_avals
    else:
        raise ValueError(
            "carry=None asks the cell for its initial carry, but this step has no `initial_carry(x)` method. "
            "Pass a carry of shape [*batch, ...]."
        )

    def row_step(carry: Any, now: tuple[Any, Array | None], row_context: Any) -> tuple[Any, Any]:
        x, restart = now
        if restart is not None:
            fresh = initial_carry(x) if initial_carry else jax.tree.map(blank, carry)
            carry = jax.tree.map(
                lambda a, b: jnp.where(restart, cast(a, b.dtype), b), _shaped_like(fresh, carry), carry
            )
        with _refusing_nnx_updates():
            result = cell(carry, x) if context is None else cell(carry, x, row_context)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"The step must return a pair (carry, y), got {jax.tree.map(jax.typeof, result)}."
            )
        new_carry = jax.tree.map(_widened, _shaped_like(result[0], carry), carry)
        varying = internals.varying_axes([jax.typeof(jax.tree.leaves(x)[0])])
        return jax.tree.map(
            lambda a: internals.vary(cast(a, jnp.result_type(a)), varying), (new_carry, result[1])
        )

    # The step may widen the carry's type, or make it vary over more mesh axes: trace until it settles.
    carry_types = jax.tree.map(_at_least_float32, carry_types)
    for _ in range(MAX_PROMOTIONS):
        types = _varying((carry_types, (x_types, restart_type), context_types), axes)
        step = close(row_step, *types)
        now_varying = axes | internals.varying_axes(map(jax.typeof, step.consts))
        settled = jax.tree.map(_at_least_float32, step.out_avals[0])
        if now_varying == axes and _dtypes(settled) == _dtypes(carry_types):
            _refuse_shared_noise(step.code)
            return Direction(step, start, carry, jax.tree.structure(types))
        carry_types, axes = settled, now_varying
    raise ValueError(f"The step must keep its carry's types, but changes them each time: {carry_types}.")


def cast(a: Any, dtype: Any) -> Array:
    """`a` as an array of exactly this type, and not weakly so."""
    return a if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(a, dtype)


def blank(leaf: Array) -> Array:
    """Zeros, except for a key: restarting that would give every segment the same noise."""
    return leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else jnp.zeros_like(leaf)


def initial_carry_of(cell: Any) -> Callable[[Any], Any] | None:
    if hasattr(cell, "initial_carry"):
        return cell.initial_carry
    if hasattr(cell, "initialize_carry"):  # a Flax cell, so Flax is loaded already
        from flax import nnx

        if isinstance(getattr(cell.initialize_carry, "__self__", None), nnx.Module):
            return lambda x: cell.initialize_carry(x.shape, nnx.Rngs(0))
        return lambda x: cell.initialize_carry(jax.random.key(0), x.shape)  # Linen
    return None


def _flag_type(like: Any) -> Any:
    """A boolean on the mesh of `like`."""
    return like.update(
        shape=(), dtype=jnp.dtype(bool), weak_type=False, sharding=like.sharding.update(spec=jax.P())
    )


def _row_types(tree: Any, leading_axes: int) -> Any:
    return jax.tree.map(lambda a: internals.without_axes(jax.typeof(a), leading_axes), tree)


def _varying(types: Any, axes: frozenset[Any]) -> Any:
    return jax.tree.map(lambda aval: internals.varying_over(aval, axes), types)


def _dtypes(types: Any) -> list[Any]:
    return [(aval.dtype, aval.weak_type) for aval in jax.tree.leaves(types)]


def _at_least_float32(aval: Any) -> Any:
    if jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4:
        return aval.update(dtype=jnp.dtype(jnp.float32), weak_type=False)
    return aval


def _widened(new: Any, old: Array) -> Array:
    """A floating carry leaf never narrows. Any other keeps its type, unless that was a Python number's."""
    dtype = jnp.result_type(new)
    if dtype == old.dtype or (jax.typeof(old).weak_type and not jnp.issubdtype(old.dtype, jnp.inexact)):
        return new
    if jnp.issubdtype(old.dtype, jnp.inexact):
        with jax.numpy_dtype_promotion("standard"):
            return cast(new, jnp.result_type(new, old))
    raise ValueError(
        f"The step must keep the type of a non-floating carry leaf, but turns {old.dtype} into {dtype}. "
        f"Pass that leaf as {dtype}, or cast it back in the step."
    )


def _shaped_like(new: Any, carry: Any) -> Any:
    """Checks that a new carry matches the old. A plain tuple or list may stand for a named tuple."""
    new_leaves, (leaves, tree) = jax.tree.leaves(new), jax.tree.flatten(carry)
    if _outline(new) != _outline(carry) or list(map(jnp.shape, new_leaves)) != list(map(jnp.shape, leaves)):
        shapes = functools.partial(jax.tree.map, lambda a: str(list(jnp.shape(a))))
        raise ValueError(
            f"The carry must keep its structure and shapes, but on one row {shapes(carry)} became "
            f"{shapes(new)}. Pass a carry of shape [*batch, ...] that matches what the step returns."
        )
    return jax.tree.unflatten(tree, new_leaves)


def _outline(tree: Any) -> Any:
    return [_outline(item) for item in tree] if isinstance(tree, tuple | list) else jax.tree.structure(tree)


def _check_batch_axes(name: str, tree: Any, layout: Layout) -> None:
    for leaf in jax.tree.leaves(tree):
        if jnp.shape(leaf)[: layout.batch_ndim] != layout.batch_shape:
            raise ValueError(
                f"The {name} must start with the batch axes of xs, {layout.batch_shape}, but a leaf "
                f"has shape {jnp.shape(leaf)}. Broadcast it, or pass `batch_ndim` if xs has other batch axes."
            )


@contextlib.contextmanager
def _refusing_nnx_updates() -> Iterator[None]:
    try:
        yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:  # without loading Flax
        raise ValueError(
            "A step must not change an NNX module, as a call to `nnx.Dropout` or `nnx.BatchNorm` does in "
            "training mode. Draw the noise outside the step, as the options `input_dropout` and "
            "`recurrent_dropout` do, and keep other state in the carry; or call `eval()` on the module."
        ) from error


@functools.lru_cache(1024)
def _refuse_shared_noise(code: Code) -> None:
    if _draws_shared_noise(code.jaxpr, code.jaxpr.invars):
        raise ValueError(
            "The step or its initial carry draws random numbers from a key that it closes over, which would "
            "repeat one draw for every row and step. Draw the noise outside, and pass it in `xs`, `context` "
            "or `carry`."
        )


def _draws_shared_noise(jaxpr: Any, by_row: list[Any]) -> bool:
    differs = jaxprs.dependents(jaxpr.eqns, by_row)
    for eqn in jaxpr.eqns:
        flags = [not differs.isdisjoint(jaxprs.variables([atom])) for atom in eqn.invars]
        if eqn.primitive.name in DRAWS and not flags[0]:
            return True
        for inner in internals.jaxprs_in_params(eqn.params):  # a call's last operands are its arguments
            arguments = zip(inner.invars[::-1], flags[::-1], strict=False)
            if _draws_shared_noise(inner, [var for var, flag in arguments if flag]):
                return True
    return False
