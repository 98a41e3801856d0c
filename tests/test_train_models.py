"""Whatever a model holds trains, is checkpointed and resumes, and its modes are respected."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from small_runs import Holder, Noisy, learned, train

import seqjax
from seqjax.train import NonFiniteError, fit, load_model, save_model
from seqjax.train.arrays import to_arrays


@pytest.mark.parametrize("optimizer", [optax.sgd(0.25), optax.lbfgs()], ids=["sgd", "lbfgs"])
def test_a_complex_parameter_goes_downhill(optimizer):
    def loss_fn(model, xs):
        last, _ = seqjax.scan(lambda h, x: (model.a[...] * h + x, h), jnp.complex64(0), xs, batch_ndim=0)
        return seqjax.heads.squared_error(last, 0.3 + 0.4j)

    model = Holder(a=jnp.complex64(0))
    fit(model, loss_fn, [np.float32([1, 0])] * 20, optimizer=optimizer, progress=False)
    assert model.a[...] == pytest.approx(0.3 + 0.4j, abs=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("average", [None, 0.5])
def test_small_updates_add_up_in_a_narrow_type_also_across_a_resume(tmp_path, dtype, average):
    def loss_fn(model, _):
        assert model.bias.dtype == dtype
        return -model.bias[...]

    for epochs in (1, 100):
        options = {"epochs": epochs, "average": average, "directory": tmp_path, "resume": True}
        fit(model := Holder(bias=jnp.ones((), dtype)), loss_fn, [0] * 2, progress=False, **options)
    assert model.bias.dtype == dtype
    assert model.bias[...] == jnp.asarray(1.2 if average is None else 1.199, dtype)


def test_a_weight_that_outgrows_its_type_is_an_error():
    model = Holder(w=jnp.float16(65000))
    with pytest.raises(NonFiniteError):
        fit(model, lambda model, _: -model.w[...], [0], optimizer=optax.sgd(1000), progress=False)
    assert model.w[...] == jnp.float16(65000)


class Everything(nnx.Module):
    def __init__(self, *, rngs):
        self.file = nnx.Param(jnp.ones((2, 2), jnp.complex64))
        self.allow_pickle = nnx.Param(jnp.ones(2, jnp.float8_e5m2))
        self.narrow, self.tied = (nnx.Param(jnp.ones((2, 2), jnp.bfloat16)),) * 2
        self.twins = nnx.List(map(nnx.Param, [jnp.ones(2)] * 2))
        self.names = nnx.Dict({"a/b": nnx.Param(jnp.ones(1)), "a": nnx.Dict(b=nnx.Param(jnp.zeros(1)))})
        self.mixed = nnx.Param({"scale": jnp.ones(2), "order": jnp.array([1, 0])})
        self.scalar, self.double = nnx.Param(1.0), nnx.Param(np.ones(2))
        self.empty, self.forbidding = nnx.Param(jnp.ones((0, 3))), nnx.Param(jnp.array([1, -np.inf]))
        self.flags, self.key = nnx.Param(jnp.array([True, False])), nnx.Param(jax.random.key(3))
        self.seen = nnx.Variable(0)

    def trained(self):
        mixed = self.mixed.get_value()
        named = [self.names["a/b"], self.names["a"]["b"], *self.twins]
        plain = [self.file, self.allow_pickle, self.tied, self.scalar, self.double, self.empty, *named]
        values = [jnp.asarray(variable.get_value()) for variable in plain]
        return [*values, mixed["scale"][mixed["order"]], self.forbidding[:1]]

    def loss(self, _):
        self.seen.set_value(self.seen.get_value() + 0.5)
        noise = jax.random.uniform(self.key[...]) * self.flags[0]
        return noise + sum(value.real.astype(float).sum() for value in self.trained())


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.long
def test_every_kind_of_parameter_trains_resumes_and_is_saved(tmp_path, devices):
    def run(epochs, **options):
        mesh = None if devices == 1 else jax.sharding.Mesh(jax.devices("cpu")[:devices], ("rows",))
        options |= {"optimizer": optax.adam(0.25), "average": 0.0, "weight_noise": 0.01, "progress": False}
        fit(model := Everything(rngs=None), Everything.loss, [0], epochs=epochs, mesh=mesh, **options)
        return model

    run(1, directory=tmp_path)
    resumed, fresh = run(3, directory=tmp_path, resume=True), Everything(rngs=None)
    chex.assert_trees_all_equal(*(to_arrays(nnx.state(model)) for model in (resumed, run(3))))
    for after, before in zip(resumed.trained(), fresh.trained(), strict=True):
        assert after.dtype == before.dtype
        np.testing.assert_allclose(after.astype(complex), before.astype(complex) - 0.75, atol=1e-4)
    assert resumed.narrow is resumed.tied and resumed.key[...] == fresh.key[...]
    assert (resumed.forbidding[1], resumed.seen[...]) == (-np.inf, 1.5)

    resumed.seen.set_value(3)
    for model in (resumed, fresh):
        save_model(tmp_path / "model", model, {})
        loaded = load_model(tmp_path / "model", Everything)
        chex.assert_trees_all_equal(*(to_arrays(nnx.state(model)) for model in (loaded, model)))


def test_a_part_in_evaluation_mode_stays_so():
    model = Noisy()
    model.norm.eval()
    train(model)
    assert not model.norm.mean[...].any() and model.norm.bias[...].any()
    assert model.dropout.rngs.count[...] == 12

    model = Noisy()
    model.dropout.eval()
    train(model)
    assert model.norm.mean[...].any() and model.dropout.rngs.count[...] == 0


def test_a_model_wholly_in_evaluation_mode_trains_as_a_new_one_does():
    model, reference = Noisy(), Noisy()
    model.eval()
    assert train(model) == train(reference)
    chex.assert_trees_all_equal(learned(model), learned(reference))


def test_a_refused_call_leaves_the_modes_alone(tmp_path):
    train(Noisy(), directory=tmp_path)
    model = Noisy()
    with pytest.raises(FileExistsError):
        train(model, directory=tmp_path)
    assert not model.dropout.deterministic
