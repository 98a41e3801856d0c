"""seqjax, through `seqjax.nn`."""

import dataclasses

import numpy as np

import seqjax.nn
from benchmarks.contenders.job import Job, jax_job


def model_of(problem, implementation=None, **cell_options):
    by_direction = zip(*problem.cells, strict=True)
    cells = ([dataclasses.replace(cell, **cell_options) for cell in layers] for layers in by_direction)
    return seqjax.nn.Recurrent(*cells, implementation=implementation)


def job(problem, training, **options):
    return jax_job(
        lambda model, x, **padding: model(x, **padding), model_of(problem, **options), problem, training
    )


def served(problem):
    """From NumPy to NumPy, as onnxruntime is timed."""
    model = seqjax.serve(model_of(problem))

    def run():
        return [np.asarray(model(problem.x))]

    return Job(run, run, lambda: None)


def jobs(problem, training):
    return {"": job(problem, training)}
