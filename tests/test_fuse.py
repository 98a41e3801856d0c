"""`fuse` changes no result and no derivative, and puts on the engine what it should."""

import functools
import gc
import re
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_scans
from flax import linen, nnx
from jax import lax
from support import assert_close, kernels_and_loops, noise

import seqjax
from seqjax.engine import default_platform

pytestmark = pytest.mark.usefixtures("on_cpu", "whatever_the_size")
T, B, H = 6, 3, 16
W, XS = jnp.asarray(noise(H, H) / 4), jnp.asarray(noise(T, B, H))
ZEROS = np.zeros((B, H), np.float32)
KEY = jax.random.key(0)


@pytest.fixture
def whatever_the_size(default_implementation, monkeypatch):
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "fused")


def rows_of(function, *args):
    """For each scan, its rows on the engine, or None."""
    lines = seqjax.fuse(function).explain(*args).splitlines()
    return [int(found[1]) if (found := re.search(r"steps of (\d+) rows?:", line)) else None for line in lines]


def with_gradient(function):
    def loss(*args):
        results = function(*args)
        floating = [a for a in jax.tree.leaves(results) if jnp.issubdtype(a.dtype, jnp.floating)]
        return sum((a * noise(*a.shape)).sum() for a in floating), results

    return jax.grad(loss, (0, 1), has_aux=True)


def tanh_step(w, h, x):
    h = jnp.tanh(h @ w + x)
    return h, h


def plain(w, xs):
    return lax.scan(functools.partial(tanh_step, w), jnp.zeros_like(xs[0]), xs)


def indexed(w, xs):
    def body(i, carry):
        h, _ = tanh_step(w, carry[0], xs[i])
        return h, carry[1].at[T - 1 - i].set(h)

    return lax.fori_loop(1, T, body, (ZEROS, jnp.ones_like(xs)))


def with_losses(w, xs):
    """A sum over rows, a mean by step, a maximum, and an output that mixes the rows."""

    def step(carry, x):
        h, total, peak = carry
        h, _ = tanh_step(w, h, x)
        return (h, total + jnp.mean((h - x) ** 2), jnp.maximum(peak, h.max())), (h.mean(), h - h.mean(0))

    return lax.scan(step, (ZEROS, 0.0, -1.0), xs, reverse=True)


def with_noise(w, xs):
    def step(carry, x):
        h, key, time = carry
        key, own = jax.random.split(key)
        kept = jax.random.bernoulli(own, 0.7, h.shape)
        bits = jax.random.bits(jax.random.fold_in(KEY, time), (B,))
        return (tanh_step(w, h * kept, x)[0], key, time + 2), (kept, bits % 1000)

    (h, key, time), ys = lax.scan(step, (ZEROS, KEY, 5), xs)
    return h, jax.random.key_data(key) % 1000, time, ys


def batch_norm(w, xs):
    return lax.scan(lambda h, x: tanh_step(w, (h - h.mean(0)) * lax.rsqrt(h.var(0) + 1), x), xs[0], xs)


def clipped(norm_of):
    @jax.custom_vjp
    def clip(h):
        return h

    clip.defvjp(lambda h: (h, None), lambda _, g: (g / (1 + norm_of(g)),))
    return clip


def clips_each_row(w, xs):
    clip = clipped(lambda g: jnp.abs(g).sum(-1, keepdims=True))
    return lax.scan(lambda h, x: tanh_step(w, clip(jax.nn.softplus(h)), x), ZEROS, xs)


def clips_the_batch(w, xs):
    clip = clipped(lambda g: jnp.abs(g).sum())
    return lax.scan(lambda h, x: tanh_step(w, clip(h), x), ZEROS, xs)


def clips_the_weights(w, xs):
    clip = clipped(lambda g: jnp.abs(g).sum())
    return lax.scan(lambda h, x: tanh_step(clip(w), h, x), ZEROS, xs)


