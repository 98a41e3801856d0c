"""The step of a loop, traced on one row, and what the engine needs to know about its equations."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.tracing import jaxprs


class Unsupported(Exception):
    """The engine or a kernel cannot serve a step. The message says why."""


class Inputs(NamedTuple):
    """One list for each way in which a loop's operands vary. `Loop` gives their shapes."""

    shared: Sequence[Any]  # the same for every row and step
    context: Sequence[Any]  # by row
    carry: Sequence[Any]  # by row, and replaced at each step
    xs: Sequence[Any]  # by row and step


class Outputs(NamedTuple):
    carry: Sequence[Any]
    ys: Sequence[Any]  # by row and step
    totals: Sequence[Any]  # summed over all rows and steps, as the gradient of a shared operand is


def flat(groups: Iterable[Sequence[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def regroup(items: Iterable[Any], like: Any) -> Any:
    """Undoes `flat`, for `Inputs` or `Outputs` with groups as long as those of `like`."""
    source = iter(items)
    return type(like)(*([next(source) for _ in group] for group in like))


def only(groups: Any, chosen: Sequence[bool]) -> Any:
    """The chosen items of `Inputs` or `Outputs`, still in their groups."""
    pairs = zip(groups, regroup(chosen, groups), strict=True)
    return type(groups)(*([a for a, keep in zip(*pair, strict=True) if keep] for pair in pairs))


def avals(atoms: Iterable[Atom]) -> list[Any]:
    return [atom.aval for atom in atoms]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A flat list of equations from one row's `inputs` to its `outputs`."""

    eqns: Sequence[Equation]
    inputs: Inputs
    outputs: Outputs
    constants: dict[Var, Any]  # arrays that the equations name directly
    recompute: bool = False  # whether derivatives should redo its products rather than save their results

    def __call__(self, values: Inputs, inline: Collection[str] = ()) -> Outputs:
        known = self.constants | dict(zip(flat(self.inputs), flat(values), strict=True))
        return regroup(jaxprs.evaluate(self.eqns, known, flat(self.outputs), inline), self.outputs)

    def __repr__(self) -> str:
        return f"Step({' '.join(eqn.primitive.name for eqn in self.eqns)})"

    @functools.cached_property
    def row_values(self) -> set[Var]:
        """The variables that differ from row to row."""
        return jaxprs.dependents(self.eqns, flat(self.inputs[1:]))

    @functools.cached_property
    def makers(self) -> dict[Var, Equation]:
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    def is_shared(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom not in self.row_values

    def restricted(self, inputs: Inputs, outputs: Outputs) -> "Step":
        """The part that leads from `inputs` to `outputs`, without the inputs that it does not read."""
        eqns, read = jaxprs.needed(self.eqns, flat(outputs), set(flat(inputs)))
        keep = {*read, *inputs.carry}
        inputs = Inputs(*([var for var in group if var in keep] for group in inputs))
        return dataclasses.replace(self, eqns=eqns, inputs=inputs, outputs=outputs)


def trace(fun: Callable[[Inputs], Outputs], types: Inputs, inline: Collection[str] = ("jit",)) -> Step:
    """Traces `fun` on one row's array types."""
    sizes: list[Any] = []

    def flat_fun(*args: Any) -> list[Any]:
        outputs = fun(regroup(args, types))
        sizes[:] = (range(len(group)) for group in outputs)
        return flat(outputs)

    closed = jaxprs.trace_flat(flat_fun, flat(types), inline)
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    return Step(jaxpr.eqns, regroup(jaxpr.invars, types), regroup(jaxpr.outvars, Outputs(*sizes)), constants)


def hoist(step: Step) -> tuple[Step, Callable[[Sequence[Any]], list[Any]]]:
    """Takes out what is the same for all rows and steps.

    Returns the rest of the step, and a function from the old shared operands to the new ones.
    """
    live, _ = jaxprs.needed(step.eqns, flat(step.outputs))
    prelude, shared, eqns = jaxprs.split_invariant(live, flat(step.inputs[1:]), flat(step.outputs))

    def prepare(values: Sequence[Any]) -> list[Any]:
        known = step.constants | dict(zip(step.inputs.shared, values, strict=True))
        return jaxprs.evaluate(prelude, known, shared)

    return Step(eqns, step.inputs._replace(shared=shared), step.outputs, {}), prepare


class MatrixProduct(NamedTuple):
    """`row @ matrix`, or `row @ matrix.T` if transposed."""

    row: Atom
    matrix: Var
    transposed: bool


def as_matrix_product(step: Step, eqn: Equation) -> MatrixProduct | None:
    """Recognises the product of one row's vector and a shared matrix."""
    if eqn.primitive.name != "dot_general":
        return None
    contracted, (batch, _) = eqn.params["dimension_numbers"]
    for side in (1, 0):
        matrix: Any = eqn.invars[side]
        row: Any = eqn.invars[1 - side]
        if step.is_shared(matrix) and matrix.aval.ndim == 2 and len(contracted[side]) == 1 and not batch:
            (axis,) = contracted[side]
            if row.aval.size == matrix.aval.shape[axis]:
                return MatrixProduct(row, matrix, transposed=axis == 1)
    return None


class OuterProduct(NamedTuple):
    """`left[:, None] * right`. Summed over many steps, it is one matrix product."""

    left: Atom
    right: Atom
    precision: Any


def as_outer_products(step: Step, total: Atom) -> list[OuterProduct]:
    """Writes a total as a sum of outer products, as a weight's gradient is. Empty if it is no such sum."""
    eqn = None if isinstance(total, Literal) or total.aval.ndim != 2 else step.makers.get(total)
    if eqn is None:
        return []
    name = eqn.primitive.name
    if name == "dot_general" and total.aval.shape == tuple(aval.size for aval in avals(eqn.invars)):
        return [OuterProduct(eqn.invars[0], eqn.invars[1], eqn.params["precision"])]
    if name in ("add", "add_any", "convert_element_type"):
        terms = [as_outer_products(step, atom) for atom in eqn.invars]
        return flat(terms) if all(terms) else []
    if name == "transpose" and tuple(eqn.params["permutation"]) == (1, 0):
        return [OuterProduct(b, a, precision) for a, b, precision in as_outer_products(step, eqn.invars[0])]
    return []


def describe(eqn: Equation) -> str:
    """An equation as an error message names it."""
    return f"`{eqn.primitive.name}` on {', '.join(aval.str_short(True) for aval in avals(eqn.invars))}"
