"""From Keras, against Keras on its JAX back end."""

import os

import jax
import numpy as np
import pytest
from conversions import HIDDEN, REAL, X, assert_loads_again, assert_same, run
from support import assert_close, randomized

from seqjax.interop import from_keras

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore:.*will therefore destroy the mask")
L = keras.layers
BLANK = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}  # drawing would compile
EVERYTHING = {"return_sequences": True, "return_state": True}


def built(layer, shape=X.shape):
    layer.build(shape)
    layer.set_weights(randomized(layer.get_weights(), scale=0.5))
    return layer


def rnn(kind, hidden=HIDDEN, **options):
    return getattr(L, kind)(hidden, **BLANK | EVERYTHING | options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rnn("LSTM", recurrent_activation="hard_sigmoid", activation="softsign"),
        lambda: rnn("GRU", reset_after=False, activation="hard_tanh"),
        lambda: rnn("GRU", use_bias=False),
        lambda: rnn("SimpleRNN", activation="relu"),
        lambda: L.RNN(
            [
                L.SimpleRNNCell(HIDDEN, name, **BLANK)
                for name in ("softplus", "elu", "gelu", "leaky_relu", "selu", "swish")
            ],
            **EVERYTHING,
        ),
        lambda: L.Bidirectional(rnn("LSTM"), backward_layer=rnn("LSTM", 5, go_backwards=True)),
        lambda: L.Bidirectional(rnn("GRU"), "sum"),
        lambda: L.Bidirectional(rnn("SimpleRNN", activation=None), "ave"),
        lambda: L.Bidirectional(rnn("SimpleRNN", activation="sigmoid"), "mul"),
        lambda: L.RNN([L.GRUCell(5, **BLANK), L.SimpleRNNCell(HIDDEN, **BLANK)], **EVERYTHING),
    ],
)
def test_layers_match(make, tmp_path):
    layer = built(make())
    ys, *finals = jax.jit(lambda x, mask: layer(x, mask=mask))(X, REAL)
    model = from_keras(layer)
    carry, ours = run(model)
    assert_close(ours, np.where(REAL[..., None], ys, 0))
    in_their_order = jax.tree.map(
        lambda s: s[::-1] if hasattr(s, "c") else s, carry, is_leaf=lambda s: hasattr(s, "c")
    )
    assert_close(in_their_order, finals)
    assert_loads_again(model, tmp_path)


def test_a_sequential_model_keeps_its_dropout_for_training(tmp_path):
    options = {"return_state": False, "dropout": 0.1, "recurrent_dropout": 0.2}
    layers = [rnn("GRU", **options), L.Dropout(0.3), rnn("LSTM", **options)]
    sequential = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    sequential.set_weights(randomized(sequential.get_weights(), scale=0.5))
    model = from_keras(sequential)
    assert_close(run(model, lengths=None)[1], jax.jit(sequential)(X))
    assert [model.settings[name] for name in ("input_dropout", "recurrent_dropout", "dropout")] == [
        0.1,
        0.2,
        0.3,
    ]
    assert_same(from_keras([layers[0].cell, layers[2]]), model)
    assert_loads_again(model, tmp_path)
    with pytest.warns(UserWarning, match="dropout of .* left out"):
        from_keras([layers[0], built(rnn("GRU"), (6, 5, HIDDEN))])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: built(rnn("GRU", go_backwards=True)), "go_backwards=True"),
        (lambda: built(L.Bidirectional(rnn("GRU"), None)), "merge_mode=None"),
        (lambda: built(rnn("GRU", activation="softmax")), "activation=softmax"),
        (lambda: [L.RNN([L.GRUCell(2), L.GRUCell(2)]), L.Dropout(0.5), rnn("GRU")], "Dropout beside"),
        (lambda: built(rnn("GRU", recurrent_activation=jax.nn.sigmoid)), "recurrent_activation="),
        (
            lambda: L.Bidirectional(L.RNN([L.GRUCell(2), L.GRUCell(2)])),
            "StackedRNNCells inside Bidirectional",
        ),
        (lambda: [built(L.Bidirectional(rnn("GRU"))), built(rnn("GRU"), (6, 5, 8))], "number of directions"),
        (lambda: [built(rnn("GRU")), L.Dense(2)], "got a Dense"),
        (lambda: L.ConvLSTM1D(2, 3), "got a ConvLSTM1D"),
        (lambda: type("LSTM", (L.LSTM,), {"__module__": __name__})(2), "exactly Keras 3's"),
        (lambda: rnn("GRU"), "no weights yet"),
    ],
)
def test_what_seqjax_lacks_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        from_keras(make())
