"""The bare recurrences of matrix states: "parallel" beside jax-linear-attention's chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from benchmarks.steps import OURS, ways
from benchmarks.steps.matrix_states import SHAPES
from seqjax import Coefficients


class Rule(seqjax.MatrixCell):
    """Reads the operands of jax-linear-attention's operator, by their names there."""

    def coefficients(self, x):
        q, k, v = x["q"], x["k"], x["v"]
        if "w" in x:
            return Coefficients(q, k, v, x["w"], b=x["a"], a=x["b"])
        log_decay = x["g"].reshape(len(k), -1)
        if "beta" not in x:
            return Coefficients(q, k, v, log_decay)
        beta = x["beta"][:, None]
        return Coefficients(q, k, beta * v, log_decay, b=-beta * jnp.exp(log_decay) * k)


RULES = {  # each with the name of its operator
    "one decay a head": "simple_gla",
    "a decay for each key": "gla",
    "gated delta rule": "gated_deltanet",
    "RWKV-7": "rwkv7",
}


def operands(kind, shape):
    rng = np.random.default_rng(0)
    q, k, v, removed = rng.standard_normal((4, *shape), np.float32)
    k, removed = (a / np.linalg.norm(a, axis=-1, keepdims=True) for a in (k, removed))
    log_decay, rate = -0.1 * rng.random(shape, np.float32), rng.random(shape, np.float32)
    gates = {
        "simple_gla": {"g": log_decay[..., 0]},
        "gla": {"g": log_decay},
        "gated_deltanet": {"g": log_decay[..., 0], "beta": rate[..., 0]},
        "rwkv7": {"w": log_decay, "a": -removed, "b": rate * removed},
    }
    return {"q": q, "k": k, "v": v} | gates[kind]


def ours(xs):
    return seqjax.scan(Rule(), None, xs, batch_ndim=1, implementation="parallel")[1]


def theirs(kind, chunk, xs):
    from jla.ops import linear_attention

    return linear_attention(kind, impl="chunked", chunk_size=chunk, scale=1.0, **xs)[0]


def way(apply, xs, training):
    def with_gradients(xs, cotangent):
        ys, pull_back = jax.vjp(apply, xs)
        return ys, pull_back(cotangent)

    cotangent = np.random.default_rng(1).standard_normal(xs["v"].shape, np.float32)
    return ways.jax_way(with_gradients, (xs, cotangent)) if training else ways.jax_way(apply, (xs,))


def measure(rule, chunks):
    """A row for each shape."""
    kind = RULES[rule]
    applies = {OURS: ours} | {f"jla: {chunk}": functools.partial(theirs, kind, chunk) for chunk in chunks}

    def builders(xs, training):
        return {name: functools.partial(way, apply, xs, training) for name, apply in applies.items()}

    return [ways.race(str(shape), functools.partial(builders, operands(kind, shape))) for shape in SHAPES]
