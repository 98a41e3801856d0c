"""How the outputs of a bidirectional layer's two directions become one."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from seqjax.sequence import listening, substitution
from seqjax.sequence.layout import Layout
from seqjax.sequence.records import Batch, Direction, Options, requested
from seqjax.sequence.types import PyTree

MergeFunction = Callable[[PyTree, PyTree], PyTree]
Merge = str | MergeFunction
MERGES: dict[str, MergeFunction] = {
    "sum": lambda a, b: a + b,
    "mean": lambda a, b: (a + b) / 2,
    "product": lambda a, b: a * b,
}


def check_merge(merge: Merge) -> None:
    if not callable(merge) and merge not in ("concat", *MERGES):
        raise ValueError(f"merge must be one of {['concat', *MERGES]} or a function, got {merge!r}.")


def merged_width(merge: Merge, widths: Sequence[int]) -> int:
    """The width of a layer's outputs, from those of its one or two directions."""
    if len(widths) == 2 and callable(merge):
        types = (jax.ShapeDtypeStruct((width,), "float32") for width in widths)
        return jax.eval_shape(lambda a, b: merge(a, b), *types).size  # JAX would cache the trace of `merge`
    return sum(widths) if merge == "concat" else widths[0]


def merged(merge: Merge, ys: Sequence[PyTree], layout: Layout, implementation: str | None) -> PyTree:
    """`ys` is by direction. For "concat" it is a list of one, since the loop itself joins them."""
    if callable(merge):
        return _merge_real_steps(merge, ys, layout, implementation)
    if merge == "concat":
        return ys[0]
    forward, backward = ([leaf.shape for leaf in jax.tree.leaves(y)] for y in ys)
    if forward != backward:
        raise ValueError(
            f"merge={merge!r} needs outputs of one shape from both directions, got {forward} and {backward}. "
            "Give the cells one width, or use merge='concat'."
        )
    return jax.tree.map(MERGES[merge], *ys)


def _merge_real_steps(
    merge: MergeFunction, ys: Sequence[PyTree], layout: Layout, implementation: str | None
) -> PyTree:
    """A scan without a carry, so that what a user's function would make of padding reaches nothing."""
    direction = Direction(lambda _, both: ((), merge(*both)), carry=())
    padding = dataclasses.replace(layout, segment_ids=None, resets=None)
    options = Options(requested("scan" if implementation == "scan" else None))
    with listening.reporting_to(None):  # it is no layer
        return substitution.run([direction], Batch(ys, None, padding), options).ys[0]
