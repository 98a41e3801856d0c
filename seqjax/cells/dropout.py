"""Noise for training: wrappers that apply masks in a step, and the functions that draw the masks."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.cells.base import STATIC
from seqjax.cells.wrappers import Wrapper, innermost
from seqjax.engine import internals, jaxprs


def check_rate(name: str, rate: Any) -> None:
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise ValueError(f"{name} must be at least 0 and below 1, got {rate!r}.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """The rates of the noise that `seqjax.stack` draws for each layer, and the key that it draws from.

    Attributes:
        input_dropout: on a layer's input, with one mask for all the steps of a row.
        recurrent_dropout: likewise on h, as in `RecurrentDropout`.
        zoneout: as in `Zoneout`. One rate, or one for each array of the carry: (c, h) for an LSTM.
        drop_connect: as in `drop_connect`.

    Example:
        >>> import seqjax
        >>> cell = seqjax.LSTMCell.init(jax.random.key(0), 3, 5)
        >>> noise = Noise(jax.random.key(1), recurrent_dropout=0.25, zoneout=(0.5, 0.05))
        >>> seqjax.stack([cell], None, jnp.ones((2, 4, 3)), noise=noise)[1].shape
        (2, 4, 5)
    """

    key: Array
    input_dropout: float = dataclasses.field(default=0.0, kw_only=True, metadata=STATIC)
    recurrent_dropout: float = dataclasses.field(default=0.0, kw_only=True, metadata=STATIC)
    zoneout: float | tuple[float, ...] = dataclasses.field(default=0.0, kw_only=True, metadata=STATIC)
    drop_connect: float = dataclasses.field(default=0.0, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        if isinstance(self.zoneout, list):  # as it comes back from JSON
            object.__setattr__(self, "zoneout", tuple(self.zoneout))
        for name in ("input_dropout", "recurrent_dropout", "drop_connect"):
            check_rate(name, getattr(self, name))
        for rate in self.zoneout if isinstance(self.zoneout, tuple) else [self.zoneout]:
            check_rate("zoneout", rate)


@functools.partial(jax.jit, static_argnames=("rate", "shape"))
def coin_flips(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    """Booleans, each True with probability `rate`.

    On a CPU, `jax.random.bernoulli` for every step and unit takes longer than the recurrence. So only two
    words come from the key, and they seed a hash of each position: MurmurHash3's finaliser, twice.
    """
    check_rate("rate", rate)
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for seed in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= seed
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits < np.uint32(rate * 2**32)


def dropout_mask(key: Array, rate: float, shape: Sequence[int]) -> Array:
    """Factors with a mean of one: each is zero with probability `rate`, and else 1 / (1 - rate).

    Example:
        >>> jnp.unique(dropout_mask(jax.random.key(0), 0.5, (4, 8))).tolist()
        [0.0, 2.0]
    """
    return jnp.where(coin_flips(key, rate, tuple(shape)), 0, np.float32(1 / (1 - rate)))


def drop_connect(key: Array, rate: float, cell: Any) -> Any:
    """A copy of a cell with dropout on its `recurrent_weights`, for all rows and steps (Merity et al. 2018).

    Example:
        >>> import seqjax
        >>> cell = drop_connect(jax.random.key(1), 0.5, seqjax.GRUCell.init(jax.random.key(0), 3, 5))
        >>> bool(cell.input_weights.all()), bool(cell.recurrent_weights.all())
        (True, False)
    """
    named, structure = jax.tree.flatten_with_path(cell)
    leaves = [leaf for _, leaf in named]
    chosen = [i for i, (path, _) in enumerate(named) if jax.tree_util.GetAttrKey("recurrent_weights") in path]
    if not chosen:
        raise ValueError(
            f"DropConnect needs a cell with an attribute `recurrent_weights`, got a {_name(cell)}. "
            "Give its recurrent matrix that name, or use zoneout or input dropout."
        )
    for i, each in zip(chosen, jax.random.split(key, len(chosen)), strict=True):
        leaves[i] = leaves[i] * dropout_mask(each, rate, leaves[i].shape).astype(leaves[i].dtype)
    return jax.tree.unflatten(structure, leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RecurrentDropout(Wrapper):
    """Dropout on h where it enters the cell's matrix products, and nowhere else (Gal and Ghahramani 2016).

    The mask is the `context` of `scan`, `[*batch, *h]`, so each row keeps its own at every step. The cell
    must take the keyword `recurrent_mask`, as the built-in ones do.

    Example:
        >>> import seqjax
        >>> cell = RecurrentDropout(seqjax.GRUCell.init(jax.random.key(0), 3, 5))
        >>> mask = dropout_mask(jax.random.key(1), 0.25, (2, 5))
        >>> seqjax.scan(cell, None, jnp.ones((2, 4, 3)), context=mask)[1].shape
        (2, 4, 5)
    """

    def __call__(self, carry: Any, x: Any, mask: Array | None = None, *context: Any) -> tuple[Any, Any]:
        if "recurrent_mask" not in inspect.signature(innermost(self.cell)).parameters:
            raise ValueError(
                "Recurrent dropout needs a cell that takes the keyword `recurrent_mask`, and multiplies h "
                f"by it where h enters a matrix product; got a {_name(self.cell)}."
            )
        if mask is None:
            raise ValueError(
                "RecurrentDropout got no mask. Pass `context=seqjax.dropout_mask(...)` to `scan`."
            )
        return self.cell(carry, x, *context, recurrent_mask=mask)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Zoneout(Wrapper):
    """Lets some units of any cell's carry skip a step (Krueger et al. 2017). Its input is a pair `(x, kept)`.

        carry' = kept carry + (1 - kept) cell(carry, x)

    `kept` has an array for each floating array of the carry: booleans, or the rate itself for the expected
    value. An output that is an array of the carry, as h is in an LSTM or a GRU, skips the step with it.

    Example:
        >>> import seqjax
        >>> add, kept = lambda h, x: (h + x,) * 2, jnp.array([False, True, False])
        >>> seqjax.scan(Zoneout(add), 0.0, (jnp.array([1.0, 2, 3]), kept))[1].tolist()
        [1.0, 1.0, 4.0]
    """

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "initialize_carry":  # Flax's takes the shape of the input, which a pair does not have
            raise AttributeError(name)
        return (lambda now: found(_split(now)[0])) if name == "initial_carry" else found

    def __call__(self, carry: Any, now: tuple[Any, Any], *context: Any, **options: Any) -> tuple[Any, Any]:
        (x, kept), old = _split(now), jax.tree.leaves(carry)
        zoned = [i for i, leaf in enumerate(old) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
        if len(kept := jax.tree.leaves(kept)) != len(zoned):
            raise ValueError(
                f"Zoneout needs a mask for each of the carry's {len(zoned)} floating arrays, got {len(kept)}."
            )

        def step() -> tuple[Any, Any]:
            return self.cell(carry, x, *context, **options)

        # Only the traced code shows which results are one array: `jit` returns a new object for each.
        traced = jaxprs.trace_flat(lambda: jax.tree.leaves(step()), [], ["jit", internals.CHECKPOINT])
        results, (new, structure) = traced.jaxpr.outvars, jax.tree.flatten(step())
        for i, share in zip(zoned, kept, strict=True):
            new[i] = _mix(share, old[i], new[i])
            new[len(old) :] = (
                new[i] if results[j] is results[i] else new[j] for j in range(len(old), len(new))
            )
        return jax.tree.unflatten(structure, new)


def _mix(kept: Array, old: Array, new: Array) -> Array:
    share = jnp.asarray(kept, jnp.result_type(new))
    return share * old + (1 - share) * new


def _split(now: Any) -> tuple[Any, Any]:
    if not isinstance(now, tuple | list) or len(now) != 2:
        raise ValueError(f"Zoneout takes a pair (x, kept) as its input, got a {type(now).__name__}.")
    return now[0], now[1]


def _name(cell: Any) -> str:
    return type(innermost(cell)).__name__
