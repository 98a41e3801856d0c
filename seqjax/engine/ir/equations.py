"""Translates one equation, or says why it cannot."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Aval, Equation
from seqjax.engine.ir import lookups, ops, tensors
from seqjax.engine.ir.builder import Builder
from seqjax.engine.ir.nodes import BOOL, FLOAT32, INT32, Access, Shape
from seqjax.engine.ir.tensors import Tensor
from seqjax.engine.loop.expansions import can_expand
from seqjax.engine.loop.finalize import CUSTOM_CALLS
from seqjax.engine.loop.normalise import CALLS
from seqjax.engine.loop.refusals import describe
from seqjax.engine.tracing.jaxprs import avals

# The type that holds each of JAX's. A narrower one is rounded or wrapped after every operation.
HELD: dict[Any, np.dtype] = {
    **{np.dtype(name): np.dtype(name) for name in ("bool", "float32", "float64", "int32", "int64", "uint32")},
    **{np.dtype(name): INT32 for name in ("int8", "int16", "uint8", "uint16")},
    np.dtype(jnp.bfloat16): FLOAT32,
}
UNCHANGED = frozenset({"copy", "copy_p", "stop_gradient", "name", "pvary", "optimization_barrier"})
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}
MOST_ELEMENTS = 2**31 - 1  # offsets are 32-bit


def shape_of(atom: Atom) -> Shape:
    """In Python's own integers, where JAX also allows NumPy's."""
    return tuple(map(int, atom.aval.shape))


def holds(aval: Aval) -> bool:
    return aval.dtype in HELD and 0 < aval.size <= MOST_ELEMENTS


def obstacle(eqn: Equation) -> tuple[Equation, str] | None:
    """What stops the translation of an equation, which may be one inside it, and how to say so."""
    name = eqn.primitive.name
    if name in (*CUSTOM_CALLS, *CALLS):
        bodies = [eqn.params["jaxprs"].solve] if "jaxprs" in eqn.params else [internals.called_jaxpr(eqn)]
        found = next(filter(None, (obstacle(inner) for body in bodies for inner in body.eqns)), None)
        return found and (eqn, found[1])
    for aval in avals([*eqn.invars, *eqn.outvars]):
        if aval.dtype not in HELD:
            return eqn, f"the kernel has no {aval.dtype}, as in {describe(eqn)}"
        if not holds(aval):
            return eqn, f"the kernel has no arrays of {aval.size} elements, as in {describe(eqn)}"
    is_known = name in (*POINTWISE, *_RULES, "dot_general") or can_expand(eqn)
    return None if is_known and not _is_odd(eqn) else (eqn, f"the kernel has no {describe(eqn)}")


def _is_odd(eqn: Equation) -> bool:
    name, out = eqn.primitive.name, avals(eqn.outvars)[0]
    if name in ("dot_general", "scatter-add"):
        return out.dtype == BOOL
    if name in ("reduce_or", "reduce_and"):
        return out.dtype != BOOL
    if name == "pow":
        return not jnp.issubdtype(out.dtype, jnp.floating)
    return name.startswith("shift_") and out.dtype.itemsize < 4


def translate_equation(builder: Builder, eqn: Equation, args: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of any equation without an `obstacle`, except a product or one that has an expansion."""
    name, out = eqn.primitive.name, avals(eqn.outvars)[0]
    if name in UNCHANGED:
        return args
    if name in _RULES:
        results = _RULES[name](builder, eqn, *args)
        results = [results] if isinstance(results, Tensor) else results
    else:
        results = [builder.apply(name, *(_same_kind(builder, name, arg, out) for arg in args))]
    return results if name in _MOVES else [narrowed(builder, result, out.dtype) for result in results]


def _same_kind(builder: Builder, name: str, operand: Tensor, out: Aval) -> Tensor:
    """An exponent may be an integer, and a product may ask for a wider type than its operands'."""
    return builder.convert(operand, HELD[out.dtype]) if name in ("pow", "mul") else operand


def narrowed(builder: Builder, tensor: Tensor, dtype: np.dtype) -> Tensor:
    """Rounds or wraps a tensor that holds a narrower type."""
    if dtype == HELD[dtype]:
        return tensor
    if dtype == jnp.bfloat16:
        return builder.apply("round_to_bfloat16", tensor)
    spare = 32 - 8 * dtype.itemsize
    back = "shift_right_arithmetic" if dtype.kind == "i" else "shift_right_logical"
    return builder.apply(back, builder.apply("shift_left", tensor, spare), spare)


def _out_shape(eqn: Equation) -> Shape:
    return shape_of(eqn.outvars[0])


