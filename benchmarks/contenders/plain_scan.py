"""`jax.lax.scan` over the batched cell, as one would write it by hand."""

import jax
import jax.numpy as jnp

from benchmarks.contenders.job import jax_job


def one_way(cell, xs, real, ids, reverse):
    def where(flags, a, b):
        return a if flags is None else jax.tree.map(lambda a, b: jnp.where(flags[:, None], a, b), a, b)

    def step(carry, now):
        x, is_real, continues = now
        new_carry, y = cell(where(continues, carry, start), x)
        return where(is_real, (new_carry, y), (carry, 0.0))

    start = cell.initial_carry(xs[0])
    continues = None if ids is None else ids == jnp.roll(ids, -1 if reverse else 1, 0)
    return jax.lax.scan(step, start, (xs, real, continues), reverse=reverse)[1]


def apply(layers, xs, lengths=None, mask=None, segment_ids=None):
    real = mask if lengths is None else jnp.arange(len(xs))[:, None] < lengths
    for cells in layers:
        xs = jnp.concatenate(
            [one_way(cell, xs, real, segment_ids, bool(i)) for i, cell in enumerate(cells)], -1
        )
    return xs


def jobs(problem, training):
    return {"": jax_job(apply, problem.cells, problem, training, time_major=True)}
