"""Transcendental functions of vectors, by the names of their JAX primitives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.polynomial import chebyshev, polynomial

from seqjax.engine.backends.cpu.llvm import DOUBLE, FLOAT, INT, Value

LN2 = math.log(2)
LN2_PARTS = (LN2, 2.3190468138462996e-17)  # this and the next are sums of two doubles
HALF_PI = (math.pi / 2, 6.123233995736766e-17)
LARGEST_ANGLE = 1e9  # that those reduce exactly


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that equals `function` at Chebyshev's nodes, constant first."""
    nodes = low + (chebyshev.chebpts1(degree + 1) + 1) * (high - low) / 2
    return polynomial.polyfit(nodes, [*map(function, nodes)], degree).tolist()


def _scaled_erfc(t: float) -> float:
    x = 2 / (t + 0.5) - 2
    return math.erfc(x) * math.exp(x * x) / (t + 0.5)


# Each is good to float32's last bits. The first is moved off the 0 / 0 in its middle.
EXPM1_TAIL = _fitted(lambda r: (math.expm1(r) - r) / r**2, 1e-4 - LN2 / 2, 1e-4 + LN2 / 2, 4)
SINE_TAIL = _fitted(lambda q: (math.sin(q**0.5) / q**0.5 - 1) / q, 0, (math.pi / 4) ** 2, 2)
COSINE_TAIL = _fitted(lambda q: (math.cos(q**0.5) - 1) / q, 0, (math.pi / 4) ** 2, 3)
SMALL_ERF = _fitted(lambda q: math.erf(q**0.5) / q**0.5, 0, 1, 6)
SCALED_ERFC = _fitted(_scaled_erfc, 1 / 6 - 0.5, 0.5, 9)


class Format(NamedTuple):
    """What the functions need to know of a floating type.

    Attributes:
        integer: the integer type of its size.
        expm1_tail: the series of (e^r - 1 - r) / r^2, for |r| <= ln(2) / 2.
        saturation: the x from which e^-x vanishes beside 1.
    """

    integer: str
    fraction_bits: int
    bias: int
    expm1_tail: Sequence[float]
    log_terms: int
    saturation: float

    @property
    def rounder(self) -> float:
        """Adding it rounds to an integer, which then stands in the low bits of the sum."""
        return 1.5 * 2**self.fraction_bits


FORMATS = {
    FLOAT: Format("i32", 23, 127, EXPM1_TAIL, log_terms=5, saturation=20),
    DOUBLE: Format(INT, 52, 1023, [1 / math.factorial(k) for k in range(2, 14)], log_terms=11, saturation=40),
}


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fma", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    return functools.reduce(
        lambda total, c: _fma(total, x, c), coefficients[-2::-1], x.like(coefficients[-1])
    )


def _bits(x: Value) -> Value:
    return x.cast("bitcast", FORMATS[x.element].integer)


def _reduced(x: Value, shift: int = 0) -> tuple[Value, Value, Sequence[float]]:
    """Writes x as n ln(2) + r. Returns 2^(n + shift), r, and the series of (e^r - 1) / r."""
    form = FORMATS[x.element]
    offset = form.rounder + form.bias + shift
    shifted = _fma(x, 1 / LN2, offset)
    n = shifted - offset
    r = _fma(n, -LN2, x) if x.element == FLOAT else _fma(n, -LN2_PARTS[1], _fma(n, -LN2_PARTS[0], x))
    return (_bits(shifted) << form.fraction_bits).cast("bitcast", x.element), r, [1, *form.expm1_tail]


def _within_exponents(x: Value, lowest: int, highest: int) -> Value:
    """Clamps x so that n lies between `lowest - bias` and `highest + bias`."""
    bias = FORMATS[x.element].bias
    return x.at_least((lowest - bias) * LN2).at_most((highest + bias + 0.4) * LN2)


def exp(x: Value) -> Value:
    """As 2^(n - 1) 2 e^r, since 2^n may overflow where the result does not. The very smallest are zero."""
    scale, r, series = _reduced(_within_exponents(x, 1, 1), shift=-1)
    return scale * _polynomial(r, [2 * c for c in (1, *series)])


def _moderate_expm1(x: Value) -> Value:
    limit = FORMATS[x.element].saturation
    scale, r, series = _reduced(x.at_least(-limit).at_most(limit))
    return _fma(scale, r * _polynomial(r, series), scale - 1)


def expm1(x: Value) -> Value:
    return (x > FORMATS[x.element].saturation).select(exp(x), _moderate_expm1(x))


def tanh(x: Value) -> Value:
    t = _moderate_expm1(x + x)
    return t / (t + 2)


def logistic(x: Value) -> Value:
    scale, r, series = _reduced(_within_exponents(-x, 0, 1))  # at the limits, 2^n is 0 and infinity
    return 1 / _fma(scale, _polynomial(r, [1, *series]), 1)


