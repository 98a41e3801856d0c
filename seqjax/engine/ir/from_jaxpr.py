"""Translates a finalized step."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.ir import lookups, products, tensors
from seqjax.engine.ir.builder import SMALLEST_PIECE, Builder
from seqjax.engine.ir.equations import HELD, holds, narrowed, obstacle, shape_of, translate_equation
from seqjax.engine.ir.graph import COSTLY
from seqjax.engine.ir.nodes import FLOAT32, INT32, Buffer, External, OuterSum, PlainSum, RowSum, Total
from seqjax.engine.ir.tensors import Tensor, long_axes
from seqjax.engine.loop.expansions import expansion_of
from seqjax.engine.loop.finalize import body_of_custom_call
from seqjax.engine.loop.refusals import Unsupported, refusal
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.loop.totals import Term, terms_of
from seqjax.engine.tracing import jaxprs


class Translation(NamedTuple):
    """A step's outputs, as expressions over its inputs and the builder's jobs."""

    carry: Sequence[Tensor]
    ys: Sequence[Tensor]
    totals: Sequence[Total]


def external(atom: Atom, group: str, index: int) -> External:
    """The buffer for an operand or a result."""
    if not holds(atom.aval):
        raise Unsupported(f"the kernel has no operands or results of the type {atom.aval.str_short(True)}")
    return External(int(atom.aval.size), HELD[atom.aval.dtype], group, index)


def translate(builder: Builder, step: Step, inputs: Inputs[Buffer]) -> Translation:
    """Raises `Unsupported` for the first equation that has no translation."""
    terms = [terms_of(step, total) for total in step.outputs.totals]
    factors = {id(term): _factors(builder, step, term) for term in flat(terms)}
    wanted = Outputs(step.outputs.carry, step.outputs.ys, flat(factors.values()))
    for eqn in jaxprs.needed(step.eqns, flat(wanted))[0]:
        if found := obstacle(eqn):
            raise refusal(*found)
    expanded = Step(step.eqns, step.inputs, wanted, {}).inlined(
        lambda eqn, _: body_of_custom_call(eqn) or expansion_of(eqn)
    )
    carry, ys, values = _Translator(builder, expanded, inputs).outputs()
    source = iter(values)
    totals = [
        _total(builder, atom, [(term, [next(source) for _ in factors[id(term)]]) for term in its_terms])
        for atom, its_terms in zip(step.outputs.totals, terms, strict=True)
    ]
    return Translation(carry, ys, totals)


class _Translator:
    def __init__(self, builder: Builder, step: Step, inputs: Inputs[Buffer]) -> None:
        self.builder, self.step = builder, step
        self.waiting = jaxprs.dependents(step.eqns, step.inputs.carry)
        pairs = zip(flat(step.inputs), flat(inputs), strict=True)
        self.values: dict[Var, Tensor] = {var: builder.read(buffer, shape_of(var)) for var, buffer in pairs}
        self.readers: dict[Var, list[Equation | None]] = collections.defaultdict(list)
        for eqn in step.eqns:
            for var in jaxprs.variables(eqn.invars):
                self.readers[var].append(eqn)
        for var in jaxprs.variables(flat(step.outputs)):
            self.readers[var].append(None)

    def outputs(self) -> Outputs[Tensor]:
        for eqn in self.step.eqns:
            if self.builder.policy.stores_to_save_work:
                self._store_if_reindexed(eqn)
                self._store_narrow_operands(eqn)
            args = [self._read(atom) for atom in eqn.invars]
            if eqn.primitive.name == "dot_general":
                results: Sequence[Tensor] = [self._product(eqn, *args)]
            else:
                results = translate_equation(self.builder, eqn, args)
            self.values.update(zip(eqn.outvars, results, strict=True))
        return Outputs(*([self._read(atom) for atom in group] for group in self.step.outputs))

    def _read(self, atom: Atom) -> Tensor:
        if not isinstance(atom, Literal) and atom in self.values:
            return self.values[atom]
        value = atom.val if isinstance(atom, Literal) else self.step.constants[atom]
        return self.builder.constant(np.asarray(value).item(), HELD[atom.aval.dtype], shape_of(atom))

    def _store_if_reindexed(self, eqn: Equation) -> None:
        """Over other indices, a value would be another expression, and so be computed a second time."""
        if eqn.primitive.name not in ("reshape", "slice", "rev") or isinstance(eqn.invars[0], Literal):
            return
        source, shape = eqn.invars[0], shape_of(eqn.outvars[0])
        tensor = self._read(source)
        is_same = eqn.primitive.name != "rev" and long_axes(shape, shape) == long_axes(
            tensor.shape, tensor.shape
        )

        def elements_read(reader: Equation | None) -> int:
            is_slice = reader is not None and reader.primitive.name == "slice"
            return math.prod(shape_of(reader.outvars[0])) if reader and is_slice else tensor.size

        if not is_same and _is_costly(tensor) and sum(map(elements_read, self.readers[source])) > tensor.size:
            self.values[source] = self.builder.stored(tensor)

    def _store_narrow_operands(self, eqn: Equation) -> None:
        """Takes costly work on a few numbers out of the recurrence, where each step would wait for it."""
        if eqn.outvars[0] not in self.waiting:
            return
        for var in jaxprs.variables(eqn.invars):
            tensor = self._read(var)
            if var not in self.waiting and tensor.size < SMALLEST_PIECE and _is_costly(tensor):
                self.values[var] = self.builder.stored(tensor)

    def _product(self, dot: Equation, left: Tensor, right: Tensor) -> Tensor:
        """A product that is only transposed afterwards is stored that way round."""
        builder, out, readers = self.builder, dot.outvars[0], self.readers[dot.outvars[0]]
        order: Sequence[int] = range(len(shape_of(out)))
        if len(readers) == 1 and readers[0] is not None and readers[0].primitive.name == "transpose":
            order = readers[0].params["permutation"]
        dtype = jaxprs.avals([out])[0].dtype
        operands = (builder.convert(operand, HELD[dtype]) for operand in (left, right))
        result = products.contract(builder, products.contraction_of(dot, order), *operands)
        return narrowed(builder, tensors.transpose(builder.graph, result, np.argsort(order).tolist()), dtype)


def _is_costly(tensor: Tensor) -> bool:
    return any(piece.node.cost >= COSTLY for piece in tensor.pieces)


def _factors(builder: Builder, step: Step, term: Term) -> Sequence[Atom]:
    """What must be computed at each step to sum a term: two operands of its maker, or else its value."""
    if term.maker is None:
        return [term.value]
    if term.is_product and all(HELD.get(atom.aval.dtype) == FLOAT32 for atom in term.maker.invars):  # type: ignore[attr-defined]
        contraction = products.contraction_of(term.maker, term.permutation)
        if products.is_outer_sum(contraction, builder.policy.smallest_matrix):
            return term.maker.invars
    is_upright = term.permutation == tuple(sorted(term.permutation))
    return (is_upright and _places_and_rows(step, term.maker)) or [term.value]


def _places_and_rows(step: Step, eqn: Equation) -> Sequence[Atom]:
    """Recognises whole rows that are put into zeros, as in the gradient of `table[index]`."""
    name = eqn.primitive.name
    if name not in ("scatter-add", "dynamic_update_slice") or not shape_of(eqn.outvars[0]):
        return []
    table, spread = jaxprs.avals(eqn.invars)[0], step.maker(eqn.invars[0])
    if (
        spread is None
        or spread.primitive.name != "broadcast_in_dim"
        or (table.ndim > 2 and table.shape[-1] == 1)
    ):
        return []
    if not isinstance(spread.invars[0], Literal) or spread.invars[0].val != 0:
        return []
    if name == "dynamic_update_slice":
        return [eqn.invars[2], eqn.invars[1]] if shape_of(eqn.invars[1]) == (1, *table.shape[1:]) else []
    numbers, (_, places, rows) = eqn.params["dimension_numbers"], eqn.invars
    item_axes = len(shape_of(places)) - 1
    is_by_row = numbers.scatter_dims_to_operand_dims == (0,) and not numbers.operand_batching_dims
    is_trailing = all(axis >= item_axes for axis in numbers.update_window_dims)
    is_whole = math.prod(shape_of(rows)[item_axes:]) == math.prod(table.shape[1:])
    return [places, rows] if is_by_row and is_trailing and is_whole else []


def _total(builder: Builder, atom: Any, terms: Sequence[tuple[Term, list[Tensor]]]) -> Total:
    shape, dtype = long_axes(shape_of(atom), shape_of(atom)), HELD[atom.aval.dtype]
    plain, outer, by_row = [], [], []
    for term, values in terms:
        if len(values) == 1:
            plain.append(
                builder.convert(tensors.transpose(builder.graph, values[0], term.permutation), dtype)
            )
        elif term.maker is not None and term.is_product:
            outer.append(
                products.outer_sum(builder, products.contraction_of(term.maker, term.permutation), *values)
            )
        else:
            by_row.append(_row_sum(builder, term, *values))
    summed: list[PlainSum | OuterSum | RowSum] = [*outer, *by_row]
    if by_row:
        width = shape_of(atom)[-1] if atom.aval.ndim > 1 else 1
    else:
        width = shape[-1] if outer else math.prod(shape)
    if plain:
        summed.append(
            PlainSum(builder.in_scratch(functools.reduce(functools.partial(builder.apply, "add"), plain)))
        )
    return Total(math.prod(shape) // width, width, dtype, summed)


def _row_sum(builder: Builder, term: Term, places: Tensor, rows: Tensor) -> RowSum:
    assert term.maker is not None
    count = shape_of(term.value)[0]
    inside = lookups.clamped(builder, places, count - 1)
    if term.maker.params.get("mode") not in (None, jax.lax.GatherScatterMode.CLIP):
        is_inside = builder.apply("eq", places, inside)
        inside = builder.apply("select", is_inside, builder.convert(inside, INT32), -1)
    return RowSum(builder.in_scratch(builder.convert(inside, INT32)), builder.in_scratch(rows))