def in_columns(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w @ h + x.T), h), ZEROS.T, xs)


def with_context(w, xs):
    def step(h, x):
        weights = jax.nn.softmax(jnp.einsum("sbh,bh->bs", xs, h))
        return tanh_step(w, h, x + jnp.einsum("bs,sbh->bh", weights, xs))

    return lax.scan(step, ZEROS, xs)


def solves(w, xs):
    def step(p, x):
        p = jnp.linalg.solve(p + jnp.outer(x, x), w[:2, :2] @ w[:2, :2].T) * 0.1 + jnp.eye(2)
        return p, jnp.linalg.cholesky(p @ p.T)

    return jax.vmap(lambda xs: lax.scan(step, jnp.eye(2), xs), 1)(xs[..., :2])


def with_empty_arrays(w, xs):
    step = lambda c, x: ((tanh_step(w, c[0], x + c[1] @ w[:0])[0], c[1] * 2), x[:, :0])  # noqa: E731
    return lax.scan(step, (ZEROS, ZEROS[:, :0]), xs)


def in_minibatches(w, xs):
    long = jnp.tile(xs, (3, 1, 1))
    return lax.scan(lambda w, scale: (w * 0.9, plain(w, long * scale)[0]), w, jnp.arange(4.0))


def with_rbg(w, xs):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), T)
    return lax.scan(
        lambda h, now: tanh_step(w, h, now[0] * jax.random.normal(now[1], (B, 1))), ZEROS, (xs, keys)
    )


def decays_the_weights(w, xs):
    decayed = jax.custom_vjp(lambda w: w)
    decayed.defvjp(lambda w: (w, w), lambda w, g: (g + 0.1 * w,))
    return lax.scan(lambda h, x: tanh_step(decayed(w), h, x), ZEROS, xs)


def calls_back(w, xs):
    centred = lambda x: jax.pure_callback(lambda x: x - x.mean(), x, lax.stop_gradient(x))  # noqa: E731
    return lax.scan(lambda h, x: tanh_step(w, h, centred(x)), ZEROS, xs)


def ensemble(w, xs):
    return jax.vmap(plain, (0, None))(jnp.stack([w, w.T]), xs)


CASES = {
    plain: [B],
    indexed: [B],
    with_losses: [B],
    with_noise: [B],
    batch_norm: [1],
    clips_each_row: [B],
    clips_the_batch: [1],
    clips_the_weights: [None],
    in_columns: [B],
    with_context: [B],
    solves: [B],
    with_empty_arrays: [B],
    in_minibatches: [None, B],
    with_rbg: [None],
    decays_the_weights: [None],
    calls_back: [None],
    ensemble: [2 * B],
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_values_gradients_and_rows(function):
    assert rows_of(function, W, XS) == CASES[function]
    got = jax.jit(with_gradient(seqjax.fuse(function)))(W, XS)
    assert_close(got, jax.jit(with_gradient(function))(W, XS), 1e-4)


@pytest.mark.parametrize("function", [plain, indexed, with_losses, ensemble], ids=lambda f: f.__name__)
def test_a_gradient_inside(function):
    step = with_gradient(function)
    assert None not in rows_of(step, W, XS)
    assert_close(jax.jit(seqjax.fuse(step))(W, XS), jax.jit(step)(W, XS), 1e-4)


@pytest.mark.parametrize("first", [0, 6])
@pytest.mark.long
def test_random_scans(first):
    assert {"rows", "whole"} <= {random_scans.check(seed) for seed in range(first, first + 6)}


def test_a_gradient_inside_saves_no_more_than_one_outside():
    model, x = linen.RNN(linen.LSTMCell(32)), noise(8, 200, 32)
    parameters = jax.eval_shape(model.init, KEY, x)
    inside, outside = (
        jax.jit(step).lower(parameters, x).compile().memory_analysis().temp_size_in_bytes
        for step in (seqjax.fuse(with_gradient(model.apply)), with_gradient(seqjax.fuse(model.apply)))
    )
    assert inside < 1.1 * outside


def sharded(function):
    mesh = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3])
    rows = jax.P(None, "rows")
    return jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), rows), out_specs=(jax.P("rows"), rows))


