"""`resets`, `start`, rollouts by `model.step`, and scans without inputs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import add, assert_close, kernels_and_loops, make_cell, noise

import seqjax
from seqjax.sequence.layout import find_layout

XS = jnp.array([1.0, 2, 3, 4])
RESETS = np.array([[1, 0, 0, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1]], bool)


class Sum(seqjax.LinearCell):
    def coefficients(self, x):
        return 1.0, x


class Gained:
    """It takes a context, and its initial carry depends on its first input."""

    def initial_carry(self, x):
        return 2 * x

    def __call__(self, h, x, gain):
        return add(h, gain * x)


@pytest.mark.parametrize("implementation", ["scan", "xla", None, "parallel"])
@pytest.mark.parametrize("reverse", [False, True])
def test_every_mask_and_every_pattern_of_resets(reverse, implementation):
    pairs = np.array(list(itertools.product([False, True], repeat=8))).reshape(-1, 2, 4)
    masks, resets, xs = pairs[:, 0], pairs[:, 1], np.array([1.0, 2, 4, 8], np.float32)
    finals, outputs = np.full(len(pairs), 16.0), np.zeros(masks.shape)
    for row in range(len(pairs)):
        last = None if reverse else -1
        for t in np.flatnonzero(masks[row])[:: -1 if reverse else 1]:
            if last is not None and resets[row, min(t, last) + 1 : max(t, last) + 1].any():
                finals[row] = 32
            finals[row] += xs[t]
            outputs[row, t], last = finals[row], t
    options = {"mask": masks, "resets": resets, "reverse": reverse, "implementation": implementation}
    got = seqjax.scan(Sum(), jnp.full(len(pairs), 16.0), np.tile(xs, (len(pairs), 1)), start=32, **options)
    assert_close(got, (finals, outputs), 0)


@pytest.mark.parametrize(
    ("carry", "options", "ys"),
    [
        (10.0, {"resets": [1, 0, 1, 0], "start": 100}, [101, 103, 103, 107]),
        (10.0, {"resets": [1, 0, 1, 0], "start": 100, "reverse": True}, [103, 102, 17, 14]),
        (10.0, {"segment_ids": [0, 0, 1, 1], "start": 100}, [11, 13, 103, 107]),
        (None, {"segment_ids": [0, 0, 1, 1], "start": 100.0}, [101, 103, 103, 107]),
        (0.0, {"resets": [0, 0, 1, 0]}, [1, 3, 3, 7]),
    ],
)
def test_sums(carry, options, ys):
    assert seqjax.scan(add, carry, XS, **options)[1].tolist() == ys


@pytest.mark.parametrize("implementation", ["scan", None, "parallel"])
@pytest.mark.parametrize("shape", [(2,), (3, 1), (3, 2)])
def test_start_broadcasts_against_the_carry_and_has_a_gradient(shape, implementation):
    def by_scan(start):
        return seqjax.scan(Sum(), None, xs, resets=RESETS, start=start, implementation=implementation)[1]

    def by_hand(start):
        h, ys = start, []
        for t in range(5):
            h = jnp.where(RESETS[:, t, None], start, h) + xs[:, t]
            ys.append(h)
        return jnp.stack(ys, 1)

    def with_gradient(f):
        return jax.jit(jax.value_and_grad(lambda start: jnp.sin(f(start)).sum()))(noise(*shape))

    xs = noise(3, 5, 2)
    assert_close(with_gradient(by_scan), with_gradient(by_hand))


def test_start_is_by_layer_and_direction_or_one_for_all():
    def run(start):
        layers, carry = [(add, add), add], [(0.0, 0.0), 0.0]
        return seqjax.stack(layers, carry, XS[:2], resets=[0, 1], start=start, merge="sum")[1].tolist()

    assert run(((10, 20), 100)) == [1 + 21, 100 + 12 + 2]
    assert run(10) == [1 + 11, 10 + 12 + 2]


def test_a_plain_function_is_asked_for_start_unless_its_carry_is_known_to_be_zero():
    def run(carry):
        return seqjax.scan(add, carry, jnp.ones((2, 2)), segment_ids=[[0, 1]] * 2)[1]

    assert jax.jit(lambda: run(jnp.zeros(2)))().tolist() == [[1, 1]] * 2
    for call in (
        lambda: run(jnp.ones(2)),
        jax.jit(lambda: run(jnp.ones(2))),
        lambda: jax.jit(run)(np.zeros(2)),
    ):
        with pytest.raises(ValueError, match="Pass that state as `start=`"):
            call()


def test_a_kalman_filter_restarts_from_its_prior():
    def kalman(state, x):
        mean, variance = state
        gain = variance / (variance + 1)
        mean += gain * (x - mean)
        return (mean, (1 - gain) * variance), mean

    prior = 0.0, 1.0
    assert_close(
        seqjax.scan(kalman, prior, XS, resets=[0, 0, 1, 0], start=prior)[1], np.r_[0.5, 1, 1.5, 7 / 3]
    )


def test_a_key_runs_on_through_a_start_that_holds_one():
    def draw(carry, _):
        key, now = jax.random.split(carry["key"])
        return {"key": key, "count": carry["count"] + 1}, (jax.random.normal(now), carry["count"])

    first = {"key": jax.random.key(0), "count": 5}
    _, (draws, counts) = seqjax.scan(draw, first, length=4, resets=[0, 0, 1, 1], start=first)
    assert len(set(draws.tolist())) == 4 and counts.tolist() == [5, 6, 5, 5]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: seqjax.nn.LSTM(2, 2, num_layers=2, residual=True, learn_carry=True, rngs=nnx.Rngs(0)), {}),
        (lambda: seqjax.nn.GRU(2, 3, rngs=nnx.Rngs(0)), {"start": (noise(3, 3),)}),
        (lambda: seqjax.nn.Recurrent(nnx.LSTMCell(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))), {}),
        (lambda: seqjax.nn.Recurrent([Gained(), Gained()]), {"context": noise(3, 2)}),
    ],
    ids=["stack", "start", "flax", "context"],
)
def test_a_rollout_by_step_equals_one_pass(build, options):
    model, xs = build(), noise(3, 5, 2)
    nnx.update(model, jax.tree.map(lambda a: a + 0.25, nnx.state(model, nnx.Param)))

    def step(carry, now):
        return model.step(carry, now[0], reset=now[1], **options)

    first = model.initial_carry(xs[:, 0], context=options.get("context"))
    carry, ys = jax.lax.scan(step, first, (xs.swapaxes(0, 1), RESETS.T))
    given = first if "start" in options else None
    want = model(xs, resets=RESETS, initial_carry=given, return_carry=True, **options)
    assert_close((carry, ys.swapaxes(0, 1)), want)


def test_one_reset_stands_for_all_rows():
    model, x = seqjax.nn.Recurrent(make_cell("gru", 2, 3)), noise(4, 2)
    assert_close(model.step((jnp.ones((4, 3)),), x, reset=True), model.step(None, x))


def test_a_stream_takes_resets_and_refuses_ids():
    model = seqjax.nn.Recurrent(Sum())
    carry, _ = model.stream(None, XS[:2], resets=[1, 0])
    assert model.stream(carry, XS[2:], resets=[1, 0])[1].tolist() == [3, 7]
    for each in (model, seqjax.nn.WindowNetwork(1, 2, past=1, rngs=nnx.Rngs(0))):
        with pytest.raises(ValueError, match="Pass `resets=`"):
            each.stream(None, XS[:, None], segment_ids=[0, 0, 1, 1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: seqjax.nn.GRU(2, 3, bidirectional=True, rngs=nnx.Rngs(0)),
        lambda: seqjax.nn.WindowNetwork(2, 3, past=1, future=1, rngs=nnx.Rngs(0)),
        lambda: seqjax.interop.Converted([make_cell("gru", 2, 3)], reverse=True),
    ],
    ids=["bidirectional", "window", "reversed"],
)
def test_resets_mark_the_boundaries_that_ids_do(build):
    model, xs = build(), noise(3, 5, 2)
    assert_close(model(xs, resets=RESETS), model(xs, segment_ids=RESETS.cumsum(1)))


def test_so_they_do_for_a_crf():
    transitions = seqjax.heads.Transitions(noise(2), noise(2, 2), noise(2, seed=1))
    marginals = functools.partial(seqjax.heads.crf_marginals, noise(3, 5, 2), transitions, lengths=[5, 3, 4])
    assert_close(marginals(resets=RESETS), marginals(segment_ids=RESETS.cumsum(1)))


@pytest.mark.usefixtures("on_cpu")
def test_a_start_for_each_row_and_a_scan_without_inputs_on_an_explicit_mesh():
    def run(carry, start, resets):
        options = {"length": 5, "resets": resets, "start": start, "truncate": 2, "remat": 2}
        return seqjax.scan(lambda h, _: (jnp.tanh(2 * h), h), carry, **options)

    args = noise(2, 3), noise(2, 3, seed=1), RESETS[:2]
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        sharded = jax.jit(run)(*jax.device_put(args, jax.P("rows")))
    assert_close(sharded, run(*args))


@pytest.mark.usefixtures("on_cpu")
def test_a_bidirectional_layer_is_one_kernel_call_with_every_wrapper():
    options = {"resets": RESETS, "start": 0.5, "truncate": 2, "return_states": True}

    def run(cells, **more):
        return seqjax.bidirectional(*cells, None, noise(3, 5, 2), lengths=[5, 3, 0], **options, **more)

    def gradient(cells, **more):
        return jax.grad(lambda cells: sum(jnp.sin(a).sum() for a in jax.tree.leaves(run(cells, **more))))(
            cells
        )

    cells = [make_cell("lstm", 2, 3, seed) for seed in (0, 1)]
    counts = [kernels_and_loops(f, cells) for f in (run, gradient)]
    assert [(len(kernels), loops) for kernels, loops in counts] == [(1, 0), (2, 0)]
    both = jax.jit(lambda name: (run(cells, **dict(name)), gradient(cells, **dict(name))), static_argnums=0)
    assert_close(both(()), both((("implementation", "scan"),)))


@pytest.mark.parametrize(
    ("shape", "options", "outputs"),
    [
        ((), {}, (3,)),
        ((2,), {}, (3, 2)),
        ((4, 2), {}, (4, 3, 2)),
        ((4,), {"batch_ndim": 1}, (4, 3)),
        ((4, 2), {"time_major": True}, (3, 4, 2)),
    ],
)
def test_a_scan_without_inputs(shape, options, outputs):
    def double(h, x):
        assert x is None
        return 2 * h, h

    carry, ys = seqjax.scan(double, jnp.ones(shape), None, length=3, **options)
    assert (carry.shape, ys.shape) == (shape, outputs)
    assert (carry == 8).all() and (np.moveaxis(ys, outputs.index(3), -1) == np.array([1, 2, 4])).all()


@pytest.mark.usefixtures("on_cpu")
def test_an_imagined_rollout_has_lengths_a_context_and_a_gradient_on_the_kernel():
    def total(gain):
        options = {"lengths": [3, 1], "context": gain, "implementation": "fused"}
        return seqjax.scan(lambda h, _, gain: (gain * h, h), jnp.ones(2), length=3, **options)[0].sum()

    assert_close(jax.value_and_grad(total)(jnp.array([2.0, 5])), (8 + 5, np.array([12, 1])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segment_ids": np.eye(3, 5, dtype=bool)}, "as `resets=`"),
        ({"resets": RESETS.cumsum(1)}, "resets must be True or 1 where a sequence starts, .* got 2"),
        ({"resets": RESETS.T}, "resets must hold one boolean for each step"),
        ({"resets": RESETS, "segment_ids": RESETS.cumsum(1)}, "got both"),
        ({"resets": RESETS, "start": np.ones(3)}, r"broadcast against the carry, but has shape \(3,\)"),
        ({"resets": RESETS, "start": (0.0, 0.0)}, "start must have the structure of the carry"),
        ({"resets": RESETS, "start": 1j}, "start must fit the type of the carry"),
        ({"carry": None, "start": np.ones((3, 2))}, "start must be the state of one row"),
        ({"xs": None}, "needs `length=`"),
        ({"xs": None, "length": -1}, "got -1"),
        ({"xs": None, "length": 2, "carry": (np.ones((3, 2)), np.ones(3))}, "Pass `batch_ndim`"),
        ({"length": 4}, "length must equal the 5 steps of xs"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        seqjax.scan(**{"step": add, "carry": np.zeros((3, 2)), "xs": noise(3, 5, 2)} | changes)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["resets", "segment_ids"])
def test_lengths_give_the_restarts_that_their_mask_does(name, reverse):
    rng = np.random.default_rng(0)
    boundaries, lengths = {name: rng.integers(2, size=(200, 5))}, rng.integers(6, size=200)
    paddings = {"lengths": lengths}, {"mask": np.arange(5) < lengths[:, None]}
    layouts = [find_layout(np.ones((200, 5, 1)), **boundaries, **padding) for padding in paddings]
    np.testing.assert_array_equal(*(jax.jit(lambda it: it.restarts(reverse))(each) for each in layouts))
