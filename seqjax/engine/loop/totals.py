"""Writes a total as a sum of terms, so that a back end can sum each over all steps in one operation."""

from collections.abc import Sequence
from typing import NamedTuple

from seqjax.engine.internals import Atom, Equation
from seqjax.engine.loop.step import Step, flat


class Term(NamedTuple):
    """`value`, transposed by `permutation`. If `maker` is a `dot_general`, its sum is a larger product."""

    value: Atom
    maker: Equation | None
    permutation: tuple[int, ...]

    @property
    def is_product(self) -> bool:
        return self.maker is not None and self.maker.primitive.name == "dot_general"


def terms_of(step: Step, total: Atom) -> list[Term]:
    """The gradient of a weight that is used twice, for example, has two terms."""
    return _terms(step, total, tuple(range(total.aval.ndim)))


def _terms(step: Step, value: Atom, permutation: Sequence[int]) -> list[Term]:
    maker = step.maker(value)
    name = "" if maker is None else maker.primitive.name
    if maker is not None and name == "transpose":
        return _terms(step, maker.invars[0], [maker.params["permutation"][axis] for axis in permutation])
    if maker is not None and name in ("add", "add_any", "convert_element_type"):
        operands: Sequence[Atom] = maker.invars
        if all(atom.aval.shape == value.aval.shape for atom in operands):
            return flat(_terms(step, atom, permutation) for atom in operands)
    return [Term(value, maker, tuple(permutation))]
