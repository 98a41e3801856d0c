"""`explain` prints the decisions of the call itself, for a step or a model."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import add, kernels_and_loops, make_cell, noise

import seqjax

pytestmark = pytest.mark.usefixtures("on_cpu")
XS = noise(2, 5, 3)


class Halving:
    """No kernel serves it: it loops for as long as its state says."""

    initial_carry = staticmethod(jnp.zeros_like)

    def __call__(self, h, x):
        h = jax.lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, h + x)
        return h, h


def headings(text):
    """The implementation and the subject of each entry."""
    return [tuple(line.split(": ")[:2]) for line in text.splitlines() if ": layer " in line]


def test_a_model_gets_an_entry_for_each_layer_and_runs_as_they_say():
    model = seqjax.nn.Recurrent([make_cell("gru", 3, 4), Halving(), make_cell("lstm", 4, 2)])
    text = seqjax.explain(model, XS, lengths=[5, 2])
    assert text.startswith("fused") and headings(text) == [
        ("fused", "layer 0 (GRUCell)"),
        ("scan", "layer 1 (Halving)"),
        ("fused", "layer 2 (LSTMCell)"),
    ]
    assert seqjax.explain(model, None, XS, lengths=[5, 2]) == text
    assert seqjax.explain(model, model.initial_carry(XS[:, 0]), XS, lengths=[5, 2]) == text
    assert len(kernels_and_loops(lambda xs: model(xs, lengths=[5, 2]), XS)[0]) == 2


def test_directions_share_an_entry_unless_they_differ():
    gru = make_cell("gru", 3, 3)
    model = seqjax.nn.Recurrent([gru, gru], [gru, Halving()], merge=jnp.maximum)
    assert headings(seqjax.explain(model, XS, truncate=2, return_states=True)) == [
        ("fused", "layer 0 (GRUCell, both directions in one loop)"),
        ("fused", "layer 1, forward (GRUCell)"),
        ("scan", "layer 1, backward (Halving)"),
    ]
    assert "both directions in turn" in seqjax.explain(model, XS, remat=True)


def test_a_larger_model_in_training_mode_is_explained_and_left_as_it_was():
    class Tagger(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(5, 3, rngs=rngs)
            self.lstm = seqjax.nn.LSTM(3, 3, num_layers=2, zoneout=0.1, dropout=0.1, rngs=rngs)

        def __call__(self, ids, lengths):
            return self.lstm(self.embed(ids), lengths=lengths)

    model = Tagger(nnx.Rngs(0))
    text = seqjax.explain(model, jax.ShapeDtypeStruct((2, 4), jnp.int32), lengths=[4, 1])
    assert headings(text) == [("fused", "layer 0 (LSTMCell)"), ("fused", "layer 1 (LSTMCell)")]
    assert model.lstm.noise.rngs.count[...] == 0


def test_a_step_that_the_named_kernel_refuses_is_explained():
    text = seqjax.explain(Halving(), None, XS, implementation="fused")
    assert text.startswith("scan: ") and "while" in text


def test_stages_add_to_the_text():
    short, long = (seqjax.explain(add, 0.0, jnp.ones(3), stages=flag) for flag in (False, True))
    assert long.splitlines()[0] == short.splitlines()[0] and len(long) > len(short)


def test_a_scan_without_inputs_and_a_model_without_layers():
    assert seqjax.explain(lambda h, _: (h / 2, h), jnp.ones(3), length=4).startswith("fused")
    with pytest.raises(ValueError, match="This Linear ran no layer"):
        seqjax.explain(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), XS)


def test_a_scan_inside_a_step_is_no_layer_and_a_compiled_step_is_heard():
    model = seqjax.nn.Recurrent(make_cell("gru", 3, 4))
    carry = model.initial_carry(XS[:, 0])
    assert seqjax.explain(model.step, carry, XS, implementation="scan").startswith("scan: as requested")
    model.step(carry, XS[:, 0])
    assert len(headings(seqjax.explain(lambda x: model.step(carry, x), XS[:, 0]))) == 1
