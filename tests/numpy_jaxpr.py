"""Runs a jaxpr in NumPy's float64: an oracle that compiles nothing."""

import functools

import numpy as np
import scipy.special
from jax.extend.core import Literal


def evaluate(jaxpr, args, bits=None):
    """With `bits`, every result keeps only so many significant bits, which shows what rounding can do."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    given = [*getattr(jaxpr, "consts", ()), *args]
    values = dict(zip([*inner.constvars, *inner.invars], map(_widened, given), strict=True))

    def read(atom):
        return _widened(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        name, operands, params = eqn.primitive.name, [read(atom) for atom in eqn.invars], eqn.params
        if name == "scan":
            results = _scan(eqn, operands, bits)
        elif body := params.get("jaxpr") or params.get("call_jaxpr"):
            results = evaluate(body, operands, bits)
        else:
            result = POINTWISE[name](*operands) if name in POINTWISE else RULES[name](*operands, **params)
            results = result if eqn.primitive.multiple_results else [result]
        values.update(
            zip(eqn.outvars, [_rounded(a, bits) for a in results] if bits else results, strict=True)
        )
    return [read(atom) for atom in inner.outvars]


def _widened(a):
    a = np.asarray(a)
    return a.astype(np.float64) if a.dtype == np.float32 else a


def _rounded(a, bits):
    if a.dtype != np.float64:
        return a
    fraction, exponent = np.frexp(a)
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


def _scan(eqn, operands, bits):
    """An operand or a result with one axis more than the body's is by step."""
    body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
    first_x = sum(a.ndim == aval.ndim for a, aval in zip(operands, body.in_avals, strict=True))
    first_y = sum(var.aval.ndim == aval.ndim for var, aval in zip(eqn.outvars, body.out_avals, strict=True))
    shared, carry, ys = operands[: first_x - first_y], operands[first_x - first_y : first_x], []
    for t in range(eqn.params["length"])[::order]:
        results = evaluate(body, [*shared, *carry, *(x[t] for x in operands[first_x:])], bits)
        carry = results[:first_y]
        ys.append(results[first_y:])
    return [*carry, *map(np.stack, zip(*ys[::order], strict=True))]


def _broadcast(a, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, a.shape, strict=True))
    return np.broadcast_to(a.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(a, b, dimension_numbers, **_):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if not a_batch:
        return np.tensordot(a, b, (a_summed, b_summed))
    pairs = dict(zip([*b_summed, *b_batch], [*a_summed, *a_batch], strict=True))
    a_axes, b_axes = list(range(a.ndim)), [pairs.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [axis for axis in a_axes + b_axes if axis not in pairs.values()]
    return np.einsum(a, a_axes, b, b_axes, [*a_batch, *free])


def _pad(a, value, padding_config):
    """Negative padding crops."""
    assert not any(gap for _, _, gap in padding_config)
    a = np.pad(a, [(max(low, 0), max(high, 0)) for low, high, _ in padding_config], constant_values=value)
    return a[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high, _ in padding_config)]


def _slice(a, start_indices, limit_indices, strides):
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _reduce(function, a, axes, **_):
    return function(a, tuple(axes))


def _accumulate(function, a, axis, reverse):
    flipped = axis if reverse else ()
    return np.flip(function.accumulate(np.flip(a, flipped), axis), flipped)


NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"}
NAMES |= {"max": "maximum", "min": "minimum", "add_any": "add", "is_finite": "isfinite"}
NAMES |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
NAMES |= {"gt": "greater", "ge": "greater_equal", "and": "bitwise_and", "or": "bitwise_or", "not": "invert"}
SAME_NAMES = ["add", "abs", "sign", "square", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
POINTWISE = {name: getattr(np, NAMES.get(name, name)) for name in [*NAMES, *SAME_NAMES]} | {
    "logistic": scipy.special.expit,
    "rsqrt": lambda a: a**-0.5,
    "one_minus_square": lambda a: 1 - a**2,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "stop_gradient": lambda a: a,
}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "or": np.any, "and": np.all}
RULES = {f"reduce_{name}": functools.partial(_reduce, function) for name, function in REDUCTIONS.items()} | {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": lambda a, new_dtype, **_: a.astype(_widened(np.zeros((), new_dtype)).dtype),
    "cummax": functools.partial(_accumulate, np.maximum),
    "cummin": functools.partial(_accumulate, np.minimum),
    "cumsum": functools.partial(_accumulate, np.add),
    "dot_general": _dot,
    "integer_pow": lambda a, y: a**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "pad": _pad,
    "reshape": lambda a, new_sizes, **_: a.reshape(new_sizes),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "slice": _slice,
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}
