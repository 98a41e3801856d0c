"""One way to run one problem."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np


class Job(NamedTuple):
    run: Callable  # returns when the work is done; its first call compiles
    results: Callable  # the outputs and, in training, the input's gradient, as [rows, steps, features]
    memory: Callable  # peak bytes besides the arguments and results; None where they cannot be read


def jax_job(apply, parameters, problem, training, time_major=False):
    """A job from `apply(parameters, x, **padding) -> outputs`."""
    layout = (lambda a: a.swapaxes(0, 1) if a.ndim > 1 else a) if time_major else (lambda a: a)
    leaves, structure = jax.tree.flatten(parameters)
    data = jax.tree.map(
        lambda a: np.ascontiguousarray(layout(a)), (problem.x, problem.cotangent, problem.case.padding)
    )
    args = jax.device_put((leaves, *data))

    @jax.jit
    def compiled(leaves, x, cotangent, padding):
        def outputs(leaves, x):
            return apply(structure.unflatten(leaves), x, **padding)

        if not training:
            return (outputs(leaves, x),)
        ys, pull_back = jax.vjp(outputs, leaves, x)
        return ys, *pull_back(cotangent)[::-1]

    def run():
        out = compiled(*args)
        out[0].block_until_ready()  # all results of a program are ready together
        return out

    return Job(
        run,
        lambda: [layout(np.asarray(a)) for a in run()[:2]],
        lambda: compiled.lower(*args).compile().memory_analysis().temp_size_in_bytes,
    )
