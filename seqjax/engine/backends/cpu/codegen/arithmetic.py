"""The IR's primitive operations on LLVM values of every type, with XLA's results in the odd cases."""

import operator
from collections.abc import Callable

import numpy as np

from seqjax.engine.backends.cpu.codegen import maths
from seqjax.engine.backends.cpu.llvm import BOOL, DOUBLE, FLOAT, INT, SIZES, Value
from seqjax.engine.backends.cpu.orientation import is_library_call
from seqjax.engine.ir import ops

Operation = Callable[..., Value]
ELEMENTS = {"bool": BOOL, "float32": FLOAT, "float64": DOUBLE, "int32": "i32", "uint32": "i32", "int64": INT}


def element(dtype: np.dtype) -> str:
    """The LLVM type of a value in a register."""
    return ELEMENTS[dtype.name]


def stored_element(dtype: np.dtype) -> str:
    return "i8" if dtype.kind == "b" else element(dtype)


def identity(op: str, dtype: np.dtype) -> float:
    """The number that a reduction starts from."""
    if dtype.kind == "f" or op not in ("max", "min"):
        return ops.IDENTITIES[op]
    return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max


def apply(op: str, dtype: np.dtype, *args: Value) -> Value:
    """`dtype` is that of the last argument."""
    table = _BY_KIND[dtype.kind]
    if op in table:
        return table[op](*args)
    return maths.from_c_library(op, *args) if is_library_call(op, dtype) else maths.FUNCTIONS[op](*args)


def convert(x: Value, old: np.dtype, new: np.dtype) -> Value:
    """To any type but bool."""
    is_signed, target = old.kind == "i", element(new)
    if old.kind == "f" and new.kind == "f":
        return x.cast("fpext" if new.itemsize > old.itemsize else "fptrunc", target)
    if old.kind == "f":
        return _saturated(x, new)
    if old.kind == "b":
        return x.select(1, 0, target)
    if new.kind == "f":
        return x.cast("sitofp" if is_signed else "uitofp", target)
    if new.itemsize == old.itemsize:
        return x
    return x.cast("trunc" if new.itemsize < old.itemsize else "sext" if is_signed else "zext", target)


def _saturated(x: Value, dtype: np.dtype) -> Value:
    """NaN becomes zero."""
    limits = np.iinfo(dtype)
    is_large = x >= float(limits.max + 1)
    ordinary = (is_large | x.differs(x)).select(0, x.at_least(limits.min))
    return is_large.select(limits.max, ordinary.cast("fptosi" if limits.min else "fptoui", element(dtype)))


def _intrinsic(name: str) -> Operation:
    return lambda x, *others: x.intrinsic(name, *others)


def _instruction(name: str) -> Operation:
    return lambda a, b: a.binary(name, b)


def _divide(a: Value, b: Value, instruction: str) -> Value:
    """The processor traps on a zero divisor, and on the one signed quotient that overflows."""
    is_zero, is_remainder = b.equals(0), instruction.endswith("rem")
    is_minus_one = b.equals(-1) if instruction.startswith("s") else is_zero
    result = a.binary(instruction, (is_zero | is_minus_one).select(1, b))
    if is_remainder:
        return is_zero.select(a, result)
    return is_zero.select(-1, is_minus_one.select(-a, result))


def _shift(instruction: str) -> Operation:
    def shift(a: Value, count: Value) -> Value:
        bits = 8 * SIZES[a.element]
        is_within = count.binary("icmp ult", bits)
        shifted = a.binary(instruction, is_within.select(count, bits - 1))
        return shifted if instruction == "ashr" else is_within.select(shifted, 0)

    return shift


_ANY: dict[str, Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "ne": Value.differs,
    "select": Value.select,
}
_FLOATING: dict[str, Operation] = _ANY | {
    "div": operator.truediv,
    "rem": _instruction("frem"),
    "fma": _intrinsic("fma"),
    "max": lambda a, b: a.differs(a).select(a, (a > b).select(a, b)),  # NaN wins
    "min": lambda a, b: a.differs(a).select(a, (a < b).select(a, b)),
    "abs": _intrinsic("fabs"),
    "floor": _intrinsic("floor"),
    "round_to_even": _intrinsic("rint"),
    "round_to_bfloat16": maths.round_to_bfloat16,
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
}
_SIGNED: dict[str, Operation] = _ANY | {
    "div": lambda a, b: _divide(a, b, "sdiv"),
    "rem": lambda a, b: _divide(a, b, "srem"),
    "max": Value.at_least,
    "min": Value.at_most,
    "abs": lambda a: (a < 0).select(-a, a),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda a: a ^ -1,
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
}
_UNSIGNED: dict[str, Operation] = _SIGNED | {
    "div": lambda a, b: _divide(a, b, "udiv"),
    "rem": lambda a, b: _divide(a, b, "urem"),
    "lt": _instruction("icmp ult"),
    "le": _instruction("icmp ule"),
    "max": lambda a, b: a.binary("icmp ult", b).select(b, a),
    "min": lambda a, b: a.binary("icmp ult", b).select(a, b),
    "abs": lambda a: a,
}
_LOGICAL: dict[str, Operation] = _UNSIGNED | {"not": lambda a: a ^ 1}
_BY_KIND: dict[str, dict[str, Operation]] = {"f": _FLOATING, "i": _SIGNED, "u": _UNSIGNED, "b": _LOGICAL}
