"""The suite "matrix_states": linear attention, beside `lax.scan`, chunked code and onnxruntime."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid, softplus

from benchmarks.literature import layer_norm, unit
from benchmarks.steps import scans, ways
from seqjax.engine.backends.cpu.host import thread_count

SHAPES = [(16, 256, 4, 32), (4, 512, 4, 64), (1, 1024, 4, 128)]  # batch, time, heads, head size
CHUNKS = (16, 32, 64)
SIZE_NAMES = {"gla": "KV", "mamba2": "PN"}  # the others have K alone
ONNX_RULES = {"gla": "gated", "simple_gla": "gated", "deltanet": "delta", "gated_deltanet": "gated_delta"}


class Attention(NamedTuple):
    """A step's equations as the peers take them: an operator's operands, and what follows the operator."""

    kind: str
    q: jax.Array  # [batch, time, heads, size], as are k and v
    k: jax.Array
    v: jax.Array
    options: dict  # gates, under jax-linear-attention's names
    scale: float = 1.0
    finish: Callable = lambda o: o


def gla(xs):
    q, k, v, g = xs
    return Attention("gla", q, k, v, {"g": log_sigmoid(g) / 16}, q.shape[-1] ** -0.5)


def deltanet(xs):
    q, k, v, beta = xs
    return Attention("deltanet", unit(q), unit(k), v, {"beta": sigmoid(beta)})


def gated_deltanet(p, xs):
    q, k, v, beta, a = xs
    g = -jnp.exp(p["A_log"]) * softplus(a + p["dt_bias"])
    return Attention("gated_deltanet", unit(q), unit(k), v, {"g": g, "beta": sigmoid(beta)})


def mamba2(p, xs):
    u, dt, b, c = xs
    dt = softplus(dt + p["dt_bias"])
    q, k = (jnp.broadcast_to(a[:, :, None], (*dt.shape, a.shape[-1])) for a in (c, b))
    gates = {"g": -dt * jnp.exp(p["A_log"])}
    return Attention("simple_gla", q, k, dt[..., None] * u, gates, finish=lambda o: o + p["D"][:, None] * u)


def mlstm(xs):
    q, k, v, i, f = xs
    return Attention("mlstm", q, k, v, {"g": log_sigmoid(f), "i": i, "eps": 0.0}, q.shape[-1] ** -0.5)


def rwkv7(p, xs):
    r, w, k, v, a = xs
    a = sigmoid(a)
    kk, k = unit(k * p["k_k"]), k * (1 + (a - 1) * p["k_a"])
    bonus = (r * k * p["r_k"]).sum(-1, keepdims=True) * v
    gates = {"w": -np.exp(-0.5) * sigmoid(w), "a": -kk, "b": kk * a}
    return Attention("rwkv7", r, k, v, gates, finish=lambda o: layer_norm(o, 64e-5) + bonus)


FORMS = {form.__name__: form for form in (gla, deltanet, gated_deltanet, mamba2, mlstm, rwkv7)}


def chunked(form, chunk, step, carry, xs, context):
    """jax-linear-attention, from the zero state that `carry` holds too."""
    from jla.ops import linear_attention

    kind, q, k, v, options, scale, finish = form(*step.args, xs)
    outputs, _ = linear_attention(kind, q, k, v, impl="chunked", chunk_size=chunk, scale=scale, **options)
    return finish(outputs)


def onnxruntime_way(attention):
    """Only the operator is timed: the gates and norms around it are a gift."""
    import onnxruntime
    from onnx import TensorProto, helper

    batch, time, heads, _ = attention.v.shape
    operands = {"q": attention.q, "k": attention.k, "v": attention.v} | attention.options
    feed = {name: np.array(a).reshape(batch, time, -1) for name, a in operands.items()}
    node = helper.make_node(
        "LinearAttention",
        [name if name in feed else "" for name in ("q", "k", "v", "state", "g", "beta")],
        ["outputs", "final"],
        domain="com.microsoft",
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule=ONNX_RULES[attention.kind],
        scale=attention.scale,
    )
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape) for name, a in feed.items()]
    outputs = [helper.make_tensor_value_info("outputs", TensorProto.FLOAT, None)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, outputs), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()  # its default counts physical cores alone
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run():
        return session.run(None, feed)[0]

    return ways.Way(run, [np.asarray(attention.finish(run().reshape(attention.v.shape)))])


def cases():
    return {f"{name} {shape}": (name, *shape) for name in FORMS for shape in SHAPES}


def prepare(name, batch, time, heads, size):
    """The case's `builders_of`, for `ways.race`."""
    problem = scans.make_problem(name, batch, time, H=heads, **dict.fromkeys(SIZE_NAMES.get(name, "K"), size))
    form = FORMS[name]
    has_onnxruntime = importlib.util.find_spec("onnxruntime") and os.environ.get("SEQJAX_ISA") != "avx2"

    def builders_of(training):
        found = scans.builders(problem, training)
        for chunk in CHUNKS if importlib.util.find_spec("jla") else ():
            found[f"jax-linear-attention: chunks of {chunk}"] = functools.partial(
                scans.way_of, functools.partial(chunked, form, chunk), problem, training
            )
        if has_onnxruntime and not training and form not in (mlstm, rwkv7):
            found["onnxruntime"] = lambda: onnxruntime_way(form(*problem.step.args, problem.xs))
        return found

    return builders_of
