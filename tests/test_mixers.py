"""The sequence-mixing layers: xLSTM's, Mamba's, linear attention and the RG-LRU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from float64 import STEP, in_float64
from mixers_in_float64 import LAYERS, on_rows
from support import assert_close, kernels_and_loops, noise, randomized

import seqjax
from benchmarks.layers import peers
from seqjax import engine
from seqjax.engine.loop import fission

OPTIONS = {"Mamba": {"state_size": 3}, "Mamba2": {"state_size": 3, "num_heads": 2}}
MASK = np.array([[1, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 0, 1, 1, 0], [0] * 9], bool)
RESETS = np.array([[0, 0, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0, 0], [0] * 9], bool)


def make(name, inputs=5, hidden=8):
    init = getattr(seqjax, f"{name}Cell").init
    options = OPTIONS.get(name, {"num_heads": 2})
    return randomized(jax.eval_shape(lambda: init(jax.random.key(0), inputs, hidden, **options)), scale=0.5)


def ragged_inputs():
    return np.where(MASK[..., None], noise(*MASK.shape, 5), np.nan)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", LAYERS)
def test_the_kernel_gives_the_papers_values_and_gradients_on_packed_rows_with_gaps(name):
    operands, cotangent = (make(name), ragged_inputs()), noise(*MASK.shape, 8)

    def layer(cell, xs):
        return seqjax.scan(cell, None, xs, mask=MASK, resets=RESETS, implementation="fused")[1]

    ys, *gradients = peers.jax_gradient(layer, operands[0])(operands[1], cotangent)
    assert_close(ys, on_rows(LAYERS[name], *in_float64(operands), MASK, RESETS, False), 1e-4)

    leaves, structure = jax.tree.flatten(in_float64(operands))
    for index, gradient in enumerate(jax.tree.leaves(gradients)):  # each array along a random direction
        direction = noise(*gradient.shape, seed=index)
        moved = [leaf + STEP * 1j * (direction if i == index else 0) for i, leaf in enumerate(leaves)]
        outputs = on_rows(LAYERS[name], *structure.unflatten(moved), MASK, RESETS, False)
        terms = np.asarray(gradient) * direction
        assert abs(terms.sum() - (outputs * cotangent).sum().imag / STEP) <= 1e-4 * np.linalg.norm(terms)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", ["MLSTM", "GatedDeltaNet"])
def test_the_heads_of_a_wide_layer_become_tracks_of_a_kernel_of_their_own(name):
    cell = jax.eval_shape(lambda: getattr(seqjax, f"{name}Cell").init(jax.random.key(0), 512, 512))
    cell = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), cell)
    text = str(seqjax.explain(cell, None, np.zeros((1, 64, 512), np.float32), stages=True))
    assert "in 3 kernels" in text and "gradient: fused, redoing" in text
    assert text.count("tracks, along the first axis of the carry") == 2
    one_step = str(seqjax.explain(cell, None, np.zeros((1, 1, 512), np.float32)))
    assert one_step.startswith("scan") == (name == "GatedDeltaNet")  # whose weights are too many to pack


@pytest.mark.usefixtures("on_cpu")
def test_a_large_integer_carry_keeps_a_loop_whole():
    weights = noise(96, 2200)

    def step(carry, x):
        state, counts = carry
        gain = (counts[0].astype(jnp.float32) @ weights)[:96]
        return (0.5 * state + x[:, None] * gain, counts + 1), state[0]

    carry = np.zeros((96, 96), np.float32), np.zeros((96, 96), np.int32)
    assert str(seqjax.explain(step, carry, noise(5, 96), implementation="fused")).startswith("fused")


@pytest.mark.long
@pytest.mark.usefixtures("on_cpu")
def test_a_split_loop_gives_the_same_in_both_directions(monkeypatch):
    for name, value in {"LARGE_STATE": 1, "MANY_WEIGHTS": 0, "repays_splitting": bool}.items():
        monkeypatch.setattr(fission, name, value)
    cell, xs = make("Mamba2", hidden=6), ragged_inputs()

    def layer(implementation, cell, xs):
        options = {"mask": MASK, "resets": RESETS, "implementation": implementation}
        return seqjax.bidirectional(cell, cell, None, xs, **options)[1]

    fused, plain = (
        peers.jax_gradient(functools.partial(layer, name), cell)(xs, noise(*MASK.shape, 12))
        for name in ("fused", "scan")
    )
    assert_close(fused, plain, 1e-4)
    assert len(kernels_and_loops(functools.partial(layer, "fused"), cell, xs)[0]) == 3


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "SLSTM"])
def test_the_parallel_form_gives_them_in_reverse(name):
    cell, xs = make(name), ragged_inputs()
    _, ys = seqjax.scan(cell, None, xs, mask=MASK, resets=RESETS, reverse=True, implementation="parallel")
    assert_close(ys, on_rows(LAYERS[name], *in_float64((cell, xs)), MASK, RESETS, True), 1e-4)


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("SLSTM", "xlstm"),
        ("MLSTM", "xlstm"),
        ("Mamba", "transformers"),
        ("Mamba2", "transformers"),
        ("GLA", "jla"),
        ("GatedDeltaNet", "transformers"),
        ("RWKV7", "jla"),
        ("RGLRU", "transformers"),
    ],
)
def test_values_and_gradients_equal_another_packages(name, package):
    pytest.importorskip(package)
    cell, x, cotangent = make(name, 16, 16), noise(2, 32, 16) / 2, noise(2, 32, 16, seed=1)
    weights, run = peers.gradient(name, package, cell, chunk=None if package == "jla" else 16)
    y, by_weights, by_x = jax.tree.map(np.asarray, run(x, cotangent))
    ours = peers.jax_gradient(lambda cell, x: seqjax.scan(cell, None, x)[1], cell)(x, cotangent)
    by_cell = jax.jit(lambda cell, by_weights: jax.vjp(weights, cell)[1](by_weights))(cell, by_weights)
    assert_close(ours, (y, by_cell, by_x), 1e-4)


@pytest.mark.parametrize(
    ("name", "platform"), [("RWKV7", "cuda"), ("GatedDeltaNet", "tpu"), ("Mamba", "tpu")]
)
def test_accelerators_run_in_parallel_by_default(name, platform, monkeypatch):
    monkeypatch.setattr(engine, "default_platform", lambda: platform)
    cell, xs = make(name), noise(2, 3, 5)
    assert seqjax.explain(cell, None, xs, lengths=[3, 1]).startswith("parallel")
    gradient = jax.jit(jax.grad(lambda cell: seqjax.scan(cell, None, xs, lengths=[3, 1])[1].sum()))
    assert "custom_call" not in gradient.trace(cell).lower(lowering_platforms=(platform,)).as_text()


def test_a_stack_streams_steps_and_is_saved(tmp_path):
    settings = {"in_features": 4, "hidden_features": 4, "num_layers": 2, "learn_carry": True}
    model, xs = seqjax.nn.GatedDeltaNet(**settings, rngs=nnx.Rngs(1)), noise(2, 6, 4)
    seqjax.train.save_model(tmp_path / "model.npz", model, settings)
    loaded = seqjax.train.load_model(tmp_path / "model.npz", seqjax.nn.GatedDeltaNet)
    carry, first = loaded.stream(None, xs[:, :5])
    _, last = loaded.step(carry, xs[:, 5])
    inputs = in_float64(xs)
    for cell in model.cells:
        wanted = np.array([LAYERS["GatedDeltaNet"](in_float64(cell.cell), row) for row in inputs])
        inputs = wanted / np.sqrt((wanted**2).mean(-1, keepdims=True) + 1e-6)
    assert_close(np.concatenate([first, last[:, None]], 1), wanted, 1e-4)


@pytest.mark.parametrize("input_bias", [-300.0, 300.0])
def test_the_slstm_survives_input_gates_beyond_float32(input_bias):
    cell, xs = make("SLSTM"), noise(6, 5)
    cell = dataclasses.replace(cell, bias=cell.bias + np.repeat(np.float32([input_bias, 0, 0, 0]), 4))
    ys = seqjax.scan(cell, None, xs, implementation="scan")[1]
    assert_close(ys, LAYERS["SLSTM"](*in_float64((cell, xs))), 1e-3)


@pytest.mark.parametrize(("hidden", "heads"), [(3, 1), (4, 1), (16, 2), (34, 2), (260, 4), (512, 8)])
def test_the_default_heads_divide_any_width_and_are_not_tiny(hidden, heads):
    assert len(jax.eval_shape(lambda: seqjax.RWKV7Cell.init(jax.random.key(0), 2, hidden)).bonus) == heads


def test_wrong_sizes():
    with pytest.raises(ValueError, match="num_heads must divide the 6 features"):
        seqjax.nn.GLA(3, 6, num_heads=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="conv_size must be a positive integer, got 0"):
        seqjax.nn.Mamba(3, 6, conv_size=0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="conv_size must be a positive integer, got None"):
        seqjax.nn.Mamba(3, 6, conv_size=None, rngs=nnx.Rngs(0))
    for module in seqjax.nn.SLSTM, seqjax.nn.MLSTM:
        with pytest.raises(ValueError, match="a head of one feature gives only zeros"):
            module(3, 4, num_heads=4, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"no option 'batch_first'.*time_major"):
        seqjax.nn.Mamba(3, 6, batch_first=False, rngs=nnx.Rngs(0))
    for name in LAYERS:
        with pytest.raises(ValueError, match="takes inputs of 5 features"):
            seqjax.scan(make(name), None, jnp.ones((2, 4)))
    with pytest.raises(ValueError, match="has a state of shape"):
        seqjax.scan(make("GLA"), jnp.ones((2, 4)), jnp.ones((2, 5)))
    with pytest.raises(ValueError, match="keeps recent inputs of shapes"):
        seqjax.scan(make("RWKV7"), ((), jnp.ones((2, 4, 4))), jnp.ones((2, 5)))
    with pytest.raises(ValueError, match="state=h"):
        seqjax.scan(make("Mamba"), jnp.ones((3, 16)), jnp.ones((2, 5)))
    with pytest.raises(ValueError, match="has a state of c, n, m and h"):
        seqjax.scan(make("SLSTM"), ([np.ones(8)] * 3, [np.ones(8)] * 4), jnp.ones((2, 5)))
