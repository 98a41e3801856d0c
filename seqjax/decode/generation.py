"""Feeds a model its own samples."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqjax.decode.tokens import check_count, sample_token
from seqjax.engine.internals import is_tracer
from seqjax.engine.reference import where, zeros_like
from seqjax.sequence.layout import find_layout

Step = Callable[..., tuple[Any, Any]]  # (carry, inputs), or (carry, inputs, context)


class Continuation(NamedTuple):
    """The tokens sampled after each prompt, and their number."""

    tokens: Array  # [batch, steps], zero after each row's length
    lengths: Array  # [batch], the `end` token included


def unroll(
    step: Step,
    sample: Callable[[Array, Any], Any],
    carry: Any,
    prompts: Any,
    *,
    lengths: ArrayLike | None = None,
    context: Any = None,
    steps: int,
    key: Array,
) -> Any:
    """Reads each prompt, then `steps` times draws an input from the latest output and reads that.

    Args:
        step: `(carry, inputs [batch, ...]) -> (carry, output)`. All their leaves start with the batch axis.
        sample: `(key, output) -> inputs [batch, ...]`.
        carry: the state before the prompts; None if `step` takes that, as `model.step` does.
        prompts: `[batch, time, *features]`, or a pytree of such.
        lengths: `[batch]`, each from 1 to `time`. When traced, they are clamped to that.
        context: a pytree of `[batch, ...]`, such as a `Source`, passed to every step as a third argument.

    Returns:
        The drawn inputs `[batch, steps, *features]`, without the prompts.

    >>> add = lambda total, x: (total + x, total + x)
    >>> prompts, lengths = jnp.array([[1, 2], [1, 9]]), jnp.array([2, 1])
    >>> key = jax.random.key(0)
    >>> unroll(add, lambda key, y: y, jnp.zeros(2, int), prompts, lengths=lengths, steps=3, key=key)
    Array([[ 3,  6, 12],
           [ 1,  2,  4]], dtype=int32)
    """
    check_count("steps", steps, least=0)
    check_context(context, prompts)
    step = with_context(step, context)

    def advance(state: tuple[Any, Any], time: Array) -> tuple[Any, Any]:
        carry, output = state
        inputs = sample(jax.random.fold_in(key, time), output)
        return tuple(step(carry, inputs)), inputs

    _, drawn = jax.lax.scan(advance, read_prompts(step, carry, prompts, lengths), jnp.arange(steps))
    return swap_batch_and_time(drawn)


def generate(
    step: Step,
    carry: Any,
    prompts: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    context: Any = None,
    steps: int,
    key: Array,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    end: int | None = None,
) -> Continuation:
    """Samples `steps` tokens after each of the `prompts`, `[batch, time]`, and gives `(tokens, lengths)`.

    `step` is `(carry, tokens [batch]) -> (carry, logits [batch, classes])`. A row stops after `end`.
    The other arguments are those of `unroll` and `sample_token`.

    >>> count = lambda carry, tokens: (carry, jax.nn.one_hot(tokens + 1, 9))
    >>> key = jax.random.key(0)
    >>> tokens, lengths = generate(count, None, jnp.array([[1], [4]]), steps=3, key=key, temperature=0, end=6)
    >>> tokens.tolist(), lengths.tolist()
    ([[2, 3, 4], [5, 6, 0]], [3, 2])
    """
    sample = functools.partial(sample_token, temperature=temperature, top_k=top_k, top_p=top_p)
    step, prompts = giving_logits(step, end), jnp.asarray(prompts)
    tokens = unroll(step, sample, carry, prompts, lengths=lengths, context=context, steps=steps, key=key)
    ends = jnp.zeros_like(tokens, bool) if end is None else tokens == end
    real = ends.cumsum(1) - ends == 0
    return Continuation(jnp.where(real, tokens, 0), real.sum(1))


def read_prompts(step: Step, carry: Any, prompts: Any, lengths: ArrayLike | None) -> tuple[Any, Any]:
    """The carry and the output after the last real step of each row."""
    layout = find_layout(prompts, lengths=lengths, batch_ndim=1)
    if not layout.steps or not (lengths is None or is_tracer(layout.lengths) or np.all(layout.lengths)):
        raise ValueError("Each prompt needs at least one step, got an empty one. Begin with a start token.")
    real = layout.real_steps()
    real = jnp.ones((layout.rows, layout.steps), bool) if real is None else real

    def read(state: tuple[Any, Any], now: tuple[Array, Any]) -> tuple[Any, None]:
        is_real, inputs = now
        return where(is_real, tuple(step(state[0], where(is_real, inputs, zeros_like(inputs)))), state), None

    # The first step is real in every row, and gives the carry its structure.
    state = tuple(step(carry, jax.tree.map(lambda a: a[:, 0], prompts)))
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
    if any(shape[:1] != (layout.rows,) for shape in shapes):
        raise ValueError(
            f"Every leaf of the carry and the output must start with the {layout.rows} rows of the prompts, "
            f"got shapes {shapes}. Give each row its own copy."
        )
    later = jax.tree.map(lambda a: a[:, 1:], (real, prompts))
    return jax.lax.scan(read, state, swap_batch_and_time(later))[0]


def check_context(context: Any, prompts: Any) -> None:
    rows = jnp.shape(jax.tree.leaves(prompts)[0])[:1]
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(context)]
    if any(shape[:1] != rows for shape in shapes):
        raise ValueError(
            f"Every leaf of the context must start with the batch axis {rows} of the prompts, got shapes "
            f"{shapes}. Let the step close over what all rows share."
        )


def with_context(step: Step, context: Any) -> Step:
    return step if context is None else lambda carry, inputs: step(carry, inputs, context)


def giving_logits(step: Step, end: int | None) -> Step:
    """`step`, with a check that it maps tokens to logits, and that `end` is among their classes."""

    def checked(carry: Any, tokens: Array, *context: Any) -> tuple[Any, Array]:
        carry, logits = step(carry, tokens, *context)
        if tokens.ndim != 1 or jnp.ndim(logits) != 2:
            raise ValueError(
                "The step must map tokens [batch] of prompts [batch, time] to logits [batch, classes], "
                f"got {tokens.shape} to {jnp.shape(logits)}. For other inputs and outputs, use `unroll`."
            )
        if not (end is None or is_tracer(end) or 0 <= end < logits.shape[1]):
            raise ValueError(f"end must be None or a token in 0..{logits.shape[1] - 1}, got {end}.")
        return carry, logits

    return checked


def swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.swapaxes(0, 1), tree)
