"""Random batched scans, some of which mix their rows, to run with and without `fuse`.

`python tests/random_scans.py FIRST STOP` checks those seeds.
"""

import collections
import os
import random
import re
import sys

import jax
import jax.numpy as jnp
from jax import lax
from support import assert_close, noise

import seqjax


def surrogate(axis):
    @jax.custom_vjp
    def function(a):
        return jnp.tanh(a)

    function.defvjp(
        lambda a: (jnp.tanh(a), a), lambda a, g: (g / (1 + jnp.abs(a + g).mean(axis, keepdims=True)),)
    )
    return function


def cycled(a, axis):
    return (jnp.arange(a.shape[axis]) * 3 + 1) % a.shape[axis]


def along(a, axis, index):
    return (slice(None),) * axis + (index,)


def solved(a, b, axis):
    """Two-by-two systems, from the first two places along an axis."""
    u, v = (jnp.moveaxis(each, axis, -1)[..., :2] for each in (a, b))
    x = jnp.linalg.solve(u[..., None] * u[..., None, :] + jnp.eye(2), v[..., None])
    return a + jnp.expand_dims(x.sum((-1, -2)), axis)


# Each takes two arrays of one shape, an axis and the step's surroundings. Along the rows, most of them mix.
OPERATIONS = [
    lambda a, b, axis, s: a * b,
    lambda a, b, axis, s: jax.nn.softplus(a) - b,
    lambda a, b, axis, s: jnp.logaddexp(a, b),
    lambda a, b, axis, s: jnp.moveaxis(jnp.moveaxis(a, axis, -1) @ s["w"][axis], -1, axis) + b,
    lambda a, b, axis, s: jnp.moveaxis(jnp.tensordot(s["w"][axis], a, (1, axis)), 0, axis),
    lambda a, b, axis, s: a - b.mean(axis, keepdims=True),
    lambda a, b, axis, s: a * (b.sum(axis, keepdims=True) / 4 + 1),
    lambda a, b, axis, s: a + b.max(axis, keepdims=True),
    lambda a, b, axis, s: jax.nn.softmax(a, axis) + b,
    lambda a, b, axis, s: jnp.cumsum(a, axis),
    lambda a, b, axis, s: jnp.flip(a, axis) + b,
    lambda a, b, axis, s: jnp.roll(a, 1, axis) - b,
    lambda a, b, axis, s: jnp.sort(a + s["x"], axis),
    lambda a, b, axis, s: jnp.take(a, cycled(a, axis), axis),
    lambda a, b, axis, s: a + jnp.take_along_axis(b, s["x"].argmax(axis, keepdims=True), axis),
    lambda a, b, axis, s: a.at[along(a, axis, 0)].set(b[along(b, axis, 1)]),
    lambda a, b, axis, s: a.at[along(a, axis, s["time"] % 2)].add(b[along(b, axis, -1)]),
    lambda a, b, axis, s: a + lax.dynamic_slice_in_dim(b, s["time"], 1, axis),
    lambda a, b, axis, s: a + lax.broadcasted_iota(a.dtype, a.shape, axis) / 4,
    lambda a, b, axis, s: jnp.stack([a, b], axis).prod(axis),
    lambda a, b, axis, s: jnp.split(jnp.concatenate([a, b], axis), 2, axis)[1] + a,
    lambda a, b, axis, s: a.swapaxes(0, axis).reshape(b.shape) + b,
    lambda a, b, axis, s: jnp.sin(a.reshape(-1, a.shape[-1])).reshape(a.shape),
    lambda a, b, axis, s: surrogate(axis)(a) + b,
    lambda a, b, axis, s: solved(a, b, axis),
    lambda a, b, axis, s: a * s["context"] + s["table"][s["time"]],
    lambda a, b, axis, s: a * s["level"] + s["w"][-1][0],
    lambda a, b, axis, s: a + jax.random.uniform(jax.random.fold_in(jax.random.key(1), s["time"]), a.shape),
    lambda a, b, axis, s: lax.cond(s["time"] % 3 == 0, lambda: a * b, lambda: a - b),
    lambda a, b, axis, s: lax.fori_loop(0, 2, lambda _, a: jnp.tanh(a + b), a),
]
OUTPUTS = [
    lambda a: a,
    jnp.sum,
    jnp.max,
    lambda a: a.mean(0),
    lambda a: a[-1],
    lambda a: a.reshape(len(a), -1).T @ a.reshape(len(a), -1),
]


