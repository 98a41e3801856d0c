"""A call's arguments, grouped into the records that travel along the route."""

import dataclasses
import os
from typing import NamedTuple

import jax

from seqjax.cells.base import STATIC, is_size
from seqjax.sequence.layout import Layout
from seqjax.sequence.types import PyTree, Step

IMPLEMENTATIONS = ("scan", "xla", "fused")  # those that serve any step
AUTOMATIC_CHUNKS = -1  # `remat=True`, once it is checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """One direction of a layer, with the arguments of `scan` that have these names."""

    step: Step
    carry: PyTree
    start: PyTree = None
    reverse: bool = dataclasses.field(default=False, metadata=STATIC)


class Batch(NamedTuple):
    """What the directions of a layer share, with the axes that the user gave it."""

    xs: PyTree
    context: PyTree
    layout: Layout


class Options(NamedTuple):
    """The options of `scan` that have these names, and whether to concatenate two directions' outputs."""

    implementation: str | None
    return_states: bool = False
    truncate: int | None = None
    remat: bool | int = False
    concatenate: bool = False

    def checked(self) -> "Options":
        if self.truncate is not None and not is_size(self.truncate):
            raise ValueError(f"truncate must be a positive number of steps, or None; got {self.truncate!r}.")
        if not isinstance(self.remat, bool | None) and not is_size(self.remat):
            raise ValueError(f"remat must be True, False or a positive number of steps; got {self.remat!r}.")
        # As a key of a cache True equals 1, and a chunk of one step is not what True asks for.
        remat = AUTOMATIC_CHUNKS if self.remat is True else int(self.remat or 0)
        implementation = requested(self.implementation)
        return Options(implementation, bool(self.return_states), self.truncate, remat, self.concatenate)


class Outputs(NamedTuple):
    """What a traced step gives beside its carry."""

    y: PyTree
    state: PyTree = None  # the new carry, with `return_states`


class Results(NamedTuple):
    """Lists by direction. Outputs that were concatenated are a list of one."""

    carries: list[PyTree]
    ys: list[PyTree]
    states: list[PyTree]  # each None without `return_states`


def requested(implementation: str | None) -> str | None:
    """The implementation that the caller names, or else the environment."""
    source, known = "implementation", [*IMPLEMENTATIONS, "parallel"]
    if implementation is None:
        source, known = "SEQJAX_IMPLEMENTATION", [*IMPLEMENTATIONS]
        implementation = os.environ.get(source) or None
    if implementation is not None and implementation not in known:
        raise ValueError(f"{source} must be one of {known}, or unset; got {implementation!r}.")
    return implementation
