"""`check_cell` passes sound cells, and names what is wrong with broken ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import add, make_cell, randomized

import seqjax
from seqjax import LRUCell, MinGRUCell, MinLSTMCell
from seqjax.testing import check_cell

TRANSFORMS = "jvp", "vmap", "finite differences"
pytestmark = pytest.mark.usefixtures("on_cpu")


def linear(kind):
    return randomized(jax.eval_shape(lambda: kind.init(jax.random.key(0), 3, 4)), scale=0.5)


@pytest.mark.parametrize(
    ("build", "implementation"),
    [
        (lambda: make_cell("lstm", 3, 4), "fused"),
        (lambda: make_cell("gru", 3, 4), "fused"),
        (lambda: make_cell("tanh", 3, 4), "fused"),
        (lambda: linear(MinGRUCell), "fused"),
        (lambda: linear(MinLSTMCell), "fused"),
        (lambda: linear(LRUCell), "parallel"),
        (lambda: nnx.SimpleCell(3, 4, rngs=nnx.Rngs(0)), "fused"),
    ],
    ids=["lstm", "gru", "rnn", "min-gru", "min-lstm", "lru", "nnx"],
)
def test_sound_cells(build, implementation):
    assert check_cell(build(), implementations=[implementation], skip=TRANSFORMS) == [implementation]


def test_a_function_with_tokens_a_counter_and_a_context():
    def step(carry, token, gain):
        h = jnp.tanh(carry["h"] + gain * jnp.sin(token))
        return {"h": h, "count": carry["count"] + 1}, h

    options = {"carry": {"h": 0.5, "count": 0}, "context": 0.3}
    assert check_cell(step, 9, implementations=["fused", "parallel", "xla"], **options) == ["fused", "xla"]


@jax.custom_jvp
def wrong_slope(x):
    return 2 * x


@jax.custom_vjp
def reverse_only(x):
    return 2 * x


wrong_slope.defjvps(lambda tangent, *_: tangent)
reverse_only.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
calls = itertools.count()
BROKEN = {
    "one step": lambda h, x: (h + x, h, x),
    "carry types": lambda h, x: ((h + x).astype(jnp.bfloat16), h),
    "purity": lambda h, x: add(h, x + next(calls)),
    "jit": lambda h, x: add(h, x) if x[0] > 0 else add(h, -x),
    "batch axes": lambda h, x: add(h, x - x.mean()),
    "loop": lambda h, x: add(h, jnp.log(x - x)),
    "segments": seqjax.LearnedCarry(lambda h, x: (h, x / h), start=jnp.zeros(4)),
    "gradients": lambda h, x: add(h, jnp.where(x > 0, jnp.sqrt(x), 0)),
    "finite differences": lambda h, x: add(h, wrong_slope(x)),
    "jvp": lambda h, x: add(h, reverse_only(x)),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_cells(name):
    with pytest.raises(AssertionError, match=f"fails '{name}'.*\nFix: "):
        check_cell(BROKEN[name], np.zeros(4), carry=np.ones(4), implementations=["scan"])


def test_an_nnx_cell_that_drops_units_is_impure_and_left_as_it_was():
    class Dropping(nnx.Module):
        def __init__(self):
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, h, x):
            return add(h, self.dropout(x))

    cell = Dropping()
    with pytest.raises(AssertionError, match="fails 'purity'"):
        check_cell(cell, np.zeros(4), carry=np.ones(4))
    assert cell.dropout.rngs.count[...] == 0


def test_bad_arguments():
    for options, message in [
        ({}, "Pass `x`"),
        ({"x": 0.0}, "Pass `carry`"),
        ({"skip": "jit"}, "list of names"),
        ({"implementations": "scan"}, "list of names"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_cell(add, **options)
