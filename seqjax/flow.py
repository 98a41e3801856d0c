"""How far back through time a cell carries the gradient (Bengio et al. 1994; Pascanu et al. 2013)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqjax.cells.adapters import as_cell
from seqjax.engine.reference import zeros_like
from seqjax.sequence import scan
from seqjax.sequence.axes import batch_for
from seqjax.sequence.layout import Layout
from seqjax.sequence.records import Direction
from seqjax.sequence.types import Integers, PyTree, Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def gradient_flow(
    cell: Step,
    xs: PyTree,
    *,
    carry: PyTree = None,
    lengths: Integers = None,
    mask: Integers = None,
    context: PyTree = None,
    batch_ndim: int | None = None,
    key: Array | None = None,
) -> Array:
    """The size of the gradient after it has gone back 0, 1, 2, ... real steps from each row's last one.

        flow[lag] = mean over rows of |d(u . carry[last]) / d carry[last - lag]|

    `u` is a unit vector of random signs over the carry's floating leaves, drawn for each row from `key`, so
    `flow[0]` is 1. The mean is over the rows that reach so far back, and NaN where none does. The other
    arguments are those of `seqjax.scan`, and `cell` is any step.

    >>> halve = lambda h, x: (h / 2 + x, h)
    >>> gradient_flow(halve, jnp.ones(4), carry=0.0).tolist()
    [1.0, 0.5, 0.25, 0.125]
    """
    batch = batch_for(
        Direction(cell, carry), xs, context, {"lengths": lengths, "mask": mask, "batch_ndim": batch_ndim}
    )
    layout = batch.layout
    options: dict[str, Any] = {"lengths": lengths, "mask": mask, "context": context}
    options |= {"batch_ndim": layout.batch_ndim, "implementation": "scan"}
    # Zeros that are sharded as the carry is. Compiled, this scan does not run.
    zeros = jax.jit(lambda: zeros_like(_floating(scan(cell, carry, xs, **options)[0])))()
    if not zeros:
        raise ValueError("A gradient needs a floating leaf in the carry, got none. Start from 0.0, not 0.")

    def final_carry(nudges: list[Array]) -> list[Array]:
        return _floating(scan(_nudged(as_cell(cell)), carry, (xs, nudges), **options)[0])

    time = layout.time_axis
    _, pull_back = jax.vjp(
        final_carry, [jnp.repeat(jnp.expand_dims(a, time), layout.steps, time) for a in zeros]
    )
    keys = jax.random.split(jax.random.key(0) if key is None else key, len(zeros))
    signs = [a + jax.random.rademacher(k, a.shape).astype(a.dtype) for k, a in zip(keys, zeros, strict=True)]
    (gradients,) = pull_back(signs)
    sizes = jnp.concatenate([jax.lax.collapse(jnp.abs(a), 2) for a in layout.to_steps(gradients)], -1)
    return _mean_by_lag(_root_mean_square(sizes), layout)


def plot_gradient_flow(flows: Mapping[str, ArrayLike], axes: "Axes | None" = None) -> "Axes":
    """Draws named results of `gradient_flow` on a log scale, in `axes` or a new figure of pyplot's."""
    if not isinstance(flows, Mapping):
        raise TypeError(f"flows must map names to flows, got a {type(flows).__name__}. Pass {{name: flow}}.")
    if axes is None:
        from matplotlib import pyplot  # slow to import

        _, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    axes.set_yscale("log", nonpositive="mask")  # a line ends where its gradient underflows
    lines = [axes.plot(np.asarray(flow, np.float64))[0] for flow in flows.values()]
    axes.set(xlabel="steps back", ylabel="size of the gradient")
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, flows, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)
    return axes


def _nudged(cell: Step) -> Step:
    """`cell`, with a second input that is added to its new carry, and so has that carry's gradient."""

    def step(carry: PyTree, now: tuple[PyTree, list[Array]], *context: PyTree) -> tuple[PyTree, tuple[()]]:
        (carry, _), nudges = cell(carry, now[0], *context), iter(now[1])
        return jax.tree.map(lambda a: a + next(nudges) if _is_floating(a) else a, carry), ()

    if start := getattr(cell, "initial_carry", None):
        step.initial_carry = lambda now: start(now[0])  # type: ignore[attr-defined]
    return step


def _is_floating(leaf: Array) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _floating(tree: PyTree) -> list[Array]:
    return list(filter(_is_floating, jax.tree.leaves(tree)))


def _root_mean_square(sizes: Array) -> Array:
    """Over the last axis. Squaring the sizes as they are would halve the range of their exponents."""
    largest = sizes.max(-1)
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return scale * jnp.sqrt(jnp.mean((sizes / scale[..., None]) ** 2, -1))


def _mean_by_lag(values: Array, layout: Layout) -> Array:
    real = layout.real_steps()
    every = jnp.ones_like(values, bool)  # sharded as the rows are
    real = every if real is None else every & real
    lags = jnp.where(real, real.sum(1, keepdims=True) - real.cumsum(1), layout.steps)
    by_lag = jax.vmap(lambda row, lags: jax.ops.segment_sum(row, lags, layout.steps))
    return by_lag(values, lags).sum(0) / by_lag(jnp.ones_like(values), lags).sum(0)
