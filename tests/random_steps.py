"""Checks seeded random steps and shapes against `lax.scan`: `python random_steps.py FIRST_SEED STOP_SEED`."""

import functools
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, noise

import seqjax

WIDTHS = [1, 2, 3, 7, 15, 16, 17, 33, 64, 70, 100]
WIDEST = 2 * max(WIDTHS)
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


def random_step(seed, weights, carry, x, context):
    (matrix, vector), rng, pool = weights, random.Random(seed), [*carry, context, x]

    def resized(v, width):
        if len(v) == width and rng.random() < 0.8:
            return v
        if len(v) > width and rng.random() < 0.5:
            start = rng.randint(0, len(v) - width)
            return v[start : start + width]
        return v @ matrix[: len(v), :width] if rng.random() < 0.5 else matrix[:width, : len(v)] @ v

    operations = [
        lambda a, b: rng.choice(UNARY)(a),
        lambda a, b: rng.choice(UNARY)(a) * jnp.tanh(resized(b, len(a))),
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


def check(seed, implementations=("xla", "fused")):
    rng = random.Random(-seed)
    rows, steps = rng.choice([1, 2, 3, 8, 37, 131]), rng.choice([1, 2, 5, 11])
    weights = noise(WIDEST, WIDEST, seed=seed) / 12, noise(WIDEST, seed=seed)
    *carry, context = (noise(rows, rng.choice(WIDTHS), seed=seed + i) for i in range(rng.randint(2, 4)))
    xs, draws = noise(rows, steps, rng.choice(WIDTHS), seed=seed), np.random.default_rng(seed)
    ragged = {
        "lengths": draws.integers(0, steps + 1, rows),
        "mask": draws.random((rows, steps)) < 0.8,
        "segment_ids": draws.integers(0, 2, (rows, steps)),
    }
    options = {name: value for name, value in ragged.items() if rng.random() < 0.4}
    direction = rng.choice(["forward", "backward", "both"])

    def loss(implementation, weights, carry, xs, context):
        step = functools.partial(random_step, seed, weights)
        common = {"context": context, "implementation": implementation, **options}
        if direction == "both":
            other = functools.partial(random_step, seed, [-w for w in weights])
            outputs = seqjax.bidirectional(step, other, (carry, carry), xs, **common)
        else:
            outputs = seqjax.scan(step, carry, xs, reverse=direction == "backward", **common)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

    def run(implementation):
        fun = jax.grad(functools.partial(loss, implementation), (0, 1, 2, 3), has_aux=True)
        compiled = jax.jit(fun).lower(weights, carry, xs, context).compile()
        assert implementation != "fused" or " while(" not in compiled.as_text()
        return compiled(weights, carry, xs, context)

    expected = run("scan")
    for implementation in implementations:
        assert_close(run(implementation), expected, 5e-4)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print("seed", seed, flush=True)
        check(seed)
