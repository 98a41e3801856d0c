"""Emits one loop nest.

The last axis runs in vectors, and its last vector moves back to overlap the one before, so no width needs
masks or a second copy of the body. The last two axes are unrolled. Each value is computed in the outermost
loop that can, and each reduction stays in registers for as long as its target stands still.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from seqjax.engine.backends.cpu.codegen import arithmetic
from seqjax.engine.backends.cpu.codegen.arithmetic import element, stored_element
from seqjax.engine.backends.cpu.codegen.folding import fold
from seqjax.engine.backends.cpu.llvm import INT, Function, Value, Variable
from seqjax.engine.backends.cpu.nest import Loops, Nest, choose_loops
from seqjax.engine.backends.cpu.orientation import axes_of
from seqjax.engine.backends.cpu.plan import span_of
from seqjax.engine.ir.nodes import Access, Apply, Buffer, Carry, Constant, Load, Node, Position, Store

Copy = tuple[int, ...]  # which of the unrolled copies of the body, along each axis
CHAINS = 8  # independent sums that keep the multiply-add units busy
LINE_BYTES = 64
MOST_LINES_TO_PREFETCH = 16


class Place(NamedTuple):
    """Where a buffer is for the slot at hand.

    Attributes:
        spacing: the distance between its elements.
        ahead: how far on a coming step's are, if that is worth prefetching.
    """

    start: Value
    spacing: int = 1
    ahead: Value | None = None


class Site(NamedTuple):
    """What a nest needs to know of the code around it.

    Attributes:
        slots: how many neighbouring slots the lanes hold; 1 if they hold elements of one.
        live: which of those are real, if some may not be. The others keep their carry.
        partials: room for a vector for each result of a reduction along the lanes.
    """

    locate: Callable[[Buffer], Place]
    partials: Value
    slots: int = 1
    live: Value | None = None


def partial_bytes(store: Store, lanes: int) -> int:
    return -(-store.target.size // lanes) * lanes * lanes * store.target.dtype.itemsize


def emit_nest(code: Function, nest: Nest, site: Site, registers: int) -> None:
    _Emitter(code, nest, site, choose_loops(nest, registers)).emit()


class _Emitter:
    def __init__(self, code: Function, nest: Nest, site: Site, loops: Loops) -> None:
        self.code, self.nest, self.site, self.loops = code, nest, site, loops
        self.shape, self.step = nest.domain.shape, nest.domain.lanes
        self.lanes, self.last = max(self.step, site.slots), len(self.shape) - 1
        self.nodes = nest.nodes
        self.axes = axes_of(self.nodes, nest.reloads)
        buffers = dict.fromkeys([*nest.reads, *(store.target for store in nest.stores)])
        self.places = {buffer: site.locate(buffer) for buffer in buffers}
        self.partials: dict[Buffer, Value] = {}
        start = site.partials
        for store in nest.folded:
            self.partials[store.target] = start.pointer_to(element(store.target.dtype))
            start += partial_bytes(store, self.lanes)

        self.indices: dict[int, Value | int] = {}
        self.values: dict[object, Value] = {}  # those that the current loop can see
        self.sums: dict[tuple[Store, Copy, int], Variable] = {}
        self.overlap: Value | int = 0  # by how much the last vector has moved back

    def emit(self) -> None:
        self._prefetch_scalars()
        self._loop(0)
        for store in self.nest.folded:
            fold(store, self.partials[store.target], self.places[store.target].start, self.lanes)

    def _loop(self, depth: int) -> None:
        bound = frozenset(self.loops.order[:depth])
        for node in self.nodes:
            if self.axes[node] <= bound and (not depth or self.loops.order[depth - 1] in self.axes[node]):
                for copy in self._copies(self.axes[node]):
                    self.values[node, copy] = self._compute(self.nest.reloads.get(node, node), copy)
        reductions = [store for store in self.nest.stores if store.combine and self._depth(store) == depth]
        for store in reductions:
            self._open(store)
        if depth == len(self.shape):
            self._body()
        else:
            axis, outer = self.loops.order[depth], dict(self.values)
            step = self.step if axis == self.last else 1
            with self.code.repeat(self.loops.trips[axis], self.loops.unrolled[axis] * step) as index:
                self._enter(axis, index)
                self._loop(depth + 1)
            self.values = outer
        for store in reductions:
            self._close(store, bound)

    def _enter(self, axis: int, index: Value | int) -> None:
        self.indices[axis] = index
        if axis == self.last and self.shape[axis] % self.step:
            beyond = index + (self.loops.unrolled[axis] * self.step - self.shape[axis])
            self.overlap = beyond if isinstance(beyond, int) else beyond.at_least(0)

    def _copies(self, axes: frozenset[int] | range) -> Iterator[Copy]:
        counts = (count if axis in axes else 1 for axis, count in enumerate(self.loops.unrolled))
        return itertools.product(*map(range, counts))

    def _value(self, node: Node, copy: Copy, lanes: int | None = None) -> Value:
        """An evaluated node, in a vector if `lanes` says so."""
        key = node, tuple(number if axis in self.axes[node] else 0 for axis, number in enumerate(copy))
        if lanes is None or self.values[key].lanes == lanes:
            return self.values[key]
        if isinstance(node, Constant):
            return self.code.value(node.value, element(node.dtype), lanes)
        if (key, "splat") not in self.values:
            self.values[key, "splat"] = self.values[key].splat(lanes)
        return self.values[key, "splat"]

    def _compute(self, node: Node, copy: Copy) -> Value:
        match node:
            case Constant():
                return self.code.value(node.value, element(node.dtype))
            case Position():
                return self._position(node.access, copy)
            case Load():
                return self._load(node, copy)
        assert isinstance(node, Apply)
        lanes = max(self._value(arg, copy).lanes for arg in node.args)
        args = [self._value(arg, copy, lanes) for arg in node.args]
        if node.op == "convert":
            return arithmetic.convert(args[0], node.args[0].dtype, node.dtype)
        return arithmetic.apply(node.op, node.args[-1].dtype, *args)

    def _is_tail(self, copy: Copy) -> bool:
        return bool(copy) and self.shape[-1] % self.step > 0 and copy[-1] == self.loops.unrolled[-1] - 1

    def _offset(self, access: Access, copy: Copy) -> tuple[Value | int, int]:
        """Of the first lane: a part that the loops move, which copies share, and a fixed part."""
        strides, fixed = access.strides, access.offset
        fixed += sum(
            n * s * (self.step if axis == self.last else 1)
            for axis, (n, s) in enumerate(zip(copy, strides, strict=True))
        )
        is_tail = self._is_tail(copy) and strides[-1] != 0
        if (strides, is_tail) not in self.values:
            terms = [self.indices[axis] * stride for axis, stride in enumerate(strides) if stride]
            terms += [self.overlap * -strides[-1]] if is_tail else []
            moving = functools.reduce(lambda a, b: a + b, terms) if terms else 0
            if isinstance(moving, int):
                return 0, fixed + moving
            self.values[strides, is_tail] = moving
        return self.values[strides, is_tail], fixed

    def _pointer(self, place: Place, access: Access, copy: Copy) -> Value:
        moving, fixed = self._offset(access, copy)
        start = place.start
        if isinstance(moving, Value):
            if (start, moving) not in self.values:
                self.values[start, moving] = start + (
                    moving if place.spacing == 1 else moving * place.spacing
                )
            start = self.values[start, moving]
        return start + fixed * place.spacing if fixed else start

    def _position(self, access: Access, copy: Copy) -> Value:
        moving, fixed = self._offset(access, copy)
        first = self.code.value(moving + fixed).cast("trunc", "i32")
        if self.step == 1 or not access.strides[-1]:
            return first
        return first.splat(self.step) + self.code.constants(
            "i32", [access.strides[-1] * i for i in range(self.step)]
        )

    def _lane_stride(self, place: Place, access: Access) -> int:
        if self.site.slots > 1:
            return 1 if place.spacing > 1 else 0
        return access.strides[-1] * place.spacing if self.step > 1 else 0

    def _load(self, load: Load, copy: Copy) -> Value:
        place = self.places[load.buffer]
        pointer, stride = self._pointer(place, load.access, copy), self._lane_stride(place, load.access)
        if load.args:
            offsets = self._within(load.buffer, load.access, self._value(load.args[0], copy)) * place.spacing
            if offsets.lanes > 1:
                lanes = (pointer + offsets.lane(i).cast("sext", INT) + i * stride for i in range(self.lanes))
                return _from_memory(self.code.vector([each.load() for each in lanes]), load.dtype)
            pointer += offsets.cast("sext", INT)
        elif stride == 1:
            self._prefetch(place, pointer, load.dtype, copy, write=False)
        return self._read(pointer, stride, load.dtype)

    def _within(self, buffer: Buffer, access: Access, offset: Value) -> Value:
        """An offset is computed from the operands, so nothing about it is taken on trust."""
        span = span_of(access, self.shape)
        return offset.at_least(-span.start).at_most(buffer.size - span.stop)

    def _read(self, pointer: Value, stride: int, dtype: np.dtype) -> Value:
        if stride in (0, 1):
            return _from_memory(pointer.load(self.lanes if stride else 1), dtype)
        return _from_memory(self.code.vector([pointer[lane * stride] for lane in range(self.lanes)]), dtype)

    def _prefetch(self, place: Place, pointer: Value, dtype: np.dtype, copy: Copy, write: bool) -> None:
        if place.ahead is not None and copy[-1] * self.step * dtype.itemsize % LINE_BYTES == 0:
            self.code.prefetch(pointer + place.ahead, write)

    def _prefetch_scalars(self) -> None:
        """Short operands that are read an element at a time."""
        by_element = (
            load for load in self.nest.loads if not self._lane_stride(self.places[load.buffer], load.access)
        )
        for buffer in dict.fromkeys(load.buffer for load in by_element):
            place, starts = self.places[buffer], range(0, buffer.size, LINE_BYTES // buffer.dtype.itemsize)
            if place.ahead is not None and len(starts) <= MOST_LINES_TO_PREFETCH:
                for start in starts:
                    self.code.prefetch(place.start + place.ahead + start)

    def _is_new(self) -> Value:
        """The lanes of the last vector that no earlier one has covered."""
        overlap = self.code.value(self.overlap).cast("trunc", "i32").splat(self.step)
        return self.code.constants("i32", range(self.step)) >= overlap

    def _write(self, place: Place, access: Access, copy: Copy, value: Value, dtype: np.dtype) -> None:
        pointer, stride = self._pointer(place, access, copy), self._lane_stride(place, access)
        value = value.splat(self.lanes if stride else 1)
        value = value.cast("zext", "i8") if stored_element(dtype) == "i8" else value
        if stride in (0, 1):
            self._prefetch(place, pointer, dtype, copy or (0,), write=True)
            pointer.store(value)
        else:
            for lane in range(self.lanes):
                pointer[lane * stride] = value.lane(lane)

    def _body(self) -> None:
        copies = list(self._copies(range(len(self.shape))))
        for store in self.nest.stores:
            for copy in copies:
                if store.combine:
                    self._accumulate(store, copy)
                    continue
                if store.offset is not None:
                    self._add_at(store, self._value(store.offset, copy), copy)
                    continue
                place, value = self.places[store.target], self._value(store.value, copy, self.lanes)
                if isinstance(store.target, Carry) and self.site.live is not None:
                    old = self._read(self._pointer(place, store.access, copy), 1, store.target.dtype)
                    value = self.site.live.select(value, old)
                self._write(place, store.access, copy, value, store.target.dtype)

    def _add_at(self, store: Store, offset: Value, copy: Copy) -> None:
        place, within = self.places[store.target], self._within(store.target, store.access, offset)
        pointer = self._pointer(place, store.access, copy) + within.cast("sext", INT) * place.spacing
        pointer.store(pointer.load(self.lanes) + self._value(store.value, copy, self.lanes))

    def _kept(self, store: Store) -> frozenset[int]:
        return frozenset(axis for axis, stride in enumerate(store.access.strides) if stride)

    def _depth(self, store: Store) -> int:
        """How many loops lie outside those during which a reduction's target stands still."""
        return max(
            (depth + 1 for depth, axis in enumerate(self.loops.order) if axis in self._kept(store)), default=0
        )

    def _chains(self, store: Store) -> int:
        """How many partial sums each result has, so that no addition waits for the one before."""
        if all(self.loops.trips[axis] == 1 for axis in self.loops.order[self._depth(store) :]):
            return 1
        results = math.prod(self.loops.unrolled[axis] for axis in self._kept(store))
        reductions = sum(1 for each in self.nest.stores if each.combine)
        return max(min(CHAINS // (results * reductions), math.prod(self.loops.unrolled) // results), 1)

    def _identity(self, store: Store) -> Value:
        dtype = store.target.dtype
        return self.code.value(arithmetic.identity(str(store.combine), dtype), element(dtype), self.lanes)

    def _open(self, store: Store) -> None:
        for copy, chain in itertools.product(self._copies(self._kept(store)), range(self._chains(store))):
            self.sums[store, copy, chain] = self.code.variable(self._identity(store))

    def _accumulate(self, store: Store, copy: Copy) -> None:
        kept, node, dtype = self._kept(store), store.value, store.target.dtype
        result = tuple(n if axis in kept else 0 for axis, n in enumerate(copy))
        reduced = [(n, self.loops.unrolled[axis]) for axis, n in enumerate(copy) if axis not in kept]
        chain = functools.reduce(lambda so_far, pair: so_far * pair[1] + pair[0], reduced, 0) % self._chains(
            store
        )
        total = self.sums[store, result, chain]
        old = total.get()
        is_product = isinstance(node, Apply) and node.op == "mul" and node not in self.nest.reloads
        if is_product and store.combine == "add" and dtype.kind == "f":
            new = arithmetic.apply(
                "fma", dtype, *(self._value(arg, copy, self.lanes) for arg in node.args), old
            )
        else:
            new = arithmetic.apply(str(store.combine), dtype, old, self._value(node, copy, self.lanes))
        total.set(self._is_new().select(new, old) if self._is_tail(copy) and self.last not in kept else new)

    def _close(self, store: Store, outside: frozenset[int]) -> None:
        """Writes a reduction's sums, or adds to them if an outer loop is reduced over too."""
        dtype, place, access = store.target.dtype, self.places[store.target], store.access
        combine = functools.partial(arithmetic.apply, str(store.combine), dtype)
        rounds = [self.indices[axis] for axis in outside - self._kept(store) if self.loops.trips[axis] > 1]
        is_folded = store.target in self.partials
        if is_folded:
            place = Place(self.partials[store.target], spacing=self.lanes)
        totals = {}
        for copy in self._copies(self._kept(store)):
            total = functools.reduce(
                combine, (self.sums[store, copy, n].get() for n in range(self._chains(store)))
            )
            if rounds:
                stride = 1 if is_folded else self._lane_stride(place, access)
                earlier = self._read(self._pointer(place, access, copy), stride, dtype)
                is_first = self.code.value(functools.reduce(lambda a, b: a + b, rounds)).equals(0)
                total = is_first.select(total, combine(earlier, total))
                if not is_folded and self.loops.revisits(self.nest.domain):
                    total = self._is_new().select(total, earlier)
            totals[copy] = total
        for copy, total in totals.items():
            if is_folded:
                self._pointer(place, access, copy).store(total)
            else:
                self._write(place, access, copy, total, dtype)


def _from_memory(value: Value, dtype: np.dtype) -> Value:
    return value.differs(0) if stored_element(dtype) == "i8" else value
