"""Turns a step's equations into a graph, or says which one the kernel cannot serve."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.engine.internals import Atom, Equation, Literal
from seqjax.engine.loop.step import (
    Inputs,
    OuterProduct,
    Step,
    Unsupported,
    as_matrix_product,
    as_outer_products,
    avals,
    describe,
    flat,
)
from seqjax.engine.tracing import jaxprs
from seqjax.engine.vectors.graph import Graph, Matrix, Operand, Total, Vector, width_of

DTYPES = (jnp.float32, jnp.bfloat16, jnp.bool_)  # float32 holds each of them exactly
UNCHANGED = {"squeeze", "expand_dims", "copy", "copy_p", "stop_gradient", "name", "pvary"}
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}
POINTWISE = {  # every kernel has a table of these
    *("add", "sub", "mul", "div", "neg", "max", "min", "clamp", "abs", "floor", "ceil", "sign", "square"),
    *("one_minus_square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "pow", "tanh", "logistic"),
    *("lt", "le", "gt", "ge", "eq", "ne", "is_finite", "and", "or", "xor", "not", "select_n"),
    "round_to_bfloat16",
}
BFLOAT16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
MAX_PIECES = 64  # of one vector; each may become a loop of its own


class Program(NamedTuple):
    graph: Graph
    operands: Inputs  # of `Operand`s
    carry: Sequence[Vector]
    ys: Sequence[Vector]
    totals: Sequence[Total]


def translate(step: Step) -> Program:
    graph, values = Graph(), {}
    operands = Inputs(
        *(
            [graph.source(Operand, var.aval.size, name, i) for i, var in enumerate(group)]
            for name, group in step.inputs._asdict().items()
        )
    )
    for var, operand in zip(flat(step.inputs), flat(operands), strict=True):
        values[var] = graph.read(operand)

    def read(atom: Atom) -> Vector:
        return graph.constant(np.asarray(atom.val).item(), 1) if isinstance(atom, Literal) else values[atom]

    terms = [as_outer_products(step, total) for total in step.outputs.totals]
    summed = [
        flat(t[:2] for t in outer) or [total] for outer, total in zip(terms, step.outputs.totals, strict=True)
    ]
    wanted = [*step.outputs.carry, *step.outputs.ys, *flat(summed)]
    _check_types(avals(wanted), "the carry and the outputs")
    for aval in avals(flat(step.inputs)):
        if jnp.issubdtype(aval.dtype, jnp.complexfloating) or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            _check_types([aval], "the inputs")
    if not all(aval.size for aval in avals([*flat(step.inputs), *wanted])):
        raise Unsupported("an input or an output is empty")
    for eqn in jaxprs.needed(step.eqns, wanted)[0]:
        vectors = _translate_equation(graph, step, eqn, [read(atom) for atom in eqn.invars])
        if vectors is None or any(len(vector) > MAX_PIECES for vector in vectors):
            raise Unsupported(f"the kernel has no {describe(eqn)}")
        values.update(zip(eqn.outvars, vectors, strict=True))

    def total_of(outer: Sequence[OuterProduct], whole: Atom) -> Total:
        vectors = [[read(term.left), read(term.right)] for term in outer] or [
            [graph.constant(1, 1), read(whole)]
        ]
        sources = [(graph.in_scratch(left), graph.in_scratch(right)) for left, right in vectors]
        bfloat16 = {term.precision for term in outer} == {BFLOAT16}
        return Total(sources, sources[0][0].width, sources[0][1].width, bfloat16)

    totals = list(map(total_of, terms, step.outputs.totals))
    return Program(graph, operands, [*map(read, step.outputs.carry)], [*map(read, step.outputs.ys)], totals)


def _check_types(types: Sequence[Any], what: str) -> None:
    for aval in types:
        if aval.dtype not in DTYPES:
            raise Unsupported(
                f"the kernel computes in float32, bfloat16 and bool, but found {aval.dtype} in {what}"
            )


def _is_exact_in_float32(step: Step, eqn: Equation) -> bool:
    """Operands arrive as float32. So other types can be chosen and cast to that, and flags counted."""
    name, (out, *_) = eqn.primitive.name, avals(eqn.outvars)
    if name == "convert_element_type":
        return out.dtype == jnp.float32 or _is_small_integer(step, eqn.outvars[0])
    if name in ("add", "sub"):
        return all(_is_small_integer(step, atom) for atom in eqn.invars)
    return name in ("select_n", "broadcast_in_dim")


def _is_small_integer(step: Step, atom: Atom) -> bool:
    if not jnp.issubdtype(atom.aval.dtype, jnp.signedinteger):
        return False
    if isinstance(atom, Literal):
        return abs(int(atom.val)) < 100
    eqn = step.makers.get(atom)
    return (
        eqn is not None
        and eqn.primitive.name == "convert_element_type"
        and avals(eqn.invars)[0].dtype == bool
    )


def _translate_equation(
    graph: Graph, step: Step, eqn: Equation, args: list[Vector]
) -> Sequence[Vector] | None:
    name, (first, *_), (out, *_) = eqn.primitive.name, avals(eqn.invars) or [None], avals(eqn.outvars)
    if not _is_exact_in_float32(step, eqn):
        _check_types(avals([*eqn.invars, *eqn.outvars]), describe(eqn))
    if not all(aval.size for aval in avals(eqn.invars)):
        return None
    if name in _MOVES:
        return _MOVES[name](graph, first, out, eqn.params, args)
    if name in UNCHANGED:
        return args
    vector = _product(graph, step, eqn, args) if name == "dot_general" else _arithmetic(graph, eqn, args)
    if vector is None:
        return None
    return [graph.pointwise("round_to_bfloat16", vector) if out.dtype == jnp.bfloat16 else vector]


def _arithmetic(graph: Graph, eqn: Equation, args: list[Vector]) -> Vector | None:
    name, (out, *_) = {"add_any": "add"}.get(eqn.primitive.name, eqn.primitive.name), avals(eqn.outvars)
    if name in REDUCTIONS:
        if out.size == width_of(args[0]):
            return args[0]
        return graph.reduce(REDUCTIONS[name], args[0]) if out.size == 1 else None
    if any(width_of(arg) not in (1, out.size) for arg in args):
        return None
    if name == "convert_element_type":
        return graph.pointwise("ne", args[0], graph.constant(0, 1)) if out.dtype == jnp.bool_ else args[0]
    if name == "integer_pow" and abs(exponent := eqn.params["y"]) <= 16:
        factors = args * abs(exponent) or [graph.constant(1, out.size)]
        power = functools.reduce(functools.partial(graph.pointwise, "mul"), factors)
        return graph.pointwise("div", graph.constant(1, 1), power) if exponent < 0 else power
    if name == "select_n" and len(args) != 3:
        return None
    return graph.pointwise(name, *args) if name in POINTWISE else None


def _product(graph: Graph, step: Step, eqn: Equation, args: list[Vector]) -> Vector | None:
    size, widths = avals(eqn.outvars)[0].size, [width_of(arg) for arg in args]
    if avals(eqn.outvars)[0].dtype == jnp.bool_:
        return None
    if product := as_matrix_product(step, eqn):
        row = args[eqn.invars[0] is product.matrix]
        bfloat16 = eqn.params["precision"] == BFLOAT16 or {a.dtype.name for a in avals(eqn.invars)} == {
            "bfloat16"
        }
        matrix = Matrix(
            step.inputs.shared.index(product.matrix), width_of(row), size, product.transposed, bfloat16
        )
        return graph.product(row, matrix)
    if min(widths) == 1:
        return graph.pointwise("mul", *args)
    if size == 1 and all(aval.size in aval.shape for aval in avals(eqn.invars)):
        return graph.reduce("add", graph.pointwise("mul", *args))
    return None


def _is_leading(shape: Sequence[int], axis: int) -> bool:
    """Whether the parts along `axis` lie end to end in memory."""
    return math.prod(shape[:axis]) == 1


def _broadcast(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    return [graph.broadcast(args[0], out.size)] if x.size in (1, out.size) else None


def _reshape(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    """A reshape, or a transpose that moves only axes of size one."""
    moved = [
        axis for axis in params.get("permutation") or params.get("dimensions") or () if x.shape[axis] > 1
    ]
    return args if moved == sorted(moved) else None


def _concatenate(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    return [sum(args, ())] if _is_leading(out.shape, params.get("dimension", params.get("axis"))) else None


def _split(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    axis = params["axis"]
    stops = np.cumsum([0, *params.get("sizes", [1] * x.shape[axis])]) * math.prod(x.shape[axis + 1 :])
    parts = [graph.slice(args[0], int(start), int(stop)) for start, stop in itertools.pairwise(stops)]
    return parts if _is_leading(x.shape, axis) else None


def _window(outer: Sequence[int], starts: Sequence[int], inner: Sequence[int]) -> tuple[int, int] | None:
    """Where a box of shape `inner` lies in a flattened array, if it is contiguous there."""
    if min(starts, default=0) < 0 or not all(
        n > 0 and s + n <= m for s, n, m in zip(starts, inner, outer, strict=True)
    ):
        return None
    first = int(np.ravel_multi_index(starts, outer)) if outer else 0
    last = int(np.ravel_multi_index(np.add(starts, inner) - 1, outer)) if outer else 0
    return (first, last + 1) if last + 1 - first == math.prod(inner) else None


def _slice(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    window = _window(x.shape, params["start_indices"], out.shape)
    return [graph.slice(args[0], *window)] if window and set(params["strides"] or ()) <= {1} else None


def _pad(graph: Graph, x: Any, out: Any, params: Any, args: list[Vector]) -> list[Vector] | None:
    """Negative padding crops, as the derivative of a pad does."""
    low, high, gaps = np.array(params["padding_config"], int).reshape(-1, 3).T
    inner = (x.shape + low.clip(max=0) + high.clip(max=0)).tolist()
    kept = _window(x.shape, (-low).clip(min=0).tolist(), inner)
    window = _window(out.shape, low.clip(min=0).tolist(), inner)
    if not kept or not window or gaps.any():
        return None
    before, after = (graph.broadcast(args[1], width) for width in (window[0], out.size - window[1]))
    return [before + graph.slice(args[0], *kept) + after]


_MOVES: dict[str, Callable[..., list[Vector] | None]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _reshape,
    "concatenate": _concatenate,
    "stack": _concatenate,
    "split": _split,
    "unstack": _split,
    "slice": _slice,
    "pad": _pad,
}
