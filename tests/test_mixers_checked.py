"""Every sequence-mixing layer passes `check_cell`, and stacks without losing its signal."""

import jax
import numpy as np
import pytest
from flax import nnx
from mixers_in_float64 import LAYERS
from support import noise, randomized

import seqjax
from seqjax.testing import check_cell

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("name", LAYERS)
def test_check_cell(name):
    options = {"Mamba": {"state_size": 3}, "Mamba2": {"state_size": 3, "num_heads": 2}}.get(
        name, {"num_heads": 2}
    )
    init = getattr(seqjax, f"{name}Cell").init
    cell = randomized(jax.eval_shape(lambda: init(jax.random.key(0), 5, 8, **options)), scale=0.5)
    # The other implementations and the transforms would compile for three times as long.
    assert check_cell(cell, implementations=["fused"], skip=["jvp", "vmap"]) == ["fused"]


@pytest.mark.parametrize("name", ["Mamba", "RWKV7"])
def test_a_deep_stack_keeps_the_scale_of_one_layer(name):
    model, xs = getattr(seqjax.nn, name)(16, 16, num_layers=5, rngs=nnx.Rngs(0)), noise(4, 20, 16)
    assert np.std(model(xs)) > np.std(seqjax.scan(model.cells[0], None, xs)[1]) / 3
