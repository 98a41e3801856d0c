"""Which axes of its operands and results an equation lines up. It mixes any axis that is in no link."""

import math
from collections.abc import Callable, Container, Iterable, Sequence

from seqjax.engine.internals import Atom, Equation

Axis = tuple[Atom, int]
Link = tuple[Axis, Axis]
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_or", "reduce_and")
CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min")
ON_COMPLEX = ("real", "imag", "conj", "complex")


def links_of(eqn: Equation, pointwise: Container[str]) -> list[Link]:
    """`pointwise` has the names of the pointwise primitives."""
    name = eqn.primitive.name
    if name == "optimization_barrier":
        return []
    if name in pointwise or name in ON_COMPLEX:
        return _unchanged_axes(eqn) + _same_size(eqn.outvars[0], eqn.outvars[0])
    return _RULES[name](eqn) if name in _RULES else []


def shape_of(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape


def _same_size(a: Atom, b: Atom, but: Container[int] = ()) -> list[Link]:
    sizes = zip(shape_of(a), shape_of(b), strict=False)
    return [((a, i), (b, i)) for i, (first, second) in enumerate(sizes) if first == second and i not in but]


def _unchanged_axes(eqn: Equation, but: Container[int] = ()) -> list[Link]:
    """Each axis that has one place and one size in an operand and a result."""
    return [link for a in eqn.invars for b in eqn.outvars for link in _same_size(a, b, but)]


def _in_order(a: Atom, axes: Iterable[int], b: Atom, others: Iterable[int]) -> list[Link]:
    return [((a, i), (b, j)) for i, j in zip(axes, others, strict=True)]


def _without(atom: Atom, axes: Container[int]) -> list[int]:
    return [axis for axis in range(len(shape_of(atom))) if axis not in axes]


def _dropping(larger: Atom, axes: Container[int], smaller: Atom) -> list[Link]:
    return _in_order(larger, _without(larger, axes), smaller, _without(smaller, ()))


def _broadcast(eqn: Equation) -> list[Link]:
    x, out = eqn.invars[0], eqn.outvars[0]
    placed = enumerate(eqn.params["broadcast_dimensions"])
    return [((x, i), (out, j)) for i, j in placed if shape_of(x)[i] == shape_of(out)[j]] + _same_size(
        out, out
    )


def _reshape(eqn: Equation) -> list[Link]:
    x, out = eqn.invars[0], eqn.outvars[0]
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return []
    starts = _leading_axes(shape_of(out))
    return [((x, i), (out, starts[n])) for n, i in _leading_axes(shape_of(x)).items() if n in starts]


def _leading_axes(shape: Sequence[int]) -> dict[int, int]:
    """Each axis by how many elements the axes before it span. Heads lead in `[heads * size]` too."""
    return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}


def _transpose(eqn: Equation) -> list[Link]:
    x, out = eqn.invars[0], eqn.outvars[0]
    return _in_order(x, eqn.params["permutation"], out, _without(out, ()))


def _pad(eqn: Equation) -> list[Link]:
    padded = [axis for axis, padding in enumerate(eqn.params["padding_config"]) if any(padding)]
    return _same_size(eqn.invars[0], eqn.outvars[0], padded)


def _reduction(eqn: Equation) -> list[Link]:
    x = eqn.invars[0]
    return _dropping(x, eqn.params["axes"], eqn.outvars[0]) + _same_size(x, x)


def _product(dot: Equation) -> list[Link]:
    (left, right), out = dot.invars, dot.outvars[0]
    contracted, batch = dot.params["dimension_numbers"]
    links = _in_order(left, contracted[0], right, contracted[1])
    free: list[Axis] = []
    for operand, summed, paired in zip(dot.invars, contracted, batch, strict=True):
        links += _in_order(operand, paired, out, range(len(paired)))
        free += [(operand, axis) for axis in _without(operand, (*summed, *paired))]
    return links + [(axis, (out, len(batch[0]) + j)) for j, axis in enumerate(free)]


def _windows(eqn: Equation, windows: Atom) -> list[Link]:
    """Of a gather's result or a scatter's updates, with the array and the indices."""
    x, indices = eqn.invars[:2]
    spanning, collapsed, indexed, batched, index_batches = eqn.params["dimension_numbers"]
    items = _in_order(indices, range(len(shape_of(indices)) - 1), windows, _without(windows, spanning))
    spans = zip(_without(x, (*collapsed, *batched)), spanning, strict=True)
    whole = [
        ((x, i), (windows, j))
        for i, j in spans
        if i not in indexed and shape_of(x)[i] == shape_of(windows)[j]
    ]
    return items + whole + _in_order(x, batched, indices, index_batches)


def _scatter(eqn: Equation) -> list[Link]:
    x, out = eqn.invars[0], eqn.outvars[0]
    links = _windows(eqn, eqn.invars[2])
    return links + [((x, axis), (out, axis)) for (atom, axis), _ in links if atom is x]


def _update_slice(eqn: Equation) -> list[Link]:
    (x, update, *_), out = eqn.invars, eqn.outvars[0]
    whole = _same_size(x, update)
    return whole + [((x, axis), (out, axis)) for (_, axis), _ in whole]


def _matrix_batches(eqn: Equation, trailing: int = 2) -> list[Link]:
    x = eqn.invars[0]
    batch = range(len(shape_of(x)) - trailing)
    return [link for other in [*eqn.invars, *eqn.outvars] for link in _in_order(x, batch, other, batch)]


def _triangular_solve(eqn: Equation) -> list[Link]:
    b, out = eqn.invars[1], eqn.outvars[0]
    sides = len(shape_of(b)) - (1 if eqn.params["left_side"] else 2)
    return [*_matrix_batches(eqn), ((b, sides), (out, sides))]


_RULES: dict[str, Callable[[Equation], list[Link]]] = {
    **dict.fromkeys(("slice", "dynamic_slice", "concatenate", "tile"), _unchanged_axes),
    "split": lambda eqn: _unchanged_axes(eqn, but=[eqn.params["axis"]]),
    **dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), _reduction),
    **dict.fromkeys(CUMULATIVE, lambda eqn: _unchanged_axes(eqn, but=[eqn.params["axis"]])),
    **dict.fromkeys(SCATTERS, _scatter),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "pad": _pad,
    "dot_general": _product,
    "dynamic_update_slice": _update_slice,
    "gather": lambda eqn: _windows(eqn, eqn.outvars[0]),
    "iota": lambda eqn: _same_size(eqn.outvars[0], eqn.outvars[0], but=[eqn.params["dimension"]]),
    "rev": lambda eqn: _unchanged_axes(eqn, but=eqn.params["dimensions"]),
    "sort": lambda eqn: _unchanged_axes(eqn, but=[eqn.params["dimension"]]),
    "top_k": lambda eqn: _unchanged_axes(eqn, but=[eqn.params.get("axis", -1) % eqn.invars[0].aval.ndim]),  # type: ignore[attr-defined]
    "stack": lambda eqn: [k for x in eqn.invars for k in _dropping(eqn.outvars[0], [eqn.params["axis"]], x)],
    "unstack": lambda eqn: [
        k for y in eqn.outvars for k in _dropping(eqn.invars[0], [eqn.params["axis"]], y)
    ],
    "cholesky": _matrix_batches,
    "lu": _matrix_batches,
    "triangular_solve": _triangular_solve,
    "lu_pivots_to_permutation": lambda eqn: _matrix_batches(eqn, trailing=1),
}