AROUND = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda w, xs: lax.cond(w[0, 0] > 9, lambda w, xs: (xs[0], xs), f, w, xs),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", AROUND)
def test_it_reaches_scans_inside(name):
    function = AROUND[name](plain)
    kernels, loops = kernels_and_loops(with_gradient(seqjax.fuse(function)), W, XS)
    assert len(kernels) >= 2 and not loops
    assert_close(jax.jit(with_gradient(seqjax.fuse(function)))(W, XS), with_gradient(plain)(W, XS), 1e-4)


def test_a_gradient_inside_sums_over_devices_once():
    step, xs = with_gradient(sharded(plain)), noise(T, 2 * B, H)
    assert rows_of(step, W, xs) == [2, 2]
    assert_close(jax.jit(seqjax.fuse(step))(W, xs), with_gradient(plain)(W, xs), 1e-4)


def test_it_composes_with_vmap_and_higher_derivatives():
    def transformed(function):
        loss = lambda w, xs: function(w, xs)[1].sum() ** 2  # noqa: E731
        return jax.jit(jax.vmap(lambda xs: jax.jvp(lambda w: jax.grad(loss)(w, xs), (W,), (W.T,)), 1))(XS)

    assert_close(transformed(seqjax.fuse(plain)), transformed(plain), 1e-4)


def test_a_scan_that_stays_is_left_exactly_as_it_was(monkeypatch):
    def prints(w, xs):
        return lax.scan(lambda h, x: (jax.debug.callback(lambda: None), tanh_step(w, h, x))[1], ZEROS, xs)

    def searches(w, xs):
        halve = lambda h: lax.while_loop(lambda h: h.max() > 0.5, lambda h: h / 2, h)  # noqa: E731
        return lax.scan(lambda h, x: tanh_step(w, halve(h), x), ZEROS, xs)

    def learns(w, xs):
        return lax.scan(lambda w, _: (jnp.tanh(w @ w), None), jnp.tile(w, (32, 32)), length=8)

    monkeypatch.delenv("SEQJAX_IMPLEMENTATION")
    for function, why in [(prints, "side effects"), (searches, "halve = lambda"), (learns, "slower")]:
        assert re.match(rf"scan: test_fuse.py:\d+ .*{why}", seqjax.fuse(function).explain(W, XS))
        lowered = (
            jax.jit(lambda w, xs, f=f: f(w, xs)).lower(W, XS) for f in (function, seqjax.fuse(function))
        )
        assert (
            len(
                {
                    re.sub(r'(backend_config = |constant dense<)"?\d{9,}', "", each.as_text())
                    for each in lowered
                }
            )
            == 1
        )


def test_the_side_effects_of_a_backward_rule_are_kept():
    seen, watched = [], jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g.sum()), g)[1:])
    function = lambda w, xs: lax.scan(lambda h, x: tanh_step(w, watched(h), x), xs[0], xs)  # noqa: E731
    jax.block_until_ready(with_gradient(seqjax.fuse(function))(W, XS))
    jax.effects_barrier()
    assert len(seen) == T


def test_a_scan_in_constant_memory_stays_so():
    def noisy(h, key):
        return jnp.tanh(h @ W + jax.random.normal(key, h.shape)), None

    loops = [
        lambda h: lax.scan(noisy, h, jax.random.split(KEY, 5000)),
        lambda h: lax.fori_loop(0, 10**5, lambda i, h: jnp.tanh(h @ W + i), h),
        lambda h: lax.scan(lambda h, _: (jnp.tanh(h @ W), h.std()), h, length=5000),
    ]
    for loop in loops:
        assert "MB that the scan does not" in seqjax.fuse(loop).explain(jnp.zeros((1000, H)))


