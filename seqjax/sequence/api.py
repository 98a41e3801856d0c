"""`scan` and `bidirectional`."""

import jax

from seqjax.sequence import substitution
from seqjax.sequence.axes import Axes, batch_for
from seqjax.sequence.merging import Merge, check_merge, merged
from seqjax.sequence.records import Direction, checked_options
from seqjax.sequence.rollouts import without_inputs
from seqjax.sequence.types import Integers, PyTree, Step


def scan(
    step: Step,
    carry: PyTree,
    xs: PyTree = None,
    *,
    length: int | None = None,
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    resets: Integers = None,
    start: PyTree = None,
    reverse: bool = False,
    context: PyTree = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    return_states: bool = False,
    truncate: int | None = None,
    remat: bool | int = False,
    implementation: str | None = None,
) -> tuple[PyTree, ...]:
    """Runs `step` along the time axis of every sequence in a batch.

        for t in range(time):
            carry = start if resets[t] else carry
            carry, ys[t] = step(carry, xs[t]) if real[t] else (carry, 0)

    Args:
        step: a cell, or any function `(carry, x) -> (carry, y)`. It sees one row, without batch axes.
        carry: a pytree of `[*batch, ...]`, or None to begin from `start`.
        xs: `[*batch, time, *features]`, or a pytree of such; or None, for a step that takes no input.
        length: the number of steps, if there is no `xs`.
        lengths: `[*batch]`; later steps are padding. When traced, they are clamped to 0..time.
        mask: `[*batch, time]`, True at real steps.
        segment_ids: `[*batch, time]`, integers. A new sequence starts where the id changes.
        resets: `[*batch, time]`, True where a new sequence starts in input order, the first step included.
        start: the state that a new sequence begins from. It broadcasts against the carry. By default it is
            `step.initial_carry(x)`, or zeros for a step without that method whose carry is zeros.
        reverse: whether to run from the last real step to the first. Outputs stay in input order.
        context: a pytree of `[*batch, ...]`, passed to every step as a third argument.
        batch_ndim: the number of batch axes. By default it follows from `lengths`, `mask`, `segment_ids` or
            `resets`, else from `step.num_feature_axes`, else from one feature axis.
        time_major: whether time comes before the batch axes, in the outputs and all that is given by step.
        return_states: whether to return the carry after every step too, as a third result.
        truncate: stops gradients through the carry after every so many real steps of a sequence.
        remat: saves memory in a gradient, by redoing chunks of this many steps; True for sqrt(time).
        implementation: "scan", "xla", "fused" or, for a linear or matrix cell, "parallel". By default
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
    axes = Axes(
        lengths=lengths,
        mask=mask,
        segment_ids=segment_ids,
        resets=resets,
        batch_ndim=batch_ndim,
        time_major=time_major,
    )
    direction = Direction(step, carry, start, bool(reverse))
    if jax.tree.leaves(xs):
        batch = batch_for(direction, xs, context, axes)
    else:
        direction, batch = without_inputs(direction, xs, context, length, axes)
    if length is not None and length != batch.layout.steps:
        raise ValueError(
            f"length must equal the {batch.layout.steps} steps of xs, got {length!r}. "
            "Leave it out, or pass `lengths` to mark padding."
        )
    options = checked_options(implementation, return_states, truncate, remat, concatenate=False)
    (carry,), (ys,), (states,) = substitution.run([direction], batch, options)
    return (carry, ys, states) if return_states else (carry, ys)


def bidirectional(
    forward: Step,
    backward: Step,
    carry: PyTree,
    xs: PyTree,
    *,
    merge: Merge = "concat",
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    resets: Integers = None,
    start: PyTree = None,
    context: PyTree = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
    return_states: bool = False,
    truncate: int | None = None,
    remat: bool | int = False,
    implementation: str | None = None,
) -> tuple[PyTree, ...]:
    """Scans `forward` from the first step and `backward` from the last (Schuster and Paliwal 1997).

    Args:
        carry: a pair (forward, backward), or None to ask the cells.
        start: a plain tuple (forward, backward), or one state for both.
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
    axes = Axes(
        lengths=lengths,
        mask=mask,
        segment_ids=segment_ids,
        resets=resets,
        batch_ndim=batch_ndim,
        time_major=time_major,
    )
    directions = both_directions(forward, backward, carry, start)
    batch = batch_for(directions[0], xs, context, axes)
    options = checked_options(implementation, return_states, truncate, remat, concatenate=merge == "concat")
    carries, ys, states = substitution.run(directions, batch, options)
    outputs = merged(merge, ys, batch.layout, options.implementation)
    return (tuple(carries), outputs, tuple(states)) if return_states else (tuple(carries), outputs)


def both_directions(forward: Step, backward: Step, carry: PyTree, start: PyTree) -> list[Direction]:
    carries = (None, None) if carry is None else carry
    starts = start if type(start) in (tuple, list) else (start, start)
    for name, pair in (("carry", carries), ("start", starts)):
        if type(pair) not in (tuple, list) or len(pair) != 2:
            raise ValueError(
                f"A bidirectional {name} must be None or a pair (forward, backward), "
                f"got a {type(pair).__name__}."
            )
    return [Direction(forward, carries[0], starts[0]), Direction(backward, carries[1], starts[1], True)]
