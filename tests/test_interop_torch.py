"""From and to PyTorch, against PyTorch."""

import dataclasses
import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conversions import HIDDEN, INPUTS, LENGTHS, X, assert_loads_again, assert_same, random_model, run
from flax import nnx
from support import assert_close, make_cell, noise

import seqjax
from seqjax.interop import from_torch, to_onnx, to_state_dict, to_torch

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.numpy")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
DEEP = {"num_layers": 2, "bidirectional": True}
MODULES = [
    ("LSTM", DEEP),
    ("LSTM", DEEP | {"proj_size": 2}),
    ("LSTM", {"bias": False}),
    ("GRU", DEEP),
    ("GRU", {"bias": False}),
    ("RNN", {"num_layers": 3}),
    ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
]


def module_of(kind, **options):
    """PyTorch draws its biases at random."""
    torch.manual_seed(0)
    layout = {} if kind.endswith("Cell") else {"batch_first": True}
    return getattr(torch.nn, kind)(INPUTS, HIDDEN, **layout | options)


def in_torch(module, x=X, lengths=LENGTHS):
    """The leaves of the final carry in our order, then the outputs."""
    x = torch.tensor(x).to(next(module.parameters()).dtype)
    with torch.no_grad():
        ys, finals = module(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    by_cell = zip(*finals[::-1], strict=True) if isinstance(finals, tuple) else zip(finals)
    ys, _ = torch.nn.utils.rnn.pad_packed_sequence(ys, batch_first=True)
    return [leaf.numpy() for leaves in (*by_cell, [ys]) for leaf in leaves]


@pytest.mark.parametrize(("kind", "options"), MODULES)
def test_layers_match_and_round_trips_are_exact(kind, options, tmp_path):
    module = module_of(kind, **options)
    model = from_torch(module)
    assert_close(run(model), in_torch(module))
    assert (model.in_features, model.out_features) == (INPUTS, in_torch(module)[-1].shape[-1])
    back = to_torch(model)
    assert repr(back) == repr(module)
    assert_close(in_torch(back), in_torch(module))
    assert_same(from_torch(back), model)
    before, after = module.state_dict(), back.state_dict()
    for name in before:
        names = [name.replace("hh", "ih"), name.replace("ih", "hh")] if "bias" in name else [name]
        assert torch.equal(sum(before[each] for each in names), sum(after[each] for each in names))
    safetensors.save_file(to_state_dict(model, "net.rnn"), tmp_path / "MODEL.SAFETENSORS")
    stated = getattr(module, "nonlinearity", None)
    for source in before, {f"rnn.{k}": v.numpy() for k, v in before.items()}, tmp_path / "MODEL.SAFETENSORS":
        assert_same(from_torch(source, nonlinearity=stated), model)
    assert_loads_again(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTMCell", {}), ("GRUCell", {"bias": False}), ("RNNCell", {"nonlinearity": "relu"})],
)
def test_cells_match(kind, options):
    module, h, c = module_of(kind, **options), noise(6, HIDDEN), noise(6, HIDDEN, seed=1)
    (cell,) = from_torch(module).cells
    carry, state = ((c, h), (torch.tensor(h), torch.tensor(c))) if "LSTM" in kind else (h, torch.tensor(h))
    assert type(to_torch(cell)) is type(module)
    for each in module, to_torch(cell):
        expected = jax.tree.leaves(each(torch.tensor(X[:, 0]), state))[::-1]
        assert_close(cell(carry, X[:, 0])[0], [a.detach().numpy() for a in expected])


def test_a_converted_model_trains_and_shares_no_memory():
    module = module_of("LSTM", proj_size=2)
    model, expected = from_torch(module), in_torch(module)
    with torch.no_grad():
        for tensor in (*module.parameters(), *to_torch(model).parameters()):
            tensor.zero_()
    assert_close(model(X, lengths=LENGTHS, return_carry=True), expected)
    before = jax.tree.leaves(jax.device_get(model.cells))

    def loss(model, x):
        return (model(x) ** 2).mean()

    seqjax.fit(model, loss, [X], optimizer=optax.sgd(0.1), epochs=1)
    assert all(np.any(a != b) for a, b in zip(before, jax.tree.leaves(model.cells), strict=True))


def test_the_batch_comes_first_unless_stated():
    module = module_of("GRU", batch_first=False)
    with pytest.warns(UserWarning, match="batch_first=False.*time_major=True"):
        assert not from_torch(module).time_major
    with warnings.catch_warnings(action="error"):
        assert not from_torch(module, time_major=False).time_major
        model = from_torch(module, time_major=True)
    assert_close(run(model, lengths=None)[1], module(torch.tensor(X))[0].detach().numpy())
    assert not to_torch(model).batch_first


@pytest.mark.parametrize("training", [True, False])
def test_dropout_keeps_its_rate_and_mode(training, tmp_path):
    model = from_torch(module_of("GRU", num_layers=2, dropout=0.25).train(training))
    assert (model.dropout.rate, model.dropout.deterministic) == (0.25, not training)
    assert (to_torch(model).dropout, to_torch(model).training) == (0.25, training)
    assert_loads_again(model, tmp_path)


def test_float64_is_kept_or_its_rounding_is_announced():
    module = module_of("GRU", dtype=torch.float64)
    with pytest.warns(UserWarning, match="rounded to float32"):
        from_torch(module)
    with warnings.catch_warnings(action="error"):
        assert from_torch(module, dtype="float32").cells[0].bias.dtype == jnp.float32
    with jax.enable_x64():
        model = from_torch(module)
        assert_close(run(model), in_torch(module), 1e-12)
        assert_same(from_torch(to_torch(model)), model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_stay_so_and_their_biases_add_exactly(dtype, tmp_path):
    module = module_of("GRU", dtype=getattr(torch, dtype))
    model = from_torch(module)
    assert model.cells[0].input_weights.dtype == dtype
    assert_close(run(model), in_torch(module.float()))
    assert_close(in_torch(to_torch(model)), in_torch(module))
    assert_loads_again(model, tmp_path)
    ours = random_model("GRU", param_dtype=jnp.dtype(dtype))
    safetensors.save_file(to_state_dict(ours), tmp_path / "ours.safetensors")
    assert_same(from_torch(to_torch(ours)), ours)
    assert_same(from_torch(tmp_path / "ours.safetensors"), ours)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("way", ["parametrization", "weight_norm", "spectral_norm", "prune"])
def test_derived_weights_are_read_as_they_are_now(way):
    from torch.nn.utils import parametrizations, prune

    ways = {
        "parametrization": parametrizations.weight_norm,
        "prune": lambda *a: prune.l1_unstructured(*a, 0.5),
    }
    module = module_of("RNN").eval()
    (ways.get(way) or getattr(torch.nn.utils, way))(module, "weight_hh_l0")
    with torch.no_grad():
        for tensor in module.parameters():  # as a step of training would
            tensor.add_(0.1)
    assert_close(run(from_torch(module)), in_torch(module))
    with pytest.raises(ValueError, match="pass the module itself"):
        from_torch(module.state_dict(), nonlinearity="tanh")


def test_prefixes_choose_among_layers():
    net = torch.nn.ModuleDict(
        {"rnn": module_of("GRU"), "rnn2": module_of("LSTM"), "out": torch.nn.Linear(4, 2)}
    )
    for source in net, net.state_dict():
        assert_same(from_torch(source, prefix="rnn"), from_torch(net.rnn))
        assert_same(from_torch(source, prefix="rnn2."), from_torch(net.rnn2))
        for prefix in None, "out", "absent":
            with pytest.raises(ValueError, match=r"prefix.*'rnn\.?', 'rnn2\.?'"):
                from_torch(source, prefix=prefix)


def test_bad_sources_are_refused():
    state = module_of("LSTM", num_layers=2).state_dict()
    hooked = module_of("GRU")
    hooked.register_forward_hook(lambda *_: None)
    for source, message in [
        (module_of("RNN").state_dict(), "pass nonlinearity='tanh' or 'relu'"),
        ({"model": state, "epoch": 3}, "pass the state dict inside it"),
        ({k: v for k, v in state.items() if k != "bias_hh_l1"}, r"lacks \['bias_hh_l1'\]"),
        (state | {"norm.weight": torch.ones(4)}, "norm.weight"),
        (state | {"bias_ih_l0": torch.ones(4)}, "must agree on its width"),
        (state | {"weight_ih_l1": torch.ones(16, 5)}, "layer 1 takes 5 features and gets 4"),
        (state | {"weight_hh_l0": torch.ones(8, 4)}, "1, 3 or 4 gates"),
        ({k: v.to(torch.int8) for k, v in state.items()}, "floating type, got int8"),
        (type("Mine", (torch.nn.GRU,), {})(3, 4), "got a Mine"),
        (hooked, "forward hook"),
        (3, "got a int"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            from_torch(source)
    for source in state, module_of("RNN"):
        with pytest.raises(ValueError, match=r"nonlinearity.*'relu'"):
            from_torch(source, nonlinearity="relu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.pt", "weights_only=True"),
        ("a.PTH", "weights_only=True"),
        ("a.safetensors", "is not a safetensors"),
    ],
)
def test_a_pickle_is_never_opened(name, message, tmp_path):
    (tmp_path / name).write_bytes(pickle.dumps(module_of("GRU").state_dict()))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        from_torch(str(tmp_path / name))


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("LSTM", {"peepholes": True}, "peepholes"),
        ("LSTM", {"coupled": True}, "coupled=True"),
        ("LSTM", {"gate_activation": "hard_sigmoid"}, "gate_activation='hard_sigmoid'"),
        ("LSTM", {"projection_size": 4}, "projection that is not narrower"),
        ("LSTM", {"learn_carry": True}, "learned initial carry"),
        ("LSTM", {"zoneout": 0.1}, "zoneout"),
        ("GRU", {"reset_after": False}, "reset_after=False"),
        ("GRU", {"hidden": [4, 5]}, "layers or directions that differ"),
        ("GRU", {"bidirectional": True, "merge": "sum"}, "merge='sum'"),
        ("RNN", {"activation": "sigmoid"}, "activation='sigmoid'"),
    ],
)
def test_what_pytorch_lacks_is_refused_by_name(kind, options, name):
    with pytest.raises(ValueError, match=f"cannot express.*{name}"):
        to_torch(random_model(kind, **options))


