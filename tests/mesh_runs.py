"""A small training run for the tests of meshes. As a script, it is one of two processes."""

import dataclasses
import json
import os
import pathlib
import signal
import sys

import jax
import numpy as np
import optax
from flax import nnx
from support import make_cell, noise

import seqjax
from seqjax import heads
from seqjax.__main__ import main
from seqjax.tasks import cloze
from seqjax.tasks.runs import Run

LENGTHS = [  # some devices and, in the last batch, a whole process have no real step
    [5, 1, 0, 0, 2, 5, 3, 0, 1, 1, 0, 0, 5, 5, 4, 2],
    [0, 0, 0, 0, 0, 1, 5, 5, 5, 5, 5, 5, 0, 3, 2, 0],
    [2, 4, 5, 0, 1, 3, 3, 1, 0, 0, 0, 0, 0, 0, 0, 0],
]
RECIPE = {"optimizer": optax.sgd(0.5, momentum=0.5), "epochs": 3}


class Model(nnx.Module):
    def __init__(self, seed=0):
        self.gru = seqjax.nn.Recurrent(make_cell("gru", 3, 4, seed))
        self.dropout = nnx.Dropout(0.3, rngs=nnx.Rngs(seed))


def loss_fn(model, batch, carry=None):
    xs = model.dropout(batch["xs"]) * batch["scale"]
    carry, ys = model.gru(xs, lengths=batch["lengths"], initial_carry=carry, return_carry=True)
    return heads.squared_error(ys[..., :3], batch["xs"], lengths=batch["lengths"]), carry


def loss(model, batch):
    return loss_fn(model, batch)[0]


def batches(epoch, rows=slice(None)):
    return [
        {"xs": noise(16, 5, 3, seed=9 * epoch + i)[rows], "lengths": np.array(lengths)[rows], "scale": 0.5}
        for i, lengths in enumerate(LENGTHS)
    ]


def weights(model):
    return np.concatenate([np.ravel(a) for a in jax.tree.leaves(nnx.state(model, nnx.Param))])


def mesh_of(count):
    return jax.make_mesh((count,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))


def task(options, data):
    model, recipe = (
        Model(),
        RECIPE | {"validate": lambda model: float(np.abs(weights(model) - weights(Model())).sum())},
    )
    result = Run("tiny", options, data=None).fit("model", model, {}, loss, data, **recipe)
    return result["history"] | {"weights": weights(model)}


def train(data=batches, loss=loss, seed=0, **options):
    """The history and the final weights, as JSON values."""
    model = Model(seed)
    history = seqjax.fit(model, loss, data, **RECIPE | {"progress": False} | options)
    return dataclasses.asdict(history) | {"weights": weights(model).tolist()}


def as_one_of_two(options):
    """Stands in for a task. Leaves its runs' outcomes in a file. In the last run, process 1 is killed."""
    process, results = options.process, {}
    own, mesh, best = slice(8 * process, 8 * process + 8), mesh_of(4), []

    def run(name, data=lambda epoch: batches(epoch, own), **options):
        try:
            results[name] = train(data, mesh=mesh, **options)
        except (ValueError, OSError) as error:
            results[name] = f"{type(error).__name__}: {error}"

    def unreadable(epoch):
        return open("missing") if process else batches(epoch, own)

    def fatal(epoch):
        if epoch == 1 and process == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return batches(epoch)

    scores = iter([[3, 0, 9, 9], [1, 2, 1, 0]][process])  # alone, they would stop at different epochs
    early = {"validate": lambda _: next(scores), "patience": 1, "epochs": 4, "on_best": best.append}
    run("shares", seed=process, directory=f"shares-{process}", progress=True, **early)
    run("odd shares", lambda epoch: batches(epoch, slice(7 * process, 7 * process + 7)))
    run("fewer batches", batches(0, own)[process:])
    run("other shapes", batches(0, slice(8 - 2 * process)))
    run("no common rows", [(np.ones(2), np.ones(4))])
    run("other batches", batches(process), whole_batches=True)
    run("other options", validate=None if process else lambda _: 0)
    run("unreadable", unreadable)
    run("occupied", directory="shares-0")
    pathlib.Path(f"{process}.json").write_text(json.dumps(results | {"best": len(best)}))
    task(options, fatal)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    cloze.run = as_one_of_two
    sys.exit(main(["cloze", *sys.argv[1:]]))