def _convert(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    dtype = np.dtype(eqn.params["new_dtype"])
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:  # XLA saturates
        x = builder.apply("clamp", np.iinfo(dtype).min, x, np.iinfo(dtype).max)
    return builder.convert(x, HELD[dtype])


def _integer_power(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    exponent, power = eqn.params["y"], builder.constant(1, x.dtype, x.shape)
    for bit in f"{abs(exponent):b}":
        power = builder.apply("mul", power, power)
        power = builder.apply("mul", power, x) if bit == "1" else power
    return builder.apply("div", 1, power) if exponent < 0 else power


def _select(builder: Builder, eqn: Equation, which: Tensor, chosen: Tensor, *others: Tensor) -> Tensor:
    for number, other in enumerate(others, 1):
        is_this = which if which.dtype == BOOL else builder.apply("le", number, which)
        chosen = builder.apply("select", is_this, other, chosen)
    return chosen


def _round(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    to_even = eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return builder.apply("round_to_even" if to_even else "round_away", x)


def _iota(builder: Builder, eqn: Equation) -> Tensor:
    shape = _out_shape(eqn)
    strides = [1 if axis == eqn.params["dimension"] else 0 for axis in range(len(shape))]
    places = tensors.whole(builder.graph.position(Access(0, tensors.long_axes(strides, shape))), shape)
    return builder.convert(places, HELD[np.dtype(eqn.params["dtype"])])


def _reshape(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = tensors.transpose(builder.graph, x, eqn.params["dimensions"])
    return builder.reshape(x, _out_shape(eqn))


def _slice(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    steps = eqn.params["strides"] or [1] * len(x.shape)
    return tensors.cut(
        builder.graph, x, [*map(range, eqn.params["start_indices"], eqn.params["limit_indices"], steps)]
    )


def _reverse(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    flipped = eqn.params["dimensions"]
    ranges = [range(size)[:: -1 if axis in flipped else 1] for axis, size in enumerate(x.shape)]
    return tensors.cut(builder.graph, x, ranges)


def _along(builder: Builder, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    ranges = [range(start, stop) if each == axis else range(size) for each, size in enumerate(x.shape)]
    return tensors.cut(builder.graph, x, ranges)


def _split(builder: Builder, eqn: Equation, x: Tensor) -> list[Tensor]:
    axis = eqn.params["axis"]
    stops = itertools.accumulate(map(int, eqn.params.get("sizes", [1] * x.shape[axis])), initial=0)
    parts = (_along(builder, x, axis, start, stop) for start, stop in itertools.pairwise(stops))
    return [builder.reshape(part, shape_of(var)) for part, var in zip(parts, eqn.outvars, strict=True)]


def _stack(builder: Builder, eqn: Equation, *parts: Tensor) -> Tensor:
    axis = eqn.params["axis"]
    shape = tensors.with_size(_out_shape(eqn), axis, 1)
    return tensors.concatenate([builder.reshape(part, shape) for part in parts], axis)


def _pad(builder: Builder, eqn: Equation, x: Tensor, fill: Tensor) -> Tensor:
    """Negative padding crops, as the derivative of a pad does."""
    for axis, (low, high, _) in enumerate(np.reshape(eqn.params["padding_config"], (-1, 3)).tolist()):
        margins = [tensors.with_size(x.shape, axis, max(size, 0)) for size in (low, high)]
        before, after = ([builder.broadcast(fill, shape, [])] if shape[axis] else [] for shape in margins)
        x = tensors.concatenate([*before, x, *after], axis)
        if min(low, high) < 0:
            x = _along(builder, x, axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return x


def _reduce(builder: Builder, eqn: Equation, x: Tensor) -> Tensor:
    return builder.reduce(REDUCTIONS[eqn.primitive.name], x, eqn.params["axes"])


def _uninitialised(builder: Builder, eqn: Equation) -> Tensor:
    return builder.constant(0, HELD[avals(eqn.outvars)[0].dtype], _out_shape(eqn))


Rule = Callable[..., Tensor | list[Tensor]]
_MOVES: dict[str, Rule] = {
    "broadcast_in_dim": lambda b, eqn, x: b.broadcast(x, _out_shape(eqn), eqn.params["broadcast_dimensions"]),
    "transpose": lambda b, eqn, x: tensors.transpose(b.graph, x, eqn.params["permutation"]),
    "concatenate": lambda b, eqn, *parts: tensors.concatenate(parts, eqn.params["dimension"]),
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "unstack": _split,
    "stack": _stack,
    "pad": _pad,
    "select_n": _select,
    "gather": lookups.gather,
    "dynamic_slice": lookups.dynamic_slice,
    "empty2": _uninitialised,
}
_RULES: dict[str, Rule] = {
    **_MOVES,
    **dict.fromkeys(REDUCTIONS, _reduce),
    "convert_element_type": _convert,
    "integer_pow": _integer_power,
    "round": _round,
    "iota": _iota,
    "scatter-add": lookups.scatter_add,
}
POINTWISE = frozenset(
    {
        *ops.PRIMITIVES,
        *ops.DECOMPOSITIONS,
        *UNCHANGED,
        "select_n",
        "convert_element_type",
        "integer_pow",
        "round",
    }
)
