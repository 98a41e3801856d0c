"""Bad input gets an error that names the rule and what was received."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import add, make_cell

import seqjax

XS, ZEROS = np.ones((2, 3, 4), np.float32), np.zeros((2, 4), np.float32)


def drops(h, x):
    return add(h, x * jax.random.bernoulli(jax.random.key(0), jax.nn.sigmoid(x)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [4, 1]}, "between 0 and the 3 steps of xs, got 4"),
        ({"lengths": [-1, 1]}, "got -1"),
        ({"lengths": np.array([2**32 + 1, 1])}, "got 4294967297"),
        ({"lengths": [1, 2, 3]}, r"in shape \(2,\); got int64 of shape \(3,\)"),
        ({"lengths": [1.5, 2]}, "one integer for each sequence"),
        ({"lengths": np.ones((2, 3, 4), int)}, "3 batch axes and a time axis"),
        (
            {"mask": np.ones((3, 2), bool)},
            r"mask must hold one boolean for each step of xs, in shape \(2, 3\)",
        ),
        ({"mask": np.full((2, 3), -np.inf)}, "mask must be True or 1 at real steps"),
        ({"segment_ids": np.ones((2, 3))}, "segment_ids must hold one integer"),
        ({"batch_ndim": -1}, "-1 batch axes"),
        ({"xs": XS.astype(int)}, "ambiguous"),
        ({"xs": [1.0, 2.0]}, "xs must be an array"),
        ({"xs": (XS, XS[:, :2])}, "same batch and time axes"),
        ({"carry": None}, "no `initial_carry"),
        ({"carry": ZEROS[:1]}, r"carry must start with the batch axes of xs, \(2,\)"),
        ({"carry": ZEROS[:, :1]}, r"'?\[1\]'? became '?\[4\]"),
        ({"carry": ZEROS.astype(np.int32)}, "turns int32 into float32"),
        ({"context": np.ones(5)}, "context must start with the batch axes"),
        ({"step": lambda h, x: h + x}, r"must return a pair \(carry, y\)"),
        ({"step": lambda h, x: ((h, h), h)}, "must keep its structure"),
        ({"step": drops}, "a key that it closes over"),
        ({"step": lambda h, x: jax.lax.cond(x[0] > 0, drops, add, h, x)}, "a key that it closes over"),
    ],
)
def test_scan(changes, message, implementation):
    with pytest.raises(ValueError, match=message):
        seqjax.scan(**{"step": add, "carry": ZEROS, "xs": XS, "implementation": implementation} | changes)


def gru(**options):
    return seqjax.nn.GRU(4, 5, rngs=nnx.Rngs(0), **options)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: seqjax.scan(add, ZEROS, XS, implementation="cuda"),
            "implementation must be one of .* 'cuda'",
        ),
        (
            lambda: seqjax.scan(lambda h, x: (jax.lax.lgamma(h), h), ZEROS, XS, implementation="fused"),
            "no `lgamma`",
        ),
        (
            lambda: seqjax.scan(lambda h, x: (h * h.astype("float16"), h), ZEROS, XS, implementation="fused"),
            "no float16",
        ),
        (lambda: seqjax.scan(make_cell("gru", 3, 4), None, XS), r"inputs of 3 features, .* shape \(4,\)"),
        (lambda: seqjax.scan(make_cell("gru", 4, 5), ZEROS, XS), "a state of 5 features"),
        (lambda: seqjax.scan(make_cell("lstm", 4, 4), ZEROS, XS), r"a pair \(c, h\)"),
        (lambda: seqjax.bidirectional(add, add, (ZEROS, ZEROS), XS, merge="max"), "merge must be one of"),
        (lambda: seqjax.bidirectional(add, add, ZEROS, XS), r"a pair \(forward, backward\)"),
        (
            lambda: seqjax.bidirectional(
                make_cell("gru", 4, 1), make_cell("gru", 4, 2), None, XS, merge="sum"
            ),
            "one shape",
        ),
        (lambda: gru()(XS, lengths=2), "got a single one"),
        (lambda: seqjax.pool(XS, "sum"), "mode must be one of"),
        (lambda: seqjax.pool(XS, "final"), "needs `bidirectional=True` or `False`"),
        (
            lambda: seqjax.RNNCell.init(jax.random.key(0), 2, 3, activation="gelu"),
            "activation must be one of",
        ),
        (lambda: seqjax.LSTMCell.init(jax.random.key(0), 2, 0), "positive integers, got 2 and 0"),
        (lambda: gru(num_layers=0), "num_layers must be a positive integer"),
        (lambda: gru(dropout=1.0), "below 1"),
        (lambda: gru(implementation="fast"), "implementation must be one of"),
        (lambda: gru(num_layers=2)(XS, initial_carry=(ZEROS,)), "each of the 2 layers, got 1"),
    ],
)
def test_other_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_environment_variables(monkeypatch):
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "quick")
    with pytest.raises(ValueError, match="SEQJAX_IMPLEMENTATION must be one of"):
        seqjax.scan(add, ZEROS, XS)


def test_a_linen_cell_must_be_bound():
    from flax import linen

    with pytest.raises(TypeError, match=r"bare GRUCell\. Pass `cell\.bind"):
        seqjax.scan(linen.GRUCell(3), None, jnp.ones((2, 4, 3)))
