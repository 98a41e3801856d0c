"""The variants of the cells against float64 loops and PyTorch, and the options of stacks."""

import functools

import float64
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from float64 import in_float64, sigmoid
from support import assert_close, make_cell, noise, randomized

import seqjax

KEY, INPUTS, HIDDEN, LENGTHS = jax.random.key(0), 4, 6, np.array([4, 1, 3])
FUNCTIONS = {
    "hard_sigmoid": lambda x: clipped(x / 6, 0.5) + 0.5,
    "softsign": lambda x: x / (1 + np.sign(x.real) * x),
    jax.nn.elu: lambda x: np.where(x.real > 0, x, np.exp(x) - 1),
}


def clipped(x, bound):
    return np.where(abs(x.real) > bound, bound * np.sign(x.real), x)


def functions(cell):
    return FUNCTIONS.get(cell.gate_activation, sigmoid), FUNCTIONS.get(cell.activation, np.tanh)


def norm(y, gain, bias=None):
    if gain is None:
        return y
    centred = y - y.mean()
    return gain * centred / np.sqrt(np.mean(centred**2) + 1e-5) + (0 if bias is None else bias)


def times(x, weights):
    if weights.ndim == 2:
        return x @ weights
    window = weights.shape[:2]
    padded = np.pad(x, [(size // 2, size // 2) for size in window] + [(0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, window, (0, 1))
    return np.tensordot(patches, weights, [(3, 4, 2), (0, 1, 2)])


def lstm(cell, state, x, mask):
    (c, h), (gate, squash), gains = state, functions(cell), cell.layer_norm or [None] * 4
    z = norm(times(x, cell.input_weights), gains[0]) + norm(times(mask * h, cell.recurrent_weights), gains[1])
    z, peepholes = np.split(z + cell.bias, z.shape[-1] // HIDDEN, -1), cell.peepholes or (0, 0, 0)
    i = gate(z[0] + peepholes[0] * c)
    c = (1 - i if cell.coupled else gate(z[1] + peepholes[1] * c)) * c + i * squash(z[-2])
    c = c if cell.clip is None else clipped(c, cell.clip)
    h = gate(z[-1] + peepholes[-1] * c) * squash(norm(c, *gains[2:]))
    return [c, h if cell.projection is None else h @ cell.projection]


def layer_norm_gru(cell, state, x, mask):
    (h,), (gate, squash), gates, candidate = (
        state,
        functions(cell),
        slice(2 * HIDDEN),
        slice(2 * HIDDEN, None),
    )

    def from_x(part):
        return norm(x @ cell.input_weights[:, part], cell.layer_norm.input_gain[part]) + cell.bias[part]

    def from_h(h, part):
        return norm((mask * h) @ cell.recurrent_weights[:, part], cell.layer_norm.recurrent_gain[part])

    r, z = np.split(gate(from_x(gates) + from_h(h, gates)), 2)
    recalled = (
        r * (from_h(h, candidate) + cell.candidate_bias) if cell.reset_after else from_h(r * h, candidate)
    )
    return [(1 - z) * squash(from_x(candidate) + recalled) + z * h]


def mgu(cell, state, x, mask):
    (h,), (w_f, w_n) = state, np.hsplit(np.vstack([cell.recurrent_weights, cell.input_weights]), 2)
    f = sigmoid(np.hstack([mask * h, x]) @ w_f + cell.bias[:HIDDEN])
    return [(1 - f) * h + f * np.tanh(np.hstack([f * mask * h, x]) @ w_n + cell.bias[HIDDEN:])]


def unbiased_elu_rnn(cell, state, x, mask):
    return [FUNCTIONS[jax.nn.elu](x @ cell.input_weights + (mask * state[0]) @ cell.recurrent_weights)]


HARD = {"gate_activation": "hard_sigmoid", "activation": "softsign"}
VARIANTS = {
    "full LSTM": (
        lstm,
        seqjax.LSTMCell,
        {"layer_norm": True, "peepholes": True, "projection_size": 5, "clip": 0.3},
    ),
    "coupled LSTM": (lstm, seqjax.LSTMCell, {"coupled": True, "peepholes": True, **HARD}),
    "ConvLSTM": (lstm, seqjax.ConvLSTMCell, {"kernel_size": (3, 5), "projection_size": 5}),
    "layer-norm GRU": (layer_norm_gru, seqjax.GRUCell, {"layer_norm": True, **HARD}),
    "reset-before layer-norm GRU": (
        layer_norm_gru,
        seqjax.GRUCell,
        {"layer_norm": True, "reset_after": False},
    ),
    "MGU": (mgu, seqjax.MGUCell, {}),
    "RNN": (unbiased_elu_rnn, seqjax.RNNCell, {"activation": jax.nn.elu, "use_bias": False}),
}


def random_cell(kind, **options):
    return randomized(jax.eval_shape(lambda: kind.init(KEY, INPUTS, HIDDEN, **options)), scale=0.5)


def compiled_with_kernels(fun, *args):
    compiled = jax.jit(fun).lower(*args).compile()
    return compiled(*args), compiled.as_text().count('custom_call_target="seqjax_')


@pytest.mark.parametrize("name", VARIANTS)
def test_values_and_gradients_with_a_learned_carry_and_recurrent_dropout(name, on_cpu):
    step, kind, options = VARIANTS[name]
    cell, xs = random_cell(kind, **options), noise(3, 4, *(2, 3)[: 2 * (name == "ConvLSTM")], INPUTS)
    start = randomized(jax.eval_shape(cell.initial_carry, xs[0, 0]))
    mask, ids = 2.0 * (noise(3, *jax.tree.leaves(start)[-1].shape) > 0), np.array([[0, 0, 1, 1]] * 3)

    def loss(cell, start, xs):
        wrapped = seqjax.RecurrentDropout(seqjax.LearnedCarry(cell, start))
        _, ys = seqjax.scan(wrapped, None, xs, lengths=LENGTHS, segment_ids=ids, context=mask)
        return jnp.sin(ys).sum(), ys

    (gradients, ys), kernels = compiled_with_kernels(jax.grad(loss, (0, 1, 2), has_aux=True), cell, start, xs)
    assert kernels == 2

    def textbook_loop(cell, start, xs):
        outputs = np.zeros(ys.shape, xs.dtype)
        for row, length in enumerate(LENGTHS):
            for t in range(length):
                if t in (0, 2):
                    state = jax.tree.leaves(start)
                state = step(cell, state, xs[row, t], mask[row])
                outputs[row, t] = state[-1]
        return outputs

    args = in_float64((cell, start, xs))
    assert_close(ys, textbook_loop(*args))
    assert_close(gradients, float64.gradient(lambda *args: np.sin(textbook_loop(*args)).sum(), *args), 3e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options", "theirs"), [("LSTM", {"projection_size": 5}, {"proj_size": 5}), ("GRU", {}, {})]
)
def test_cells_without_a_bias_equal_pytorch(name, options, theirs, torch):
    cell, xs = random_cell(getattr(seqjax, f"{name}Cell"), use_bias=False, **options), noise(3, 4, INPUTS)
    layer = getattr(torch.nn, name)(INPUTS, HIDDEN, bias=False, batch_first=True, **theirs)
    layer.load_state_dict(
        {key: torch.tensor(a.T) for key, a in zip(layer.state_dict(), jax.tree.leaves(cell), strict=True)}
    )
    assert_close(seqjax.scan(cell, None, xs, implementation="scan")[1], layer(torch.tensor(xs))[0].detach())


@pytest.mark.parametrize(
    ("kind", "options"),
    [(seqjax.LSTMCell, {}), (seqjax.LSTMCell, {"coupled": True}), (seqjax.GRUCell, {}), (seqjax.MGUCell, {})],
)
def test_initialisers_and_a_forget_bias_that_keeps_the_state(kind, options):
    zeros, shapes = jax.nn.initializers.zeros, []

    def recorded(key, shape, dtype):
        shapes.append(shape)
        return zeros(key, shape, dtype)

    def kept():
        cell = kind.init(
            KEY,
            2,
            3,
            forget_bias=2.0,
            kernel_init=recorded,
            recurrent_kernel_init=zeros,
            bias_init=zeros,
            **options,
        )
        return jax.tree.leaves(
            cell(jax.tree.map(jnp.ones_like, cell.initial_carry(jnp.ones(2))), jnp.ones(2))
        )[0]

    assert_close(jax.jit(kept)(), np.full(3, 1 / (1 + np.exp(-2))))
    assert set(shapes) == {(2, 3)}


def test_a_residual_stack_skips_its_dropout_and_leaves_padding_zero(implementation):
    doubling, summing = lambda h, x: (h, 2 * x), lambda h, x: (h, x.sum(keepdims=True))
    xs, layers = jnp.array([[1.0, 2], [np.nan, np.nan]]), [doubling, summing, doubling]
    options = {"residual": True, "between": lambda x: 10 * x, "lengths": 1, "implementation": implementation}
    assert seqjax.stack(layers, [0.0] * 3, xs, **options)[1].tolist() == [[90 + 2 * 900], [0]]


def abstract(layer, *args, **options):
    return nnx.eval_shape(lambda: layer(*args, implementation="scan", rngs=nnx.Rngs(0), **options))


def with_values(model):
    nnx.update(model, jax.tree.map(jnp.asarray, randomized(nnx.state(model), scale=0.5)))
    return model


def test_layers_of_different_widths_and_their_states():
    model = abstract(seqjax.nn.LSTM, 2, [7, 5], projection_size=3, bidirectional=True)
    _, ys, states = nnx.eval_shape(lambda m: m(noise(2, 4, 2), return_carry=True, return_states=True), model)
    assert ys.shape == (2, 4, model.out_features) == (2, 4, 6)
    assert [a.shape[1:] for a in jax.tree.leaves(states)] == [(4, 7), (4, 3)] * 2 + [(4, 5), (4, 3)] * 2


@pytest.mark.parametrize("name", ["MGU", "ConvLSTM", "MinGRU", "MinLSTM", "LRU"])
def test_modules_step_as_they_run_with_residuals_and_a_learned_carry(name):
    model = with_values(abstract(getattr(seqjax.nn, name), 2, [3, 3], residual=True, learn_carry=True))
    xs = noise(2, 2, *(2, 3)[: 2 * (name == "ConvLSTM")], 2)
    assert all(leaf.ndim == 1 for cell in model.cells for leaf in jax.tree.leaves(cell.start))

    @jax.jit
    def both(xs):
        carry, first = model.step(None, xs[:, 0])
        return jnp.stack([first, model.step(carry, xs[:, 1])[1]], 1), model(xs)

    assert_close(*both(xs))


def test_a_module_passes_on_truncation_and_remat():
    model = seqjax.nn.Recurrent(lambda h, x: (h + x, h + x), implementation="scan")
    last = functools.partial(model, initial_carry=[0.0], truncate=2, remat=True)
    assert jax.jit(jax.grad(lambda xs: last(xs)[-1]))(jnp.ones(4)).tolist() == [0, 0, 1, 1]


def test_step_follows_a_swapped_layer():
    x, (tanh, relu) = noise(2, 2), (make_cell(name, 2, 3) for name in ("tanh", "relu"))
    model = seqjax.nn.Recurrent(tanh, implementation="scan")
    assert model.step(None, x)[1].min() < 0
    model.forward[0] = seqjax.nn.Recurrent(relu).forward[0]
    assert_close(model.step(None, x), relu(jnp.zeros((2, 3)), x))


def test_dropout_inside_a_cell_is_refused_until_evaluation():
    class Dropping(nnx.Module):
        def __init__(self):
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, h, x):
            return h, self.dropout(x)

    model = seqjax.nn.Recurrent(Dropping(), implementation="scan")
    with pytest.raises(ValueError, match="Draw the noise outside"):
        model(jnp.ones(2), initial_carry=[0.0])
    with pytest.raises(ValueError, match="Draw the noise outside"):
        model.step([0.0], jnp.ones(()))
    with pytest.raises(ValueError, match="Draw the noise outside"):
        seqjax.scan(model.cells[0], 0.0, jnp.ones(2))
    model.eval()
    assert model(jnp.ones(2), initial_carry=[0.0]).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random_cell(seqjax.LSTMCell, projection_size=0), "projection_size must be a positive"),
        (lambda: random_cell(seqjax.LSTMCell, projection_size=True), "projection_size must be a positive"),
        (lambda: random_cell(seqjax.LSTMCell, clip=0), "clip must be a positive number"),
        (lambda: random_cell(seqjax.MGUCell, gate_activation="step"), "activation must be one of"),
        (lambda: random_cell(seqjax.ConvLSTMCell, kernel_size=3), "a positive length for each spatial axis"),
        (
            lambda: seqjax.scan(random_cell(seqjax.ConvLSTMCell), None, noise(2, INPUTS)),
            "takes 2 spatial axes",
        ),
        (lambda: abstract(seqjax.nn.GRU, 2, [3, 3], num_layers=3), "a width for each of 3 layers"),
        (
            lambda: seqjax.stack([lambda h, x: (h, x[:1])], [0.0], noise(2, 2), residual=True),
            "needs a layer whose",
        ),
        (
            lambda: seqjax.LearnedCarry(make_cell("gru", 2, 3), np.ones((2, 3))).initial_carry(noise(2)),
            "of one row",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (seqjax.nn.LSTM, {"batch_first": True}, "no option 'batch_first'.*time_major"),
        (seqjax.nn.LSTM, {"bias": False, "proj_size": 2}, "use_bias.*projection_size"),
        (seqjax.nn.RNN, {"nonlinearity": "relu"}, "`activation`"),
        (seqjax.nn.GRU, {"output_size": 2}, "no option 'output_size'"),
        (seqjax.nn.MinGRU, {"activation": "relu"}, "no option 'activation'"),
        (seqjax.nn.RNN, {"dtype": "bfloat16"}, "takes `param_dtype`"),
    ],
)
def test_an_unknown_option_is_named(module, options, message):
    with pytest.raises(TypeError, match=message):
        abstract(module, 2, 3, **options)