def test_a_checkpointed_body_saves_only_its_carry():
    def function(w, xs):
        return lax.scan(jax.checkpoint(lambda h, x: (jnp.tanh(jnp.tanh((h + x) @ w) @ w.T), None)), xs[0], xs)

    compiled = jax.jit(with_gradient(seqjax.fuse(function))).lower(noise(H, 512), noise(500, 8, H)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500 * 8 * 512 * 4 / 2


def test_a_rare_heavy_branch_stays_rare(monkeypatch):
    def function(heavy):
        step = lambda h, t: (lax.cond(t % 50 == 0, heavy, lambda h: h, h * 0.9 + t), None)  # noqa: E731
        return lax.scan(step, ZEROS, jnp.arange(100))

    monkeypatch.delenv("SEQJAX_IMPLEMENTATION")
    for heavy in (lambda h: jnp.tanh(h @ W) @ W), (lambda h: h / jnp.linalg.svdvals(h)[0]):
        assert "of a `cond`" in seqjax.fuse(function).explain(heavy)


def test_no_tracer_escapes():
    class Model(linen.Module):
        @seqjax.fuse
        @linen.compact
        def __call__(self, x):
            return linen.RNN(linen.GRUCell(2))(x)

    parameters = Model().init(KEY, XS)
    assert not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(parameters))
    assert Model().apply(parameters, XS).shape == (T, B, 2)
    with jax.checking_leaks():
        assert seqjax.fuse(jnp.sin)(0.0) == 0
    with pytest.raises(TypeError, match="got them in a SimpleNamespace"):
        seqjax.fuse(lambda x: types.SimpleNamespace(y=jnp.sin(x)))(XS)


def test_modules_in_a_partial_and_in_a_cycle_beside_a_plain_dict():
    def step(dropout, log):
        log["count"] = 1
        return dropout(XS)

    dropout, log = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), {}
    dropout.itself = nnx.data(dropout)
    fused = seqjax.fuse(functools.partial(step, dropout))
    assert (fused(log) != fused(log=log)).any() and log == {"count": 1}


def test_explain_names_the_line_the_rows_and_the_reason():
    assert re.fullmatch(
        r"fused: test_fuse.py:\d+ \(`return lax.scan\(functools.*`\), "
        r"6 steps of 3 rows: the cpu kernel serves this step",
        seqjax.fuse(plain).explain(W, XS),
    )
    assert seqjax.fuse(jnp.sin).explain(XS) == "The function runs no `lax.scan`."
    with pytest.raises(TypeError, match=r"fuse takes a function, got a tuple\. Write"):
        seqjax.fuse((1, 2))


def test_static_and_keyword_arguments_pytrees_and_methods():
    class Model:
        @seqjax.fuse
        def run(self, parameters, *, name, steps):
            """The docstring."""
            return {name: plain(parameters["w"], XS[:steps])[0], "steps": steps, "none": None, "label": name}

    got = Model().run({"w": W}, name="h", steps=5)
    assert Model.run.__doc__ == "The docstring."
    assert (got["steps"], got["none"], got["label"]) == (5, None, "h") and type(got["steps"]) is int
    assert_close(got["h"], plain(W, XS[:5])[0])


def test_eager_calls_compile_once_read_no_stale_value_and_keep_no_weights():
    settings = {}

    @seqjax.fuse
    def run(xs):
        w = settings["w"]
        return lax.scan(lambda h, x: tanh_step(w, h * settings["rate"], x), ZEROS, xs)

    compilations = []
    listener = lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    for rate in 0.3, 0.7:
        settings.update(rate=rate, w=W * rate)
        compilations.clear()
        got, count = run(XS), sum(compilations)
        assert_close(got, plain(W * rate * rate, XS))
    jax.monitoring.unregister_event_duration_listener(listener)
    weights = weakref.ref(settings.pop("w"))
    gc.collect()
    assert count == 0 and weights() is None


