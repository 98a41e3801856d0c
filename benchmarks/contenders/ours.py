"""seqjax, through `seqjax.nn`."""

import dataclasses

import seqjax.nn
from benchmarks.contenders.job import jax_job


def model_of(problem, implementation=None, **cell_options):
    by_direction = zip(*problem.cells, strict=True)
    cells = ([dataclasses.replace(cell, **cell_options) for cell in layers] for layers in by_direction)
    return seqjax.nn.Recurrent(*cells, implementation=implementation)


def job(problem, training, **options):
    return jax_job(
        lambda model, x, **padding: model(x, **padding), model_of(problem, **options), problem, training
    )


def jobs(problem, training):
    return {"": job(problem, training)}
