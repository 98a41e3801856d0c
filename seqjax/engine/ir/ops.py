"""The pointwise operations, by the names of JAX's primitives.

A back end supplies `PRIMITIVES`, or some of them, and `DECOMPOSITIONS` writes the rest in their terms. To add
an operation, add it to one of the two, and the operations of its derivative likewise.
"""

import math
from collections.abc import Callable
from typing import Any

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
TRANSCENDENTAL = frozenset(
    {"exp", "expm1", "log", "log1p", "pow", "tanh", "logistic", "sin", "cos", "erf", "erfc"}
)
FROM_THE_C_LIBRARY = frozenset(
    {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt"}
)
COSTLY = TRANSCENDENTAL | FROM_THE_C_LIBRARY | {"sqrt", "rsqrt", "div", "rem"}
PRIMITIVES = (
    COMPARISONS
    | COSTLY
    | {"add", "sub", "mul", "fma", "neg", "abs", "max", "min", "floor", "round_to_even", "round_to_bfloat16"}
    | {"and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"}
    | {"select", "convert"}
)


def _round_away(do: Callable[..., Any], x: Any) -> Any:
    whole = do("floor", do("abs", x))
    size = do("select", do("lt", do("sub", do("abs", x), whole), 0.5), whole, do("add", whole, 1))
    return do("select", do("lt", x, 0), do("neg", size), size)


# Each takes `do(name, *operands)`, which applies an operation; a number takes the type of its neighbour.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add_any": lambda do, a, b: do("add", a, b),
    "gt": lambda do, a, b: do("lt", b, a),
    "ge": lambda do, a, b: do("le", b, a),
    "lt_to": lambda do, a, b: do(
        "or", do("lt", a, b), do("and", do("ne", b, b), do("eq", a, a))
    ),  # NaN is last
    "le_to": lambda do, a, b: do("or", do("le", a, b), do("ne", b, b)),
    "clamp": lambda do, low, x, high: do("min", do("max", x, low), high),
    "square": lambda do, x: do("mul", x, x),
    "one_minus_square": lambda do, x: do("mul", do("add", x, 1), do("sub", 1, x)),
    "sign": lambda do, x: do("select", do("lt", 0, x), 1, do("select", do("lt", x, 0), -1, x)),
    "ceil": lambda do, x: do("neg", do("floor", do("neg", x))),
    "round_away": _round_away,
    "is_finite": lambda do, x: do("lt", do("abs", x), math.inf),
    "exp2": lambda do, x: do("pow", 2, x),
    "log2": lambda do, x: do("div", do("log", x), math.log(2)),
}
IDENTITIES = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf}  # of the operations that reduce
