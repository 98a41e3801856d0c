"""Seeded random steps and shapes."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import random_arrays
from support import assert_close, noise

import seqjax

WIDEST = 200
UNARY = [
    jnp.tanh,
    jax.nn.sigmoid,
    jax.nn.relu,
    jax.nn.softplus,
    jax.nn.softmax,
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.elu,
]
UNARY += [jnp.abs, jnp.negative, jnp.ones_like, jax.lax.stop_gradient, jax.nn.hard_tanh, jax.nn.log_softmax]


class Choices(NamedTuple):
    """What a case is drawn from."""

    rows: Sequence[int] = (1, 2, 3, 8, 37, 131)
    steps: Sequence[int] = (1, 2, 5, 11)
    widths: Sequence[int] = (1, 2, 3, 7, 15, 16, 17, 33, 64, 70, 100)
    unary: Sequence[Callable] = UNARY
    share_of_arrays: float = 0  # of the cases, which are otherwise steps on vectors


def random_step(seed, unary, weights, carry, x, context):
    (matrix, vector), rng, pool = weights, random.Random(seed), [*carry, context, x]

    def resized(v, width):
        if len(v) == width and rng.random() < 0.8:
            return v
        if len(v) > width and rng.random() < 0.5:
            start = rng.randint(0, len(v) - width)
            return v[start : start + width]
        return v @ matrix[: len(v), :width] if rng.random() < 0.5 else matrix[:width, : len(v)] @ v

    operations = [
        lambda a, b: rng.choice(unary)(a),
        lambda a, b: rng.choice(unary)(a) * jnp.tanh(resized(b, len(a))),
        lambda a, b: a + resized(b, len(a)) + vector[: len(a)],
        lambda a, b: a * vector[3] - b.mean(),
        lambda a, b: a * jax.lax.rsqrt(1 + b @ b),
        lambda a, b: a / (1 + abs(b).max()) + jnp.log1p(a**2) * jnp.exp(-abs(b[0])),
        lambda a, b: jnp.concatenate([a[:70], b[:70]]),
        lambda a, b: jnp.split(a, [len(a) // 2])[1] if len(a) > 1 else a,
        lambda a, b: jnp.stack([a, jnp.tanh(a)]).reshape(-1)[:100],
        lambda a, b: jnp.where((b[0] > 0) & (a < 1), a, 0.5 * a),
        lambda a, b: jnp.maximum(a, resized(b, len(a))),
    ]
    for _ in range(rng.randint(0, 8)):
        pool.append(rng.choice(operations)(rng.choice(pool), rng.choice(pool)))
    new_carry = [resized(rng.choice(pool[-3:]), len(leaf)) for leaf in carry]
    return [jnp.tanh(leaf) if rng.random() < 0.7 else leaf for leaf in new_carry], (
        pool[-1],
        rng.choice(pool),
    )


def _vector_case(seed, rng, choices, rows, steps):
    weights = noise(WIDEST, WIDEST, seed=seed) / 12, noise(WIDEST, seed=seed)
    *carry, context = (
        noise(rows, rng.choice(choices.widths), seed=seed + i) for i in range(rng.randint(2, 4))
    )
    xs = noise(rows, steps, rng.choice(choices.widths), seed=seed)
    return functools.partial(random_step, seed, choices.unary), (weights, carry, xs, context)


def _array_case(seed, rng, choices, rows, steps):
    """Its integers are not differentiated, and some are no valid index."""
    sizes, draws = random_arrays.random_sizes(rng), np.random.default_rng(seed)
    *state, context = (
        noise(rows, *random_arrays.random_shape(rng, sizes), seed=seed + i) for i in range(rng.randint(2, 3))
    )
    xs = noise(rows, steps, *random_arrays.random_shape(rng, sizes), seed=seed + 9)
    counts, tokens = draws.integers(0, 5, rows, np.int32), draws.integers(-2, 7, (rows, steps), np.int32)
    step = functools.partial(random_arrays.random_step, seed, sizes)
    return step, (noise(random_arrays.TABLE, seed=seed), (state, counts), (xs, tokens), context)


def random_case(seed, choices):
    """A function `(implementation, *args) -> (loss, outputs)`, and its four arguments."""
    rng, draws = random.Random(-seed), np.random.default_rng(seed)
    rows, steps = rng.choice(choices.rows), rng.choice(choices.steps)
    if choices.share_of_arrays and rng.random() < choices.share_of_arrays:
        rows = min(rows, 37)
        step_of, args = _array_case(seed, rng, choices, rows, steps)
    else:
        step_of, args = _vector_case(seed, rng, choices, rows, steps)
    ragged = {
        "lengths": draws.integers(0, steps + 1, rows),
        "mask": draws.random((rows, steps)) < 0.8,
        "segment_ids": draws.integers(0, 2, (rows, steps)),
    }
    options = {name: value for name, value in ragged.items() if rng.random() < 0.4}
    direction = rng.choice(["forward", "backward", "both"])
    time_major = rng.random() < 0.3

    def loss(implementation, weights, carry, xs, context):
        step = functools.partial(step_of, weights)
        common = {"context": context, "implementation": implementation, "batch_ndim": 1, **options}
        if time_major:
            by_step = {name: a.T for name, a in options.items() if name != "lengths"}
            xs, common = jax.tree.map(lambda a: a.swapaxes(0, 1), xs), common | by_step | {"time_major": True}
        if "segment_ids" in options:
            common["start"] = jax.tree.map(lambda a: np.zeros(a.shape[1:], a.dtype), carry)
        if direction == "both":
            other = functools.partial(step_of, jax.tree.map(jnp.negative, weights))
            common["start"] = (common["start"],) * 2 if "start" in common else None
            outputs = seqjax.bidirectional(step, other, (carry, carry), xs, **common)
        else:
            outputs = seqjax.scan(step, carry, xs, reverse=direction == "backward", **common)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

    return loss, args


def check(seed, implementations):
    """Compares a case's outputs and gradients with those of `lax.scan`."""
    loss, args = random_case(seed, Choices())

    def run(implementation):
        return jax.jit(jax.grad(functools.partial(loss, implementation), (0, 1, 2, 3), has_aux=True))(*args)

    expected = run("scan")
    for implementation in implementations:
        assert_close(run(implementation), expected, 5e-4)
