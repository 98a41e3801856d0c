"""Pointwise operations on float32 vectors, by the names of their JAX primitives. Booleans are 0.0 and 1.0."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from seqjax.engine.backends.cpu.ir import FLOAT, Value

LN2 = math.log(2)
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which then stands in the low bits of the sum
BIAS = 127  # of a float32 exponent
# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, good to float32's last bit in e^r - 1.
_NODES = np.polynomial.chebyshev.chebpts1(5) * LN2 / 2 + 1e-4  # moved off the 0 / 0 in the middle
EXPM1_TAIL = np.polynomial.polynomial.polyfit(_NODES, (np.expm1(_NODES) - _NODES) / _NODES**2, 4)


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fma", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    return functools.reduce(
        lambda total, c: _fma(total, x, c), coefficients[-2::-1], x.like(coefficients[-1])
    )


def _bits(x: Value) -> Value:
    return x.cast("bitcast", "i32")


def _power_of_two(biased_exponent: Value) -> Value:
    return (biased_exponent << 23).cast("bitcast", FLOAT)


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """Writes x as n ln(2) + r. Returns integers that end in the bits of n + BIAS; r; and (e^r - 1) / r."""
    shifted = _fma(x, 1 / LN2, ROUNDER + BIAS)
    r = _fma(shifted - (ROUNDER + BIAS), -LN2, x)
    return _bits(shifted), r, _polynomial(r, [1, *EXPM1_TAIL])


def exp(x: Value) -> Value:
    exponent, r, slope = _reduced(x.at_least(-104).at_most(89))
    n = exponent - _bits(x.like(ROUNDER + BIAS))  # 2^n may be out of range where the result is not
    return _fma(r, slope, 1) * _power_of_two((n >> 1) + BIAS) * _power_of_two(n - (n >> 1) + BIAS)


def _moderate_expm1(x: Value) -> Value:
    exponent, r, slope = _reduced(x)
    scale = _power_of_two(exponent)
    return _fma(scale, r * slope, scale - 1)


def expm1(x: Value) -> Value:
    return (x > 20).select(exp(x), _moderate_expm1(x.at_least(-20).at_most(20)))


def tanh(x: Value) -> Value:
    t = _moderate_expm1((x + x).at_least(-20).at_most(20))
    return t / (t + 2)


def logistic(x: Value) -> Value:
    exponent, r, slope = _reduced((-x).at_least(-88).at_most(89))  # at the limits, 2^n is 0 and infinity
    return 1 / _fma(_power_of_two(exponent), _fma(r, slope, 1), 1)


def log(x: Value) -> Value:
    """With x = 2^n m and m near 1, log(m) = 2 atanh(s) for s = (m - 1) / (m + 1)."""
    n = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> 23
    m = (_bits(x) - (n << 23)).cast("bitcast", FLOAT)
    s = (m - 1) / (m + 1)
    y = _fma(n.cast("sitofp", FLOAT), LN2, s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))
    y = (x > 0).select(y, x.equals(0).select(-math.inf, math.nan, FLOAT))
    return x.equals(math.inf).select(x, y)


def log1p(x: Value) -> Value:
    """The factor x / (u - 1) undoes the rounding of u = 1 + x."""
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1)))


def power(x: Value, y: Value) -> Value:
    size = exp(y * log(x.intrinsic("fabs")))
    is_even, is_whole = (v.intrinsic("floor").equals(v) for v in (y * 0.5, y))
    signed = (x < 0).select(is_even.select(size, is_whole.select(-size, math.nan)), size)
    return (y.equals(0) | x.equals(1)).select(1, signed)


def maximum(a: Value, b: Value) -> Value:
    return ((a > b) | a.differs(a)).select(a, b)


def minimum(a: Value, b: Value) -> Value:
    return ((a < b) | a.differs(a)).select(a, b)


def round_to_bfloat16(x: Value) -> Value:
    """To the nearest, ties to even."""
    rounded = (_bits(x) + 0x7FFF + ((_bits(x) >> 16) & 1)) & -0x10000
    return x.equals(x).select(rounded.cast("bitcast", FLOAT), x)


def bfloat16_pair(low: Value, high: Value) -> Value:
    """Two values rounded to bfloat16, in one 32-bit word."""
    low, high = _bits(round_to_bfloat16(low)), _bits(round_to_bfloat16(high))
    return ((low >> 16) & 0xFFFF | high).cast("bitcast", FLOAT)


def _test(condition: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: condition(*args).select(1, 0, FLOAT)


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(name)


POINTWISE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "abs": _intrinsic("fabs"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "pow": power,
    "tanh": tanh,
    "logistic": logistic,
    "round_to_bfloat16": round_to_bfloat16,
    "lt": _test(operator.lt),
    "le": _test(operator.le),
    "gt": _test(operator.gt),
    "ge": _test(operator.ge),
    "eq": _test(Value.equals),
    "ne": _test(Value.differs),
    "is_finite": _test(lambda x: x.intrinsic("fabs") < math.inf),
    "and": _test(lambda a, b: a.differs(0) & b.differs(0)),
    "or": _test(lambda a, b: a.differs(0) | b.differs(0)),
    "xor": _test(Value.differs),
    "not": _test(lambda a: a.equals(0)),
    "select_n": lambda which, first, second: which.differs(0).select(second, first),
}
COSTLY = {"exp", "expm1", "log", "log1p", "pow", "tanh", "logistic", "sqrt", "rsqrt", "div"}
IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}  # of the operations that can reduce a vector
