"""Runs a jaxpr in NumPy's float64: an oracle that compiles nothing."""

import functools

import jax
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
        elif name == "cond":
            results = evaluate(params["branches"][int(operands[0])], operands[1:], bits)
        elif name == "custom_linear_solve":
            counts = params["const_lengths"]
            own = operands[counts.matvec + counts.vecmat :][: counts.solve]
            results = evaluate(params["jaxprs"].solve, [*own, *operands[sum(counts) :]], bits)
        elif name not in POINTWISE and name not in RULES and not {"jaxpr", "call_jaxpr"} & params.keys():
            results = _in_jax(eqn, operands)
        elif body := params.get("jaxpr") or params.get("call_jaxpr"):
            results = evaluate(body, operands, bits)
        else:
            result = POINTWISE[name](*operands) if name in POINTWISE else RULES[name](*operands, **params)
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, [_rounded(np.asarray(a), bits) for a in results], strict=True))
    return [read(atom) for atom in inner.outvars]


def _widened(a):
    a = np.asarray(a)
    return a.astype({"float32": np.float64, "complex64": np.complex128}.get(a.dtype.name, a.dtype))


def _in_jax(eqn, operands):
    """For the few primitives without a rule here, such as LAPACK's."""
    with jax.enable_x64():
        results = eqn.primitive.bind(*operands, **eqn.params)
    return [*map(np.asarray, results if eqn.primitive.multiple_results else [results])]


def _rounded(a, bits):
    if a.dtype != np.float64 or not bits:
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
    spread = np.full(
        [(n - 1) * (gap + 1) + 1 for n, (_, _, gap) in zip(a.shape, padding_config, strict=True)], value
    )
    spread[tuple(slice(None, None, gap + 1) for _, _, gap in padding_config)] = a
    a = spread
    a = np.pad(a, [(max(low, 0), max(high, 0)) for low, high, _ in padding_config], constant_values=value)
    return a[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high, _ in padding_config)]


def _slice(a, start_indices, limit_indices, strides):
    return a[tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))]


def _window(a, starts, sizes):
    corners = np.clip(starts, 0, np.subtract(a.shape, sizes))
    return tuple(slice(corner, corner + size) for corner, size in zip(corners, sizes, strict=True))


def _update_slice(a, update, *starts):
    a = a.copy()
    a[_window(a, starts, update.shape)] = update
    return a


def _places(table, indices, shape, numbers):
    """For each element of a gather's result: its place in the table, and whether its window lay inside."""
    window_axes, left_out, indexed, table_batch, index_batch = numbers
    grid = np.indices(shape, sparse=True)
    items = [axis for axis in range(len(shape)) if axis not in window_axes]
    spanned = dict(
        zip([a for a in range(len(table)) if a not in (*left_out, *table_batch)], window_axes, strict=True)
    )
    places, is_inside = [grid[spanned[a]] if a in spanned else 0 for a in range(len(table))], True
    for position, axis in enumerate(indexed):
        start = indices[(*(grid[item] for item in items), position)]
        moved = np.clip(start, 0, table[axis] - (shape[spanned[axis]] if axis in spanned else 1))
        places[axis], is_inside = places[axis] + moved, is_inside & (moved == start)
    for axis, item in zip(table_batch, index_batch, strict=True):
        places[axis] = grid[items[item]]
    return tuple(np.broadcast_to(a, shape) for a in places), np.broadcast_to(is_inside, shape)


def _gather(a, indices, dimension_numbers, slice_sizes, mode, fill_value, **_):
    window_axes, left_out, _, table_batch, _ = dimension_numbers
    sizes, items = (
        (n for axis, n in enumerate(slice_sizes) if axis not in (*left_out, *table_batch)),
        iter(indices.shape),
    )
    shape = [
        next(sizes if axis in window_axes else items) for axis in range(indices.ndim - 1 + len(window_axes))
    ]
    places, is_inside = _places(a.shape, indices, shape, dimension_numbers)
    return (
        np.where(is_inside, a[places], fill_value).astype(a.dtype)
        if mode.name == "FILL_OR_DROP"
        else a[places]
    )


def _scatter(put, a, indices, updates, dimension_numbers, mode, **_):
    places, is_inside = _places(a.shape, indices, updates.shape, dimension_numbers)
    a, chosen = a.copy(), is_inside | (mode.name == "CLIP")
    put(a, tuple(each[chosen] for each in places), updates[chosen])
    return a


def _sort(*arrays, dimension, num_keys, **_):
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return [np.take_along_axis(a, order, dimension) for a in arrays]


def _divide(a, b):
    return a / b if a.dtype.kind in "fc" else np.trunc(a / b).astype(a.dtype)


def _reduce(function, a, axes, **_):
    return function(a, tuple(axes))


def _accumulate(function, a, axis, reverse):
    flipped = axis if reverse else ()
    return np.flip(function.accumulate(np.flip(a, flipped), axis), flipped)


NAMES = {"sub": "subtract", "mul": "multiply", "rem": "fmod", "neg": "negative", "pow": "power"}
NAMES |= {"max": "maximum", "min": "minimum", "add_any": "add", "is_finite": "isfinite"}
NAMES |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
NAMES |= {"gt": "greater", "ge": "greater_equal", "and": "bitwise_and", "or": "bitwise_or", "not": "invert"}
SAME_NAMES = ["add", "abs", "sign", "square", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
POINTWISE = {name: getattr(np, NAMES.get(name, name)) for name in [*NAMES, *SAME_NAMES]} | {
    "logistic": scipy.special.expit,
    "rsqrt": lambda a: a**-0.5,
    "one_minus_square": lambda a: 1 - a**2,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "div": _divide,
    "clamp": lambda low, a, high: np.clip(a, low, high),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "complex": lambda real, imag: real + 1j * imag,
    "real": np.real,
    "imag": np.imag,
    "conj": np.conj,
    "shift_right_arithmetic": np.right_shift,
    "stop_gradient": lambda a: a,
}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "or": np.any, "and": np.all}
RULES = {f"reduce_{name}": functools.partial(_reduce, function) for name, function in REDUCTIONS.items()} | {
    "argmax": lambda a, axes, index_dtype: a.argmax(*axes).astype(index_dtype),
    "argmin": lambda a, axes, index_dtype: a.argmin(*axes).astype(index_dtype),
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": lambda a, *starts, slice_sizes: a[_window(a, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, np.ndarray.__setitem__),
    "scatter-add": functools.partial(_scatter, np.add.at),
    "sort": _sort,
    "tile": lambda a, reps: np.tile(a, reps),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "convert_element_type": lambda a, new_dtype, **_: (a if new_dtype.kind == "c" else a.real).astype(
        _widened(np.zeros((), new_dtype)).dtype
    ),
    "cummax": functools.partial(_accumulate, np.maximum),
    "cummin": functools.partial(_accumulate, np.minimum),
    "cumsum": functools.partial(_accumulate, np.add),
    "dot_general": _dot,
    "integer_pow": lambda a, y: a**y,
    "iota": lambda shape, dimension, dtype, **_: _widened(np.indices(shape, dtype)[dimension]),
    "pad": _pad,
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(dimensions or range(a.ndim)).reshape(
        new_sizes
    ),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "slice": _slice,
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}
