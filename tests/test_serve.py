"""`serve`: the model's results, from weights that are arranged once and never stale."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict
from support import assert_close, noise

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


@dataclasses.dataclass(eq=False)
class Config:
    scale: float = 1.0


class Scaled(nnx.Module):
    def __init__(self, weights):
        self.weights, self.config = nnx.data(weights), Config()

    def __call__(self, x):
        weights = jax.tree.leaves(self.weights)
        return self.config.scale * weights[0] * x


@pytest.mark.parametrize("holder", [lambda w: (w,), lambda w: FrozenDict(w=w), lambda w: nnx.State({"w": w})])
def test_changes_are_seen_in_any_container(holder):
    weight = nnx.Param(jnp.array(2.0))
    model, x = Scaled(holder(weight)), np.float32(1)
    served = seqjax.serve(model)
    assert served(x) == 2
    nnx.update(model, jax.tree.map(lambda a: a + 1, nnx.state(model)))
    assert served(x) == 3
    model.config.scale = 2.0
    assert served(x) == 6


def test_weak_types_and_the_precision_are_those_of_each_call():
    class Probe(nnx.Module):
        def __call__(self, x):
            return x * jnp.ones((), jnp.bfloat16), jax.default_matmul_precision.value == "BF16_BF16_F32"

    served = seqjax.serve(Probe())
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert served(jnp.asarray(1.5))[1]
    assert not served(jnp.asarray(1.5))[1]
    assert [served(x)[0].dtype for x in (jnp.asarray(1.5), jnp.float32(1.5))] == [jnp.bfloat16, jnp.float32]


def test_a_part_under_one_of_flaxs_transforms_changes_nothing():
    class Outer(Scaled):
        def __call__(self, x):
            return nnx.remat(Scaled.__call__)(self, x)

    assert seqjax.serve(Outer(nnx.Param(jnp.array(2.0))))(np.float32(3)) == 6


def test_what_could_go_stale_is_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        def count(self, x):
            self.calls[...] += 1
            return x

    with pytest.raises(ValueError, match="must leave its own state alone"):
        seqjax.serve(Counter().count)(np.ones(2))
    with pytest.raises(TypeError, match=r"'weights'.* is a ndarray. Use `jax.device_put`"):
        seqjax.serve(Scaled(nnx.Param(np.ones(2))))
    model = Scaled(nnx.Param(jnp.ones(2)))
    for function in (functools.partial(model), lambda x: model(x), Scaled):
        with pytest.raises(TypeError, match="whose weights it can watch"):
            seqjax.serve(function)
    for traced in (seqjax.serve(model), lambda _: seqjax.serve(model)(np.ones(2))):
        with pytest.raises(TypeError, match="cannot run under `jit`"):
            jax.jit(traced)(np.ones(2))
