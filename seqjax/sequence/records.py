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
@dataclasses.dataclass(slots=True)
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
    remat: int = 0  # the steps in a chunk, 0 for no chunks, or `AUTOMATIC_CHUNKS`
    concatenate: bool = False


def checked_options(
    implementation: str | None, return_states: bool, truncate: int | None, remat: int, concatenate: bool
) -> Options:
    if truncate is not None and not is_size(truncate):
        raise ValueError(f"truncate must be a positive number of steps, or None; got {truncate!r}.")
    if remat is True:  # as a key of `jit`'s cache, True would equal 1
        remat = AUTOMATIC_CHUNKS
    elif remat is not False and remat is not None and not is_size(remat):
        raise ValueError(f"remat must be True, False or a positive number of steps; got {remat!r}.")
    return Options(requested(implementation), bool(return_states), truncate, int(remat or 0), concatenate)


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
    if implementation is not None:
        return _one_of((*IMPLEMENTATIONS, "parallel"), implementation, "implementation")
    default = os.environ.get("SEQJAX_IMPLEMENTATION")
    return _one_of(IMPLEMENTATIONS, default, "SEQJAX_IMPLEMENTATION") if default else None


def _one_of(known: tuple[str, ...], name: str, source: str) -> str:
    if name not in known:
        raise ValueError(f"{source} must be one of {list(known)}, or unset; got {name!r}.")
    return name
