"""Writes LLVM IR as text, through Python operators and `with` blocks.

Pointers are typed (`float*`), which the LLVM of every supported llvmlite can parse.
"""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

INT, FLOAT, DOUBLE, BOOL, BYTES = "i64", "float", "double", "i1", "i8*"
FLOATING = (FLOAT, DOUBLE)
SIZES = {"i8": 1, "i32": 4, FLOAT: 4, INT: 8, DOUBLE: 8}  # in bytes


def vector_type(element: str, lanes: int) -> str:
    """One lane is a plain scalar: shuffles of `<1 x float>` trip an assertion in LLVM."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def lanes_for(width: int, limit: int) -> int:
    """The widest vector that fits in `width` elements."""
    return min(limit, 1 << width.bit_length() - 1)


def _arithmetic(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        if self.element.endswith("*"):
            return self.code.emit(self.type, f"getelementptr {self.type[:-1]}, {self}, {b}")
        name = on_floats if self.element in FLOATING else on_integers
        return self.code.emit(self.type, f"{name} {a}, {b.name}")

    return operator


def _comparison(on_floats: str, on_integers: str) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        name = f"fcmp {on_floats}" if self.element in FLOATING else f"icmp {on_integers}"
        return self.code.emit(vector_type(BOOL, self.lanes), f"{name} {self}, {self.like(other).name}")

    return operator


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A scalar, vector or pointer. Operators emit instructions; a pointer adds and indexes as in C.

    Float arithmetic is strict, so a value that is computed twice has the same bits twice.
    """

    code: "Function"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs: use `when` or `select`")

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0]) if self.type.endswith(">") else 1

    @property
    def element(self) -> str:
        return self.type[:-1].split()[-1] if self.type.endswith(">") else self.type

    def like(self, other: Any) -> "Value":
        """A Python number as a constant to combine with this value."""
        return self.code.value(other, INT if self.type.endswith("*") else self.element, self.lanes)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swapped=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv"), _arithmetic("", "srem")
    __and__, __or__ = _arithmetic("", "and"), _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> "Value":
        return self.code.emit(self.type, f"fneg {self}") if self.element in FLOATING else 0 - self

    def binary(self, instruction: str, other: Any) -> "Value":
        """An instruction that has no Python operator, such as "udiv" or "icmp ult"."""
        kind = vector_type(BOOL, self.lanes) if "cmp " in instruction else self.type
        return self.code.emit(kind, f"{instruction} {self}, {self.like(other).name}")

    def __getitem__(self, index: Any) -> "Value":
        return (self + index).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).store(self.code.value(value, self.type[:-1]))

    def cast(self, operation: str, element: str) -> "Value":
        target = vector_type(element, self.lanes)
        return self.code.emit(target, f"{operation} {self} to {target}")

    def pointer_to(self, pointee: str) -> "Value":
        return self if self.type == f"{pointee}*" else self.cast("bitcast", f"{pointee}*")

    def load(self, lanes: int = 1) -> "Value":
        loaded = vector_type(self.type[:-1], lanes)
        return self.code.emit(loaded, f"load {loaded}, {self.pointer_to(loaded)}, align 1")

    def store(self, value: "Value") -> None:
        self.code.do(f"store {value}, {self.pointer_to(value.type)}, align 1")

    def copy_from(self, source: "Value", count: "int | Value") -> None:
        size = count * SIZES[self.type[:-1]]
        self.code.call(BYTES, "memcpy", self.pointer_to("i8"), source.pointer_to("i8"), size)

    def zero(self, count: "int | Value") -> None:
        size = count * SIZES[self.type[:-1]]
        self.code.call(BYTES, "memset", self.pointer_to("i8"), self.code.value(0, "i32"), size)

    def load_atomic(self) -> "Value":
        """Like the other atomic operations, it is for 64-bit integers and orders the accesses around it."""
        return self.code.emit(INT, f"load atomic i64, {self} acquire, align 8")

    def store_atomic(self, number: int) -> None:
        self.code.do(f"store atomic i64 {number}, {self} release, align 8")

    def add_atomic(self, amount: int) -> "Value":
        """Returns the old value."""
        return self.code.emit(INT, f"atomicrmw add {self}, i64 {amount} acq_rel")

    def swap_if(self, old: int, new: int) -> "Value":
        """Atomically replaces `old` by `new`, and returns whether it was there."""
        outcome = self.code.emit("{i64, i1}", f"cmpxchg {self}, i64 {old}, i64 {new} acq_rel acquire")
        return self.code.emit(BOOL, f"extractvalue {outcome}, 1")

    def select(self, yes: Any, no: Any, element: str = INT) -> "Value":
        """`yes` where this condition holds, else `no`. `element` is the type if both are Python numbers."""
        element = next((v.element for v in (yes, no) if isinstance(v, Value)), element)
        yes, no = (self.code.value(v, element, self.lanes) for v in (yes, no))
        return self.code.emit(yes.type, f"select {self}, {yes}, {no}")

    def at_most(self, limit: Any) -> "Value":
        """A NaN stays a NaN."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Any) -> "Value":
        return (self < limit).select(self.like(limit), self)

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        indices = self.code.constants("i32", picks)
        return self.code.emit(
            vector_type(self.element, len(picks)), f"shufflevector {self}, {other}, {indices}"
        )

    def lane(self, index: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.code.emit(self.element, f"extractelement {self}, i32 {index}")

    def splat(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        wide = vector_type(self.type, lanes)
        first = self.code.emit(wide, f"insertelement {wide} undef, {self}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """Calls `llvm.<name>` on float scalars or vectors."""
        scalar = "f32" if self.element == FLOAT else "f64"
        suffix = scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"
        return self.code.call(self.type, f"llvm.{name}.{suffix}", self, *map(self.like, others))


class Variable:
    """A mutable local. LLVM keeps it in a register."""

    def __init__(self, code: "Function", value: Any) -> None:
        value = code.value(value)
        self._slot = code.array(value.type, 1)
        self.set(value)

    def get(self) -> Value:
        return self._slot.load()

    def set(self, value: Any) -> None:
        self._slot.store(self._slot.code.value(value, self._slot.type[:-1]))

    def add(self, amount: Any) -> None:
        self.set(self.get() + amount)


class Module:
    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._declarations: dict[str, str] = {}

    def __str__(self) -> str:
        external = (text for name, text in self._declarations.items() if name not in self._definitions)
        return "\n".join([*external, *self._definitions.values()])

    @contextlib.contextmanager
    def function(self, name: str, *parameters: str, returns: str = "void") -> Iterator["Function"]:
        """Defines a function. One that returns a pointer returns null."""
        code = Function(self, parameters)
        yield code
        code.do("ret void" if returns == "void" else f"ret {returns} null")
        header = f"define {returns} @{name}({', '.join(map(str, code.parameters))}) nounwind {{"
        self._definitions[name] = "\n".join([header, *code.allocations, *code.lines, "}"])

    def declare(self, name: str, returns: str, parameters: Sequence[str]) -> None:
        self._declarations[name] = f"declare {returns} @{name}({', '.join(parameters)})"


class Function:
    """The body of a function being written."""

    def __init__(self, module: Module, parameters: Sequence[str]) -> None:
        self.module, self._serial = module, itertools.count()
        self.parameters = [Value(self, kind, f"%p{i}") for i, kind in enumerate(parameters)]
        self.allocations: list[str] = []
        self.lines: list[str] = []

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, kind: str, instruction: str) -> Value:
        result = Value(self, kind, f"%v{next(self._serial)}")
        self.do(f"{result.name} = {instruction}")
        return result

    def value(self, value: Any, element: str = INT, lanes: int = 1) -> Value:
        """A Python number as a constant; a `Value` as it is."""
        return value if isinstance(value, Value) else self.constants(element, [value] * lanes)

    def constants(self, element: str, numbers: Sequence[Any]) -> Value:
        spelled = {number: _spell(element, number) for number in set(numbers)}
        if len(numbers) == 1:
            return Value(self, element, spelled[numbers[0]])
        lanes = ", ".join(f"{element} {spelled[number]}" for number in numbers)
        return Value(self, vector_type(element, len(numbers)), f"<{lanes}>")

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value(self, vector_type(scalars[0].type, len(scalars)), "undef")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def array(self, element: str, count: int) -> Value:
        """Memory on the stack."""
        pointer = Value(self, f"{element}*", f"%v{next(self._serial)}")
        self.allocations.append(f"{pointer.name} = alloca {element}, i64 {count}")
        return pointer

    def variable(self, value: Any) -> Variable:
        return Variable(self, value)

    def call(self, returns: str, callee: str | Value, *args: Any) -> Value:
        """Calls a function by name, or through a pointer."""
        values = [self.value(arg) for arg in args]
        kinds = [value.type for value in values]
        if isinstance(callee, str):
            self.module.declare(callee, returns, kinds)
        target = (
            f"@{callee}"
            if isinstance(callee, str)
            else callee.pointer_to(f"{returns} ({', '.join(kinds)})").name
        )
        instruction = f"call {returns} {target}({', '.join(map(str, values))})"
        if returns != "void":
            return self.emit(returns, instruction)
        self.do(instruction)
        return Value(self, returns, "")

    def address_of(self, name: str, *parameters: str) -> Value:
        """A pointer to a function of this module or of a library that returns nothing."""
        self.module.declare(name, "void", parameters)
        return Value(self, f"void ({', '.join(parameters)})*", f"@{name}").pointer_to("i8")

    def prefetch(self, pointer: Value, write: bool = False) -> None:
        options = (self.value(number, "i32") for number in (write, 3, 1))  # into all cache levels, as data
        self.call("void", "llvm.prefetch.p0i8", pointer.pointer_to("i8"), *options)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"if{next(self._serial)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = f"while{next(self._serial)}"
        self.do(f"br label %{label}\n{label}:")
        self.do(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.do(f"br label %{label}\n{label}.end:")

    @contextlib.contextmanager
    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.while_(lambda: index.get() < stop):
            yield index.get()
            index.add(step)

    @contextlib.contextmanager
    def repeat(self, count: int, step: int = 1) -> Iterator[Value | int]:
        """Yields `count` multiples of `step`. A single one is a plain zero, with no loop around it."""
        if count == 1:
            yield 0
            return
        label, index = f"repeat{next(self._serial)}", self.variable(0)
        self.do(f"br label %{label}\n{label}:")
        yield (now := index.get())
        index.set(following := now + step)
        self.do(f"br {following < count * step}, label %{label}, label %{label}.end\n{label}.end:")


def _spell(element: str, number: Any) -> str:
    if element in FLOATING:  # LLVM wants the bits of the double that equals the number
        return "0x" + struct.pack(">d", float(np.float32(number) if element == FLOAT else number)).hex()
    return "null" if element.endswith("*") else str(int(number))
