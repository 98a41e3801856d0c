"""`scan`, `bidirectional` and `explain`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from seqjax.sequence import dispatch, parallel, passes
from seqjax.sequence.dispatch import requested
from seqjax.sequence.layout import Layout, find_layout
from seqjax.sequence.passes import Extras

StepFunction = Callable[..., tuple[Any, Any]]
Merge = str | Callable[[Any, Any], Any]
Integers = ArrayLike | Sequence[Any] | None
MERGES = {"sum": lambda a, b: a + b, "mean": lambda a, b: (a + b) / 2, "product": lambda a, b: a * b}


def scan(
    step: StepFunction,
    carry: Any,
    xs: Any,
    *,
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    reverse: bool = False,
    context: Any = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    return_states: bool = False,
    truncate: int | None = None,
    remat: bool | int = False,
    implementation: str | None = None,
) -> tuple[Any, ...]:
    """Runs `step` along the time axis of every sequence in a batch.

        for t in range(time):
            carry, ys[t] = step(carry, xs[t]) if real[t] else (carry, 0)

    Args:
        step: a cell, or any function `(carry, x) -> (carry, y)`. It sees one row, without batch axes.
        carry: a pytree of `[*batch, ...]`, or None for `step.initial_carry(x)`.
        xs: `[*batch, time, *features]`, or a pytree of such.
        lengths: `[*batch]`; later steps are padding. When traced, they are clamped to 0..time.
        mask: `[*batch, time]`, True at real steps.
        segment_ids: `[*batch, time]`. Where the id changes, the carry starts afresh.
        reverse: whether to run from the last real step to the first. Outputs stay in input order.
        context: a pytree of `[*batch, ...]`, passed to every step as a third argument.
        batch_ndim: the number of batch axes. By default it follows from `lengths`, `mask` or
            `segment_ids`, else from `step.num_feature_axes`, else from one feature axis.
        time_major: whether time comes before the batch axes in `xs`, `mask`, `segment_ids` and the outputs.
        return_states: whether to return the carry after every step too, as a third result.
        truncate: stops gradients through the carry after every so many real steps of a row or segment.
        remat: saves memory in a gradient, by redoing chunks of this many steps; True for sqrt(time).
        implementation: "scan", "xla", "fused" or, for a linear cell, "parallel". By default
            `$SEQJAX_IMPLEMENTATION`, or else the fastest.

    Returns:
        The carry after each row's last real step, and the outputs `[*batch, time, ...]`, zero at padding.
        With `return_states`, also the carries, shaped like outputs and zero at padding too.

    Example:
        >>> import jax.numpy as jnp
        >>> total, ys = scan(lambda h, x: (h + x, h + x), 0.0, jnp.array([1.0, 2, 3, 9]), lengths=3)
        >>> float(total), ys.tolist()
        (6.0, [1.0, 3.0, 6.0, 0.0])
    """
    layout = layout_for(step, xs, lengths, mask, segment_ids, batch_ndim, time_major)
    options = dispatch.Options((bool(reverse),), requested(implementation))
    extras = Extras(return_states, truncate, remat).checked()
    (carry,), (ys,), (states,) = _run([step], [carry], xs, context, layout, options, extras)
    return (carry, ys, states) if return_states else (carry, ys)


def bidirectional(
    forward: StepFunction,
    backward: StepFunction,
    carry: Any,
    xs: Any,
    *,
    merge: Merge = "concat",
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    context: Any = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    return_states: bool = False,
    truncate: int | None = None,
    remat: bool | int = False,
    implementation: str | None = None,
) -> tuple[Any, ...]:
    """Scans `forward` from the first step and `backward` from the last (Schuster and Paliwal 1997).

    Args:
        carry: a pair (forward, backward), or None to ask the cells.
        merge: "concat" (along the last feature axis), "sum", "mean", "product", or a function of the two
            directions' outputs at one step. The other arguments are those of `scan`.

    Returns:
        The final carries (forward, backward), and the merged outputs, zero at padding.
        With `return_states`, also the carries at every step, as (forward, backward).

    Example:
        >>> import jax.numpy as jnp
        >>> add = lambda h, x: (h + x, h + x)
        >>> _, ys = bidirectional(add, add, (0.0, 0.0), jnp.array([1.0, 2, 3]))
        >>> ys.tolist()
        [[1.0, 6.0], [3.0, 5.0], [6.0, 3.0]]
    """
    check_merge(merge)
    carry = (None, None) if carry is None else carry
    if type(carry) not in (tuple, list) or len(carry) != 2:
        raise ValueError(
            f"A bidirectional carry must be None or a pair (forward, backward), got a {type(carry).__name__}."
        )
    layout = layout_for(forward, xs, lengths, mask, segment_ids, batch_ndim, time_major)
    options = dispatch.Options((False, True), requested(implementation), merge == "concat")
    extras = Extras(return_states, truncate, remat).checked()
    finals, ys, states = _run([forward, backward], carry, xs, context, layout, options, extras)
    if callable(merge):
        ys = _merge_real_steps(merge, ys, layout, "scan" if options.implementation == "scan" else None)
    elif not options.concatenate:
        _check_same_shapes(merge, ys)
        ys = jax.tree.map(MERGES[merge], *ys)
    return (tuple(finals), ys, tuple(states)) if return_states else (tuple(finals), ys)


def explain(
    step: StepFunction,
    carry: Any,
    xs: Any,
    *,
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    reverse: bool = False,
    context: Any = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    return_states: bool = False,
    truncate: int | None = None,
    remat: bool | int = False,
    implementation: str | None = None,
) -> str:
    """Says which implementation `scan` runs with these arguments and, if it is not the kernel, why not.

    Example:
        >>> import jax.numpy as jnp
        >>> step = lambda h, x: jax.lax.cond(x > 0, lambda: (h + x, h), lambda: (h, h))
        >>> print(explain(step, 0.0, jnp.ones(5)))
        scan: the step contains `cond`
    """
    layout = layout_for(step, xs, lengths, mask, segment_ids, batch_ndim, time_major)
    options = dispatch.Options((bool(reverse),), requested(implementation))
    extras = Extras(return_states, truncate, remat).checked()
    return str(passes.choose(step, carry, xs, context, layout, options, extras))


def check_merge(merge: Merge) -> None:
    if not callable(merge) and merge not in ("concat", *MERGES):
        raise ValueError(f"merge must be one of {['concat', *MERGES]} or a function, got {merge!r}.")


def merged_width(merge: Merge, widths: Sequence[int]) -> int:
    """The width of a layer's outputs, from those of its one or two directions."""
    if len(widths) == 2 and callable(merge):
        return jax.eval_shape(merge, *(jax.ShapeDtypeStruct((n,), "float32") for n in widths)).size
    return sum(widths) if merge == "concat" else widths[0]