class Tagger(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.rnn, self.norm = nnx.RNN(nnx.GRUCell(H, H, rngs=rngs)), nnx.BatchNorm(H, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        ys = self.norm(self.dropout(self.rnn(x, seq_lengths=jnp.arange(T) % 3 + 2)))
        self.last = nnx.data(nnx.Variable(ys[0, 0]))
        return ys


def train_step(model, x):
    loss, gradient = nnx.value_and_grad(lambda model: model(x)[:, 0].std())(model)
    nnx.update(model, jax.tree.map(lambda p, g: p - g, nnx.state(model, nnx.Param), gradient))
    return loss


def test_nnx_state_is_updated_around_jit_and_inside_it():
    def outcome(step):
        model, x = Tagger(), jnp.tile(XS, (1, 2, 1))
        if hasattr(step, "explain"):
            assert step.explain(model, x).startswith("fused: test_fuse.py")
        loss = step(model, x)
        return loss, nnx.state(model, nnx.Not(nnx.RngKey))

    want = outcome(nnx.jit(train_step))
    for step in seqjax.fuse(nnx.jit(train_step)), nnx.jit(seqjax.fuse(train_step)):
        assert_close(outcome(step), want, 1e-3)


def test_a_module_is_a_function_and_may_belong_to_an_outer_trace():
    model, x = nnx.RNN(nnx.SimpleCell(H, H, rngs=nnx.Rngs(0))), XS.swapaxes(0, 1)
    want = model(x, initial_carry=ZEROS)
    assert_close(jax.jit(lambda x: seqjax.fuse(model.__call__)(x, initial_carry=ZEROS))(x), want)
    assert_close(seqjax.fuse(model)(x, initial_carry=ZEROS), want)


@pytest.mark.parametrize("time_major", [False, True])
def test_no_array_is_transposed_for_the_kernel(time_major):
    x = noise(40, 8, H)
    flax = linen.RNN(linen.GRUCell(H), time_major=time_major)
    parameters = jax.eval_shape(flax.init, KEY, x)
    ours = lambda w, x: seqjax.scan(  # noqa: E731
        functools.partial(tanh_step, w), jnp.zeros((x.shape[time_major], H)), x, time_major=time_major
    )
    for function, weights in (seqjax.fuse(flax.apply), parameters), (ours, W):
        text = jax.jit(with_gradient(function)).lower(weights, x).compile().as_text()
        assert text.count('custom_call_target="seqjax_') == 2
        assert not re.search(r"\[(40,8|8,40)[,1]*,16\]\S* (copy|transpose)\(", text)


def test_an_accelerator_gets_the_portable_loop(monkeypatch):
    assert default_platform() == "cpu"
    monkeypatch.delenv("SEQJAX_IMPLEMENTATION")
    for module in "seqjax.engine.backends.choice", "seqjax.fusion.api":
        monkeypatch.setattr(f"{module}.default_platform", lambda: "tpu")
    step = with_gradient(with_losses)
    for function in seqjax.fuse(step), with_gradient(seqjax.fuse(with_losses)):
        assert not kernels_and_loops(function, W, XS)[0]
        assert_close(jax.jit(function)(W, XS), step(W, XS), 1e-4)
        jax.jit(function).trace(W, XS).lower(lowering_platforms=("tpu",))
    assert [line[:4] for line in seqjax.fuse(step).explain(W, XS).splitlines()] == ["xla:"] * 2


def test_arrays_on_a_mesh_that_xla_divides_are_left_to_it():
    mesh = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3])
    xs = jax.device_put(XS, jax.NamedSharding(mesh, jax.P(None, "rows")))
    assert "shard_map" in seqjax.fuse(jax.jit(plain)).explain(W, xs)
    assert_close(jax.jit(seqjax.fuse(plain))(W, xs), plain(W, XS))
