"""Splits the complex values of a step into real and imaginary parts, so that kernels see only floats.

The step's operands and results are split too. JAX differentiates the real step and the splitting around it,
which gives complex gradients in its usual convention.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Aval, Equation
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, trace, types_of
from seqjax.engine.tracing import jaxprs

# Linear in their floating operands together, so they apply to each part.
LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "stop_gradient", "copy", "pvary"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "concatenate", "pad"),
    *("stack", "unstack", "tile", "dynamic_slice", "dynamic_update_slice"),
}


class Pair(NamedTuple):
    real: Array
    imag: Array | None  # None if it is known to be zero

    def whole(self) -> tuple[Array, Array]:
        return self.real, jnp.zeros_like(self.real) if self.imag is None else self.imag


def is_complex(aval: Aval) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.complexfloating)


def split(arrays: Iterable[Array]) -> list[Array]:
    """The arrays, with two in place of each complex one."""
    return flat([a.real, a.imag] if is_complex(a) else [a] for a in map(jnp.asarray, arrays))


def join(parts: Iterable[Array], types: Sequence[Aval]) -> list[Array]:
    """Undoes `split`."""
    return [jax.lax.complex(*a.whole()) if isinstance(a, Pair) else a for a in _paired(parts, types)]


def _paired(parts: Iterable[Array], types: Sequence[Aval]) -> list[Any]:
    source = iter(parts)
    return [Pair(next(source), next(source)) if is_complex(aval) else next(source) for aval in types]


def in_pairs(step: Step) -> Step:
    """The step on operands and results that are `split`."""
    atoms = [*flat(step.inputs), *flat(step.outputs), *jaxprs.made_by(step.eqns)]
    if not any(is_complex(atom.aval) for atom in atoms):
        return step
    types = types_of(step.inputs)

    def real_types(aval: Aval) -> list[Aval]:
        return [aval.update(dtype=jnp.finfo(aval.dtype).dtype)] * 2 if is_complex(aval) else [aval]

    def real_step(parts: Inputs[Array]) -> Outputs[Array]:
        results = step(Inputs(*map(_paired, parts, types)), _bind)
        return Outputs(*(flat(_parts(result) for result in group) for group in results))

    traced = trace(real_step, Inputs(*(flat(map(real_types, group)) for group in types)))
    return dataclasses.replace(traced, recompute=step.recompute)


def _lifted(value: Any) -> Any:
    """A complex literal or result as a `Pair`; anything else as it is."""
    if isinstance(value, Pair) or not is_complex(jax.typeof(value)):
        return value
    return Pair(jnp.real(value), jnp.imag(value))


def _parts(value: Any) -> Sequence[Any]:
    value = _lifted(value)
    return value.whole() if isinstance(value, Pair) else [value]


def _bind(eqn: Equation, args: Sequence[Any]) -> Sequence[Any]:
    name, args = eqn.primitive.name, [_lifted(arg) for arg in args]
    if not any(is_complex(atom.aval) for atom in [*eqn.invars, *eqn.outvars]):
        return internals.bind(eqn, args)
    if name in LINEAR:
        args = [Pair(*arg.whole()) if isinstance(arg, Pair) else arg for arg in args]
        by_part = ([arg[part] if isinstance(arg, Pair) else arg for arg in args] for part in range(2))
        return [*map(Pair, *(internals.bind(eqn, parts) for parts in by_part))]
    if name in _RULES:
        with jax.numpy_dtype_promotion("standard"):
            return [_RULES[name](eqn, *args)]
    whole = [jax.lax.complex(*arg.whole()) if isinstance(arg, Pair) else arg for arg in args]
    return [_lifted(result) for result in internals.bind(eqn, whole)]


def _as_pair(value: Any) -> Pair:
    return value if isinstance(value, Pair) else Pair(value, None)


def _product(times: Callable[[Array, Array], Array], a: Pair, b: Pair) -> Pair:
    real = times(a.real, b.real)
    if a.imag is not None and b.imag is not None:
        real -= times(a.imag, b.imag)
    cross = [times(x, y) for x, y in ((a.real, b.imag), (a.imag, b.real)) if x is not None and y is not None]
    return Pair(real, functools.reduce(jnp.add, cross) if cross else None)


def _dot(eqn: Equation, a: Any, b: Any) -> Pair:
    real_type = jnp.finfo(eqn.outvars[0].aval.dtype).dtype  # type: ignore[attr-defined]
    on_floats = eqn.replace(params=eqn.params | {"preferred_element_type": real_type})
    return _product(lambda x, y: internals.bind(on_floats, [x, y])[0], _as_pair(a), _as_pair(b))


def _convert(eqn: Equation, value: Any) -> Any:
    dtype, (real, imag) = eqn.params["new_dtype"], _as_pair(value)
    if dtype == jnp.bool_:
        return (real != 0) | (Pair(real, imag).whole()[1] != 0)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return jnp.asarray(real).astype(dtype)
    real_type = jnp.finfo(dtype).dtype
    return Pair(jnp.asarray(real).astype(real_type), None if imag is None else imag.astype(real_type))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, None if z.imag is None else -z.imag)


def _divide(a: Pair, b: Pair) -> Pair:
    """Scales the divisor first, so that its square neither overflows nor vanishes."""
    if b.imag is None:
        return Pair(a.real / b.real, None if a.imag is None else a.imag / b.real)
    scale = jax.lax.stop_gradient(jnp.maximum(jnp.abs(b.real), jnp.abs(b.imag)))
    real, imag = b.real / scale, b.imag / scale
    return _divide(_product(jnp.multiply, a, Pair(real, -imag)), Pair((real**2 + imag**2) * scale, None))


def _absolute(z: Pair) -> Array:
    """At zero its gradient is zero, as that of JAX's own is."""
    real, imag = z.whole()
    largest = jax.lax.stop_gradient(jnp.maximum(jnp.abs(real), jnp.abs(imag)))
    is_ordinary = (largest > 0) & (largest < jnp.inf)
    scale = jnp.where(is_ordinary, largest, 1)
    squares = (jnp.where(is_ordinary, real, 1) / scale) ** 2 + (jnp.where(is_ordinary, imag, 1) / scale) ** 2
    return jnp.where(is_ordinary, scale * jnp.sqrt(squares), largest)


def _exp(z: Pair) -> Pair:
    size = jnp.exp(z.real)
    return Pair(size, None) if z.imag is None else Pair(size * jnp.cos(z.imag), size * jnp.sin(z.imag))


def _integer_power(z: Pair, exponent: int) -> Pair:
    one = Pair(jnp.ones_like(z.real), None)
    power = functools.reduce(functools.partial(_product, jnp.multiply), [z] * abs(exponent) or [one])
    return _divide(one, power) if exponent < 0 else power


_RULES: dict[str, Callable[..., Any]] = {
    "real": lambda _, z: z.real,
    "imag": lambda _, z: z.whole()[1],
    "complex": lambda _, real, imag: Pair(*jnp.broadcast_arrays(real, imag)),
    "conj": lambda _, z: _conjugate(_as_pair(z)),
    "convert_element_type": _convert,
    "mul": lambda _, a, b: _product(jnp.multiply, a, b),
    "dot_general": _dot,
    "div": lambda _, a, b: _divide(a, b),
    "abs": lambda _, z: _absolute(z),
    "exp": lambda _, z: _exp(z),
    "square": lambda _, z: _integer_power(z, 2),
    "integer_pow": lambda eqn, z: _integer_power(z, eqn.params["y"]),
}