def layout_for(
    step: StepFunction,
    xs: Any,
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    **_: Any,
) -> Layout:
    return find_layout(
        xs,
        lengths=lengths,
        mask=mask,
        segment_ids=segment_ids,
        batch_ndim=batch_ndim,
        feature_ndim=getattr(step, "num_feature_axes", None),
        time_major=time_major,
    )


def _run(
    cells: Sequence[Any],
    carries: Sequence[Any],
    xs: Any,
    context: Any,
    layout: Layout,
    options: dispatch.Options,
    extras: Extras,
) -> tuple[Sequence[Any], Any, Sequence[Any]]:
    """`dispatch.run`, with each direction's states or None."""
    if not any(extras) and not any(parallel.choose(cell, layout, options.implementation) for cell in cells):
        return *dispatch.run(cells, carries, xs, context, layout, options), [None] * len(cells)
    results = (
        passes.run(cell, carry, xs, context, layout, options._replace(reverse=(reverse,)), extras)
        for cell, carry, reverse in zip(cells, carries, options.reverse, strict=True)
    )
    finals, ys, states = zip(*results, strict=True)
    if options.concatenate:
        ys = layout.from_steps(jax.tree.map(dispatch.join, *layout.to_steps(ys)))
    return finals, ys, states


def _check_same_shapes(merge: str, ys: Sequence[Any]) -> None:
    forward, backward = ([leaf.shape for leaf in jax.tree.leaves(y)] for y in ys)
    if forward != backward:
        raise ValueError(
            f"merge={merge!r} needs outputs of one shape from both directions, got {forward} and {backward}. "
            "Give the cells one width, or use merge='concat'."
        )


def _merge_real_steps(
    merge: Callable[[Any, Any], Any], ys: Sequence[Any], layout: Layout, implementation: str | None
) -> Any:
    """A scan without a carry, so that what a user's function would make of padding reaches nothing."""
    _, merged = scan(
        lambda _, both: ((), merge(*both)),
        (),
        ys,
        lengths=layout.lengths,
        mask=layout.mask,
        batch_ndim=layout.batch_ndim,
        time_major=layout.time_major,
        implementation=implementation,
    )
    return merged
