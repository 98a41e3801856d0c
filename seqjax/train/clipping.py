"""Clipping by the global norm: of gradients however large, and of those gathered over several batches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from seqjax.train.states import find_states, replace_states

Advance = Callable[[optax.Updates, optax.OptState], optax.OptState]  # an optimiser's update of its state
MARKER = 2.0**40  # far above anything that weight decay or noise adds to a gradient


def clip(grads: optax.Updates, max_norm: float) -> optax.Updates:
    """`grads * min(1, max_norm / |grads|)`. What is not finite adds nothing to the norm, and becomes NaN.

    >>> [round(float(g), 2) for g in clip([jnp.float32(3e30), jnp.float32(4e30)], 1.0)]
    [0.6, 0.8]
    """
    return jax.tree.map(_scaling(grads, max_norm), grads)


def clip_accumulated(
    advance: Advance, grads: optax.Updates, state: optax.OptState, max_norm: float
) -> tuple[optax.Updates, optax.OptState]:
    """Clips what the `optax.MultiSteps` within an optimiser hands on, instead of each batch's share of it.

    Other transformations may wrap it, so it is reached through its state. Its total is linear in what it
    has gathered and in the new gradient: at a step that hands the total on, both are scaled by one factor.
    """
    (before,) = find_states(state, optax.MultiStepsState)
    (after,) = find_states(advance(grads, state), optax.MultiStepsState)
    hands_on = after.gradient_step > before.gradient_step
    sums, count = _sums(advance, grads, state), before.mini_step + 1

    def with_new(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(sums, old + new, old + (new - old) / count)

    total = jax.tree.map(with_new, before.acc_grads, grads)
    scale = _scaling(total, max_norm)
    grads, gathered = jax.tree.map(lambda g: jnp.where(hands_on, scale(g), g), (grads, before.acc_grads))
    return grads, replace_states(state, before._replace(acc_grads=gathered))


def _sums(advance: Advance, grads: optax.Updates, state: optax.OptState) -> jax.Array:
    """Whether `MultiSteps` sums. At its first batch a mean forgets what was gathered, and a sum does not."""
    (steps,) = find_states(state, optax.MultiStepsState)
    marked = steps._replace(
        mini_step=jnp.zeros_like(steps.mini_step), acc_grads=optax.tree.full_like(steps.acc_grads, MARKER)
    )
    zeros = optax.tree.zeros_like(grads)
    (after,) = find_states(advance(zeros, replace_states(state, marked)), optax.MultiStepsState)
    return optax.tree.norm(after.acc_grads) > MARKER / 2


def _scaling(tree: optax.Updates, max_norm: float) -> Callable[[jax.Array], jax.Array]:
    """Scales an array by the factor that brings `tree` within `max_norm`."""
    finite = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), tree)
    norm = optax.tree.norm(finite)
    # Squares overflow from 2e19 on in float32. Such a norm is taken of the gradient times a power of two.
    tiny = 2.0 ** -(jnp.finfo(norm.dtype).maxexp * 5 // 8)
    shrink = jnp.where(jnp.isinf(norm), tiny, 1)
    norm = jnp.where(jnp.isinf(norm), optax.tree.norm(optax.tree.scale(tiny, finite)), norm)

    def scale(g: jax.Array) -> jax.Array:
        scaled = jnp.where(norm <= max_norm * shrink, g, g * shrink / norm * max_norm)
        return jnp.where(jnp.isfinite(g), scaled, jnp.nan).astype(g.dtype)

    return scale