def draw(seed):
    """A function of a dictionary of arrays, and that dictionary."""
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 4, 4, 16]) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    steps, reverse, rows = rng.choice([4, 7]), rng.random() < 0.3, rng.randrange(len(shape))
    others = [axis for axis in range(len(shape)) if axis != rows] or [rows]
    program = [
        (
            rng.choice(OPERATIONS),
            rng.randrange(3 + i),
            rng.randrange(3 + i),
            rows if rng.random() < 0.15 else rng.choice(others),
        )
        for i in range(rng.randint(3, 6))
    ]
    new_state = [rng.randrange(3, 3 + len(program)) for _ in range(2)]
    (output, shown), (term, summed) = (
        (rng.choice(OUTPUTS), rng.randrange(3 + len(program))) for _ in range(2)
    )
    has_sinks, mapped = rng.random() < 0.5, rng.choice([None, None, None, "xs", "w"])

    def scan(arrays):
        def step(carry, x):
            state, time, level, sinks = carry
            values, around = [*state, x], arrays | {"x": x, "time": time, "level": level}
            for operation, first, second, axis in program:
                values.append(jnp.tanh(operation(values[first], values[second], axis, around)))
            if has_sinks:
                sinks = sinks[0] + term(values[summed]), sinks[1].at[time].set(values[shown])
            return ([values[index] for index in new_state], time + 1, level * 0.9, sinks), output(
                values[shown]
            )

        first = arrays["context"]
        carry = [first, first / 2], 0, arrays["w"][0][0, 0], (term(first), arrays["table"])
        return lax.scan(step, carry, arrays["xs"], reverse=reverse)

    def function(arrays):
        if mapped is None:
            return scan(arrays)
        both = jax.tree.map(lambda a: jnp.stack([a, a / 2]), arrays[mapped])
        return jax.vmap(lambda each: scan(arrays | {mapped: each}))(both)

    return function, {
        "w": [noise(size, size, seed=axis) / size**0.5 for axis, size in enumerate(shape)],
        "xs": noise(steps, *shape, seed=1),
        "table": noise(steps, *shape, seed=2),
        "context": noise(*shape, seed=3),
    }


def check(seed):
    """Compares results and gradients, with `fuse` inside the gradient or around it. Says what it did."""
    function, arrays = draw(seed)

    def with_gradient(function):
        def loss(arrays):
            results = jax.tree.map(lambda a: a * 1.0, function(arrays))
            return sum((a * noise(*a.shape)).sum() for a in jax.tree.leaves(results)), results

        def as_two_vectors(arrays):
            both = jax.grad(loss, has_aux=True)(arrays)
            return [jnp.concatenate([a.ravel() for a in jax.tree.leaves(each)]) for each in both]

        return as_two_vectors

    fused = seqjax.fuse(with_gradient(function)) if seed % 3 == 0 else with_gradient(seqjax.fuse(function))
    assert_close(jax.jit(fused)(arrays), jax.jit(with_gradient(function))(arrays), 2e-4)
    line = seqjax.fuse(function).explain(jax.tree.map(jnp.asarray, arrays)).splitlines()[0]
    return (
        re.sub(r".* steps", "", line)
        if line.startswith("scan")
        else "whole"
        if "of 1 row" in line
        else "rows"
    )


if __name__ == "__main__":
    os.environ["SEQJAX_IMPLEMENTATION"] = "fused"
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[check(seed)[:60]] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(seed, repr(error)[:300], flush=True)
        jax.clear_caches()
    print(dict(outcomes))
    sys.exit(outcomes["failed"] > 0)
