"""The cells and options that `benchmarks.options` times, each through seqjax and through `jax.lax.scan`."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from benchmarks.cases import DENSE_SHAPES, Case, Problem
from benchmarks.contenders.job import jax_job
from seqjax.sequence.axes import layout_for
from seqjax.sequence.noise import with_noise
from seqjax.sequence.records import Batch, Direction

RATE, WINDOW = 0.25, 20


def lstm(**options):
    return functools.partial(seqjax.LSTMCell.init, **options)


def projected(key, inputs, hidden):
    return seqjax.LSTMCell.init(key, inputs, hidden, projection_size=hidden // 2)


def learned(key, inputs, hidden):
    cell = seqjax.LSTMCell.init(key, inputs, hidden)
    return seqjax.LearnedCarry(cell, cell.initial_carry(jnp.zeros(inputs)))


class Option(NamedTuple):
    init: Callable = seqjax.LSTMCell.init
    stack: dict | None = None  # options of `seqjax.stack`
    noise: str | None = None  # a field of `seqjax.Noise`, or "dropout" for that between layers
    shares: tuple = (1,)  # each layer's width, as a share of the case's
    shapes: tuple = (DENSE_SHAPES[1], DENSE_SHAPES[3])  # (batch, steps, *space, inputs, hidden)


OPTIONS = {
    "projection": Option(projected),
    "layer-norm-lstm": Option(lstm(layer_norm=True)),
    "coupled": Option(lstm(coupled=True)),
    "clip": Option(lstm(clip=1.0)),
    "activations": Option(lstm(gate_activation="hard_sigmoid", activation="softsign")),
    "layer-norm-gru": Option(functools.partial(seqjax.GRUCell.init, layer_norm=True)),
    "mgu": Option(seqjax.MGUCell.init),
    "conv-lstm": Option(seqjax.ConvLSTMCell.init, shapes=((4, 10, 16, 16, 4, 8), (4, 10, 32, 32, 16, 32))),
    "min-gru": Option(seqjax.MinGRUCell.init),
    "min-lstm": Option(seqjax.MinLSTMCell.init),
    "lru": Option(seqjax.LRUCell.init),
    "learned-carry": Option(learned),
    "residual": Option(stack={"residual": True}, shares=(1, 1)),
    "widths": Option(shares=(1, 0.5)),
    "dropout": Option(noise="dropout", shares=(1, 1)),
    "input-dropout": Option(noise="input_dropout"),
    "recurrent-dropout": Option(noise="recurrent_dropout"),
    "zoneout": Option(noise="zoneout"),
    "drop-connect": Option(noise="drop_connect"),
    "return-states": Option(stack={"return_states": True}),
    "truncate": Option(stack={"truncate": WINDOW}),
    "remat": Option(stack={"remat": True}),
    "parallel-min-gru": Option(seqjax.MinGRUCell.init, stack={"implementation": "parallel"}),
}


def make_problem(name, shape):
    """Its `cells` are by layer alone."""
    rng, (*leading, width, hidden), cells = np.random.default_rng(0), shape, []
    x = rng.standard_normal((*leading, width), np.float32)
    for share in OPTIONS[name].shares:
        init = functools.partial(OPTIONS[name].init, jax.random.key(0), width, int(share * hidden))
        draw = lambda a: (rng.uniform(-1, 1, a.shape) / hidden**0.5).astype(np.float32)  # noqa: E731
        cells.append(jax.tree.map(draw, jax.eval_shape(init)))
        width = getattr(cells[-1], "output_size", int(share * hidden))
    case = Case(name, *shape[:2], *shape[-2:])
    return Problem(case, cells, x, rng.standard_normal((*leading, width), np.float32))


def fresh_key():
    """A key that the compiler cannot fold into the masks, so that every call draws them."""
    return jax.random.wrap_key_data(jax.lax.optimization_barrier(jnp.zeros(2, jnp.uint32)))


def stack_options(option, time_major):
    options = dict(option.stack or {})
    if option.noise == "dropout":
        batch_first = (lambda a: a.swapaxes(0, 1)) if time_major else (lambda a: a)
        kept = lambda xs: jax.random.bernoulli(fresh_key(), 1 - RATE, batch_first(xs).shape)  # noqa: E731
        options["between"] = lambda xs: jnp.where(batch_first(kept(xs)), xs / (1 - RATE), 0)
    elif option.noise:
        options["noise"] = seqjax.Noise(fresh_key(), **{option.noise: RATE})
    return options


def through_seqjax(option, cells, xs):
    _, ys, *states = seqjax.stack(cells, None, xs, **stack_options(option, time_major=False))
    return ys + states[0][0].c if states else ys


def through_lax_scan(option, cells, xs):
    options = stack_options(option, time_major=True)
    for index, cell in enumerate(cells):
        ys = one_layer(cell, options["between"](xs) if index and "between" in options else xs, **options)
        xs = xs + ys if options.get("residual") and xs.shape == ys.shape else ys
    return xs


def one_layer(cell, xs, noise=None, return_states=False, truncate=None, remat=False, **_):
    """Time-major, over the batched cell. It gets seqjax's masks, drawn as cheaply."""
    start, context = cell.initial_carry(xs[0]), None
    times = jnp.arange(len(xs))
    if noise is not None:
        layout, key = layout_for(cell, xs, {"time_major": True}), jax.random.fold_in(noise.key, 0)
        (noisy,), (xs, context, _) = with_noise(noise, key, [Direction(cell, None)], Batch(xs, None, layout))
        cell = noisy.step

    def step(carry, now):
        x, t = now
        if truncate:
            carry = jax.tree.map(lambda a: jnp.where(t % truncate == 0, jax.lax.stop_gradient(a), a), carry)
        carry, y = cell(carry, x) if context is None else cell(carry, x, context)
        return carry, y + carry.c if return_states else y

    if not remat:
        return jax.lax.scan(step, start, (xs, times))[1]
    size = min((n for n in range(1, len(xs)) if len(xs) % n == 0), key=lambda n: abs(n - math.sqrt(len(xs))))
    chunks = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), (xs, times))
    _, ys = jax.lax.scan(jax.checkpoint(functools.partial(jax.lax.scan, step)), start, chunks)
    return jax.lax.collapse(ys, 0, 2)


def jobs(problem, training):
    ours, plain = (
        functools.partial(f, OPTIONS[problem.case.cell]) for f in (through_seqjax, through_lax_scan)
    )
    return {
        "seqjax": jax_job(ours, problem.cells, problem, training),
        "lax.scan": jax_job(plain, problem.cells, problem, training, time_major=True),
    }