def test_what_changes_no_result_is_exported():
    plain = random_model("GRU")
    model = random_model("GRU", checkpoint=True, drop_connect=0.5, activation=jnp.tanh, precision="highest")
    model.eval()
    assert_same(from_torch(to_torch(model)), plain)


@pytest.mark.parametrize("export", [to_torch, to_onnx])
def test_options_that_no_exporter_knows_are_refused_by_name(export):
    pytest.importorskip("onnx")
    cell, later = make_cell("gru", 3, 4), random_model("GRU")
    later.new_option = True
    subclass = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Mine", [], bases=(type(cell),), frozen=True)
    )
    for model, name in [
        (random_model("LSTM", layer_norm=True), "layer_norm"),
        (random_model("GRU", layer_norm=True), "layer_norm"),
        (random_model("LSTM", clip=3.0), "clip=3.0"),
        (random_model("GRU", activation=jax.nn.gelu), "activation=.*gelu"),
        (random_model("GRU", num_layers=2, residual=True), "residual=True"),
        (random_model("GRU", bidirectional=True, merge=jnp.maximum), "merge=.*maximum"),
        (random_model("MGU"), "MGU"),
        (random_model("MinGRU"), "MinGRU"),
        (later, "new_option=True"),
        (subclass(**vars(cell)), "Mine"),
        (type("Deeper", (seqjax.nn.Recurrent,), {})(cell), "Deeper"),
        (seqjax.nn.Recurrent(seqjax.Zoneout(cell)), "Zoneout"),
        (seqjax.nn.Recurrent(nnx.eval_shape(lambda: nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))), "from_flax"),
    ]:
        with pytest.raises(ValueError, match=name):
            export(model)


def test_importing_loads_no_other_library():
    others = {"torch", "keras", "onnx", "onnxruntime", "safetensors"}
    program = f"import sys, seqjax.interop; print({others} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