def _logarithm(x: Value) -> Value:
    """With x = 2^n m and m near 1, log(m) = 2 atanh(s) for s = (m - 1) / (m + 1). For finite x > 0."""
    form = FORMATS[x.element]
    n = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> form.fraction_bits
    m = (_bits(x) - (n << form.fraction_bits)).cast("bitcast", x.element)
    s = (m - 1) / (m + 1)
    n = n if n.element == "i32" else n.cast("trunc", "i32")
    series = [2 / (2 * k + 1) for k in range(form.log_terms)]
    return _fma(n.cast("sitofp", x.element), LN2, s * _polynomial(s * s, series))


def log(x: Value) -> Value:
    y = (x > 0).select(_logarithm(x), x.equals(0).select(-math.inf, math.nan, x.element))
    return x.equals(math.inf).select(x, y)


def log1p(x: Value) -> Value:
    """The factor x / (u - 1) undoes the rounding of u = 1 + x."""
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1)))


def power(x: Value, y: Value) -> Value:
    """The exponent y log |x| is a double, as its error is the result's relative error. The cases are C's."""
    exponent = y.cast("fpext", DOUBLE) * log(x.intrinsic("fabs").cast("fpext", DOUBLE))
    exponent = exponent.at_least(-200).at_most(200)
    leading = exponent.cast("fptrunc", FLOAT)
    size = exp(leading) * (1 + (exponent - leading.cast("fpext", DOUBLE)).cast("fptrunc", FLOAT))
    is_even, is_whole = (v.intrinsic("floor").equals(v) for v in (y * 0.5, y))
    signed = ((_bits(x) < 0) & (is_whole ^ is_even)).select(-size, size)
    real = ((x < 0) & (x > -math.inf)).select(is_whole.select(signed, math.nan), signed)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & y.intrinsic("fabs").equals(math.inf))
    return is_one.select(1, real)


def from_c_library(name: str, *args: Value) -> Value:
    """Calls a function of the C library on each lane."""
    first, code = args[0], args[0].code
    spilled = [code.array(first.element, first.lanes) for _ in args]
    for memory, arg in zip(spilled, args, strict=True):
        memory.store(arg)
    with code.repeat(first.lanes) as lane:
        function = f"{name}f" if first.element == FLOAT else name
        spilled[0][lane] = code.call(first.element, function, *(memory[lane] for memory in spilled))
    return spilled[0].load(first.lanes)


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    """sin(x + quarter_turns pi / 2), from x = n pi / 2 + r. The rare huge angle goes to the C library."""
    wide, rounder = x.cast("fpext", DOUBLE), FORMATS[DOUBLE].rounder
    shifted = _fma(wide, 2 / math.pi, rounder)
    n = shifted - rounder
    r = _fma(n, -HALF_PI[1], _fma(n, -HALF_PI[0], wide)).cast("fptrunc", FLOAT)
    quadrant, q = shifted.cast("bitcast", INT).cast("trunc", "i32") + quarter_turns, r * r
    sine, cosine = _fma(r * q, _polynomial(q, SINE_TAIL), r), _fma(q, _polynomial(q, COSINE_TAIL), 1)
    unsigned = (quadrant & 1).equals(0).select(sine, cosine)
    result = x.code.variable((quadrant & 2).equals(0).select(unsigned, -unsigned))
    is_huge = x.intrinsic("fabs") > LARGEST_ANGLE
    any_is_huge = x.code.emit(f"i{x.lanes}", f"bitcast {is_huge} to i{x.lanes}").differs(0)
    with x.code.when(any_is_huge):
        result.set(is_huge.select(from_c_library(name, x), result.get()))
    return result.get()


def _positive_erfc(x: Value) -> Value:
    """A smooth function of t = 2 / (2 + x) times e^(-x^2), with what rounding takes from x^2 put back."""
    x = x.at_most(10)
    t, square = 2 / (x + 2), x * x
    scaled = t * _polynomial(t - 0.5, SCALED_ERFC)
    return exp(-square) * _fma(scaled, _fma(-x, x, square), scaled)


def erfc(x: Value) -> Value:
    tail = _positive_erfc(x.intrinsic("fabs"))
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    size = x.intrinsic("fabs")
    large = (1 - _positive_erfc(size)).intrinsic("copysign", x)
    return (size < 1).select(x * _polynomial(x * x, SMALL_ERF), large)


def round_to_bfloat16(x: Value) -> Value:
    """To the nearest, ties to even."""
    rounded = (_bits(x) + 0x7FFF + ((_bits(x) >> 16) & 1)) & -0x10000
    return x.equals(x).select(rounded.cast("bitcast", FLOAT), x)


def bfloat16_pair(low: Value, high: Value) -> Value:
    """Two values rounded to bfloat16, in one 32-bit word."""
    low, high = _bits(round_to_bfloat16(low)), _bits(round_to_bfloat16(high))
    return ((low >> 16) & 0xFFFF | high).cast("bitcast", FLOAT)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "pow": power,
    "tanh": tanh,
    "logistic": logistic,
    "sin": lambda x: _sine(x, 0, "sin"),
    "cos": lambda x: _sine(x, 1, "cos"),
    "erf": erf,
    "erfc": erfc,
}
