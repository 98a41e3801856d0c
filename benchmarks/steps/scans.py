"""The suite "steps": each step of `benchmarks.literature` through `seqjax.scan` and through `lax.scan`."""

import functools
import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from benchmarks.literature import STEPS
from benchmarks.steps import OURS, ways

REVERSED = ("gae", "returns")
LIBRARIES = {"eqx_gru": "equinox", "eqx_lstm": "equinox", "haiku_lstm": "haiku"}


class Problem(NamedTuple):
    step: jax.tree_util.Partial
    carry: object
    xs: object  # [batch, time, ...]
    context: object
    cotangent: object  # of the outputs


def make_problem(name, *shape, **sizes):
    step, carry, xs, context = STEPS[name](*shape, **sizes)
    ys = jax.eval_shape(functools.partial(lax_scan, checkpoint=False), step, carry, swapped(xs), context)
    rng = np.random.default_rng(1)
    cotangent = jax.tree.map(lambda y: rng.standard_normal(y.shape, np.float32), ys)
    return Problem(step, carry, xs, context, swapped(cotangent))


def swapped(tree):
    """Batch-major from time-major, and back."""
    return jax.tree.map(lambda a: a.swapaxes(0, 1).copy(), tree)


def ours(step, carry, xs, context, reverse=False):
    return seqjax.scan(step, carry, xs, context=context, batch_ndim=1, reverse=reverse)[1]


def lax_scan(step, carry, xs, context, checkpoint, reverse=False):
    def body(carry, x):
        return jax.vmap(step)(carry, x, *([] if context is None else [context]))

    return jax.lax.scan(
        jax.checkpoint(body, prevent_cse=False) if checkpoint else body, carry, xs, reverse=reverse
    )[1]


def way_of(apply, problem, training, time_major=False, whole=False):
    """Builds the way `apply(step, carry, xs, context) -> ys`."""
    layout = swapped if time_major else lambda tree: tree

    def forward(step, carry, xs, context, cotangent):
        return apply(step, carry, xs, context), ()

    def with_gradients(step, carry, xs, context, cotangent):
        ys, pull_back = jax.vjp(lambda step, xs, context: apply(step, carry, xs, context), step, xs, context)
        d_step, d_xs, d_context = map(_floating_leaves, pull_back(cotangent))
        return (ys, d_xs), (d_step, d_context)

    def arrange(results):
        along_time, others = results
        return layout(along_time), others

    problem = problem._replace(xs=layout(problem.xs), cotangent=layout(problem.cotangent))
    return ways.jax_way(with_gradients if training else forward, tuple(problem), whole, arrange)


def _floating_leaves(tree):
    return [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.floating)]


def builders(problem, training, reverse=False):
    """Ours, and the variants of `lax.scan`."""

    def scan(checkpoint, whole):
        apply = functools.partial(lax_scan, checkpoint=checkpoint, reverse=reverse)
        return functools.partial(way_of, apply, problem, training, time_major=True, whole=whole)

    found = {
        OURS: functools.partial(way_of, functools.partial(ours, reverse=reverse), problem, training),
        "lax.scan": scan(checkpoint=False, whole=False),
        "lax.scan: whole loop": scan(checkpoint=False, whole=True),
    }
    if training:
        found["lax.scan: checkpointed"] = scan(checkpoint=True, whole=False)
        found["lax.scan: checkpointed, whole loop"] = scan(checkpoint=True, whole=True)
    return found


def cases():
    return {name: (name,) for name in STEPS if importlib.util.find_spec(LIBRARIES.get(name, "jax"))}


def prepare(name, *shape):
    """The case's `builders_of`, for `ways.race`."""
    problem = make_problem(name, *shape)
    jax.jit(lambda x: x + 1)(1.0)  # XLA's own start is nobody's first call

    def with_cold_caches(build):
        jax.clear_caches()  # or the first way would trace JAX's own functions for the second
        return build()

    def builders_of(training):
        found = builders(problem, training, reverse=name in REVERSED)
        return found | {way: functools.partial(with_cold_caches, found[way]) for way in (OURS, "lax.scan")}

    return builders_of
