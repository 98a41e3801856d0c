"""Whatever a model holds or reads, a call uses its present value, and its parameters learn."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import ROOT, add, assert_close, make_cell, noise

import seqjax

KEY = jax.random.key(0)
SETTINGS = {}  # stands for a program's globals
ONES = np.ones((1, 2, 1), np.float32)


def scaled(x):
    return SETTINGS["scale"] * x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaling:
    weight: jax.Array
    initial_carry = staticmethod(jnp.zeros_like)

    def __call__(self, h, x):
        return add(h, self.weight * scaled(x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScalingRNN(seqjax.RNNCell):
    def affine(self, x, weights, bias=None):
        return scaled(super().affine(x, weights, bias))


class ScalingProduct(seqjax.LinearCell):
    multiply = staticmethod(lambda a, h: scaled(a * h))

    def coefficients(self, x):
        return jnp.ones(1), x


UNIT = jnp.ones((1, 1)), jnp.zeros((1, 1)), None
READERS = {  # the last output of each is the scale times a constant
    "dataclass": (Scaling(jnp.ones(1)), 2),
    "wrapped dataclass": (seqjax.Checkpointed(Scaling(jnp.ones(1))), 2),
    "activation": (seqjax.RNNCell(*UNIT, scaled), 1),
    "subclass": (ScalingRNN(*UNIT, "identity"), 1),
}


@pytest.mark.parametrize("name", READERS)
def test_a_cell_that_reads_a_global_gets_its_new_value(name):
    cell, factor = READERS[name]
    model = seqjax.nn.Recurrent(cell, implementation="scan")
    for SETTINGS["scale"] in (1.0, 3.0):
        results = [
            model(ONES)[0, -1],
            jax.jit(lambda xs: model(xs))(ONES)[0, -1],
            factor * model.step(None, ONES[:, 0])[1],
            factor * cell(jnp.zeros(1), ONES[0, 0])[1],
        ]
        assert [result.item() for result in results] == [factor * SETTINGS["scale"]] * 4


def test_so_do_the_parallel_form_a_merge_and_an_initialiser():
    def initializer(key, shape, dtype):
        return scaled(jnp.ones(shape, dtype))

    def merge(forward, backward):
        return jnp.tile(forward, int(SETTINGS["scale"]))

    SETTINGS["scale"] = 2.0
    model = seqjax.nn.RNN(1, 1, bidirectional=True, merge=merge, rngs=nnx.Rngs(0))
    for SETTINGS["scale"] in (1.0, 3.0):
        results = [
            seqjax.scan(ScalingProduct(), None, ONES, implementation="parallel")[0].item() - 1,
            model.out_features,
            seqjax.MinGRUCell.init(KEY, 1, 1, kernel_init=initializer).input_weights[0, 0].item(),
        ]
        assert results == [SETTINGS["scale"]] * 3


@pytest.mark.parametrize("activation", ["tanh", jax.nn.gelu])
def test_a_built_in_cell_is_traced_once(activation, monkeypatch):
    cell, xs = seqjax.Checkpointed(seqjax.GRUCell.init(KEY, 2, 3, activation=activation)), noise(1, 2, 2)
    model = seqjax.nn.Recurrent(cell, implementation="scan")

    def calls():
        return model(xs, truncate=1, return_states=True), model.step(None, xs[:, 0], reset=False)

    first = calls()
    monkeypatch.delattr(seqjax.sequence.tracing, "trace")
    assert_close(calls(), first, 0)


def test_remat_of_one_step_is_not_mistaken_for_true():
    def chunks(remat):
        program = jax.make_jaxpr(lambda xs: seqjax.scan(add, 0.0, xs, remat=remat))(jnp.ones(16))
        return {n for n in (3, 15) if f"length={n}" in str(program)}

    assert [chunks(True), chunks(1)] == [{3}, {15}]


@pytest.mark.parametrize("method", ["step", "stream", "__call__"])
def test_a_new_jit_of_a_method_gets_the_new_weights(method):
    class Subclass(seqjax.nn.Recurrent):
        def stream(self, carry, x):
            return super().stream(carry, x)

    model = Subclass(seqjax.RNNCell(*UNIT, "identity"), implementation="scan")
    args = {"step": (None, ONES[0]), "stream": (None, ONES), "__call__": (ONES,)}[method]
    old = jax.jit(getattr(model, method))
    assert jax.tree.leaves(old(*args))[-1].max() == 1
    model.forward[0].input_weights[...] *= 5
    assert jax.tree.leaves(jax.jit(getattr(model, method))(*args))[-1].max() == 5


def test_the_parameters_of_an_activation_learn():
    model = seqjax.nn.RNN(1, 1, activation=nnx.PReLU(0.5), use_bias=False, rngs=nnx.Rngs(0))
    model.forward[0].input_weights[...] = model.forward[0].recurrent_weights[...] = jnp.ones((1, 1))
    gradient = nnx.jit(nnx.grad(lambda model: model(-ONES)[0, -1, 0]))(model)
    assert gradient["forward"][0]["activation"]["negative_slope"][...] == -2  # of a (-a - 1) at a = 0.5


@pytest.mark.parametrize("kind", [seqjax.LSTMCell, seqjax.GRUCell, seqjax.MGUCell])
def test_those_of_either_activation_are_leaves_of_a_pure_cell(kind):
    def with_activations(first, second):
        return dataclasses.replace(kind.init(KEY, 2, 2), activation=first, gate_activation=second)

    def total(cell):
        return seqjax.scan(cell, None, noise(3, 2), implementation="scan")[1].sum()

    def through_closures(first, second):
        return total(with_activations(lambda x: first * x, lambda x: second * x))

    slopes = jnp.float32(0.5), jnp.float32(0.25)
    gradient = jax.grad(total)(with_activations(*(jax.tree_util.Partial(jnp.multiply, a) for a in slopes)))
    assert_close((gradient.activation, gradient.gate_activation), jax.grad(through_closures, (0, 1))(*slopes))


class Dropping(nnx.Module):
    initial_carry = staticmethod(jnp.zeros_like)

    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, h, x):
        return add(h, self.dropout(x))


@pytest.mark.parametrize("wrap", [seqjax.Checkpointed, lambda cell: seqjax.LearnedCarry(cell, jnp.zeros(1))])
def test_modes_reach_a_module_inside_a_wrapper(wrap):
    model = seqjax.nn.Recurrent(wrap(Dropping()), implementation="scan")
    assert nnx.view(model, deterministic=True)(ONES).ravel().tolist() == [1, 2]
    model.eval()
    assert nnx.jit(lambda model: model(ONES))(model).ravel().tolist() == [1, 2]
    model.train()
    with pytest.raises(ValueError, match="must not change an NNX module"):
        model(ONES)


def test_a_version_1_model_with_modules_inside_its_cells_loads():
    class Nested(nnx.Module):
        def __init__(self, *, rngs):
            self.wrapped = seqjax.nn.Recurrent(seqjax.Checkpointed(nnx.SimpleCell(1, 2, rngs=rngs)))
            self.sloped = seqjax.nn.RNN(2, 2, activation=nnx.PReLU(0.25), rngs=rngs)

    model = seqjax.train.load_model(ROOT / "tests/fixtures/nested-modules-v1.npz", Nested)
    as_saved = np.array([[-0.130399, 0.295075], [-0.235636, 0.579103]])
    assert_close(model.sloped(model.wrapped(jnp.ones((2, 1)))), as_saved)


def test_a_new_jit_of_a_heads_method_gets_the_new_weights():
    head = seqjax.nn.Bernoulli(1, 1, rngs=nnx.Rngs(0))
    old = jax.jit(head.loss)
    assert old(ONES, ONES) != pytest.approx(np.log(2))
    nnx.update(head, jax.tree.map(jnp.zeros_like, nnx.state(head)))
    assert jax.jit(head.loss)(ONES, ONES) == pytest.approx(np.log(2))


@pytest.mark.parametrize("wrap", [lambda cell: cell, seqjax.Checkpointed], ids=["bare", "wrapped"])
def test_what_is_assigned_to_a_layer_takes_effect(wrap):
    model = seqjax.nn.Recurrent(wrap(seqjax.RNNCell(*UNIT, "identity")), implementation="scan")
    layer, bias = model.forward[0], nnx.Param(jnp.full(1, -3.0))
    weights = layer.cell_input_weights if wrap is seqjax.Checkpointed else layer.input_weights

    def outputs():
        return {model(ONES)[0, 0].item(), model.step(None, ONES[:, 0])[1].item()}

    assert outputs() == {1}
    layer.bias = bias
    assert outputs() == {-2}
    bias[...] -= 1
    weights[...] += 1
    layer.activation = nnx.PReLU(0.25)
    assert outputs() == {-0.5} and len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 4
    layer.activation = "relu"
    assert outputs() == {0} and layer.activation == "relu"
    layer.bias = None
    assert outputs() == {2}
    with pytest.raises(AttributeError, match="RNNCell has no field 'activaton'"):
        layer.activaton = "tanh"


def test_a_swapped_layer_is_a_parameter_and_sets_the_widths():
    model = seqjax.nn.GRU(2, 3, rngs=nnx.Rngs(0))
    model.forward[0] = make_cell("lstm", 4, 5)
    assert (model.in_features, model.hidden_features, model.out_features) == (4, 5, 5)
    model.backward.append(make_cell("tanh", 4, 2))
    assert model.out_features == nnx.eval_shape(lambda model: model(noise(2, 4)), model).shape[-1] == 7
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 6


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_linen_cell_makes_its_parameters_during_init(transform):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, xs):
            return seqjax.scan(linen.GRUCell(3, name="cell"), None, xs)[1]

    xs = jnp.asarray(noise(2, 4, 2))
    variables = transform(Model().init)(KEY, xs)
    want = linen.RNN(linen.GRUCell(3)).apply(variables, xs)
    assert_close(Model().apply(variables, xs), want)


def test_a_haiku_cell_does_too():
    haiku = pytest.importorskip("haiku")

    def model(unroll, xs):
        core = haiku.GRU(3)
        if unroll:
            return haiku.dynamic_unroll(core, xs, core.initial_state(2), time_major=False)[0]
        return seqjax.scan(lambda h, x: core(x, h)[::-1], core.initial_state(2), xs)[1]

    (init, apply), xs = haiku.transform(model), jnp.asarray(noise(2, 4, 2))
    parameters = jax.jit(functools.partial(init, KEY, False))(xs)
    assert_close(apply(parameters, None, False, xs), apply(parameters, None, True, xs))


@pytest.mark.parametrize("layer", [lambda: linen.Dense(2), linen.LayerNorm])
def test_a_step_that_builds_a_module_at_each_call_is_told_so(layer):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, xs):
            return seqjax.scan(lambda h, x: add(h, layer()(x)), jnp.zeros(2), xs)[1]

    with pytest.raises(ValueError, match="Build the module outside the step"):
        Model().init(KEY, noise(4, 2))


@pytest.mark.parametrize(
    "init",
    [
        functools.partial(seqjax.GRUCell.init, recurrent_kernel_init=jax.nn.initializers.zeros),
        seqjax.MinGRUCell.init,
        seqjax.LRUCell.init,
    ],
)
def test_init_runs_no_qr_that_it_discards(init):
    assert "qr[" not in str(jax.make_jaxpr(lambda key: init(key, 2, 3))(KEY))
    projected = jax.make_jaxpr(lambda key: seqjax.LSTMCell.init(key, 2, 5, projection_size=3))(KEY)
    assert "qr[" in str(projected) and "5,5]" not in str(projected)
