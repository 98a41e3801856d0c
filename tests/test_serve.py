"""`serve`: the model's results, from weights that are arranged once and never stale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, make_cell, noise

import seqjax
from seqjax.engine.backends import cpu

pytestmark = pytest.mark.usefixtures("on_cpu")


class Labeller(nnx.Module):
    def __init__(self, rngs):
        self.gru = seqjax.nn.GRU(3, 20, bidirectional=True, rngs=rngs)
        self.dropout, self.scale = nnx.Dropout(0.5, rngs=rngs), 1.0

    def __call__(self, x, lengths):
        return self.scale * self.dropout(self.gru(x, lengths=lengths))


def test_all_shapes_share_one_packing_until_the_model_changes(monkeypatch):
    packings, pack = [], cpu.pack
    monkeypatch.setattr(cpu, "pack", lambda *args: packings.append(args) or pack(*args))
    model, x, lengths = Labeller(nnx.Rngs(0)), noise(2, 9, 3), np.array([4, 2])
    served = seqjax.serve(model)

    def expected():
        return model.scale * seqjax.stack(model.gru.cells, None, x, lengths=lengths, implementation="scan")[1]

    assert_close(served(x, lengths), expected())
    assert_close(served(x[:, :4], lengths=lengths), expected()[:, :4])
    assert len(packings) == 1
    model.gru.backward[0].recurrent_weights[...] *= 2
    assert_close(served(x, lengths), expected())
    model.scale = 3.0
    assert_close(served(x, lengths), expected())
    assert not model.dropout.deterministic


def test_a_pure_function_follows_the_weights_that_it_is_given():
    def outputs(cell, x, implementation):
        return seqjax.scan(cell, None, x, implementation=implementation)[1]

    served, x = seqjax.serve(outputs), noise(1, 5, 3)
    for seed in (0, 1):
        cell = jax.device_put(make_cell("tanh", 3, 40, seed))
        assert_close(served(cell, x, "fused"), outputs(cell, x, "scan"))


def test_what_could_go_stale_is_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        def count(self, x):
            self.calls[...] += 1
            return x

    with pytest.raises(ValueError, match="must leave its own state alone"):
        seqjax.serve(Counter().count)(np.ones(2))
    product = seqjax.serve(lambda weights, x: weights["w"] * x)
    with pytest.raises(TypeError, match=r"weights\['w'\] is a ndarray. Use `jax.device_put`"):
        product({"w": np.ones(2)}, np.ones(2))
    with pytest.raises(TypeError, match="cannot run under `jit`"):
        jax.jit(lambda x: product({"w": 2.0}, x))(np.ones(2))
