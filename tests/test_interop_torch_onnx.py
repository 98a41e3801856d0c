"""The ONNX graphs that PyTorch's two exporters write, against the modules that they came from."""

import io

import pytest
from conversions import HIDDEN, INPUTS, LENGTHS, X, assert_same, run
from support import assert_close, noise

from seqjax.interop import from_onnx, from_torch

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = {"bidirectional": True}


def exported_by_torch(forward, *modules, dynamo=False, free=False, **options):
    """The graph of `forward(modules, x, lengths)`. With `free`, the size of the batch is not fixed."""
    net = type("Net", (torch.nn.ModuleList,), {"forward": lambda net, x, lengths: forward(net, x, lengths)})(
        modules
    ).eval()
    inputs, file = (torch.tensor(X), torch.tensor(LENGTHS)), io.BytesIO()
    if dynamo:
        pytest.importorskip("onnxscript")
        shapes = ({0: torch.export.Dim.DYNAMIC}, None) if free else None
        return torch.onnx.export(net, inputs, dynamic_shapes=shapes, verbose=False, **options)
    axes = {"x": {0: "batch"}} if free else None
    torch.onnx.export(net, inputs, file, dynamo=False, input_names=["x"], dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())


def padded(net, x, lengths, start=None):
    return net[0](x, start)[0]


def packed(net, x, lengths, start=None):
    ys, _ = net[0](torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), start)
    return torch.nn.utils.rnn.pad_packed_sequence(ys, True)[0]


@pytest.mark.parametrize("folding", [True, False])
@pytest.mark.parametrize("forward", [padded, packed])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_older_exporter_gives_the_modules_weights(kind, forward, folding):
    options = {"nonlinearity": "relu", "bias": False} if kind == "RNN" else {"bidirectional": kind == "LSTM"}
    module = getattr(torch.nn, kind)(INPUTS, HIDDEN, 3, batch_first=True, **options)
    graph = exported_by_torch(forward, module, do_constant_folding=folding)
    assert_same(from_onnx(graph), from_torch(module))


def test_the_oldest_opset_gives_the_modules_weights():
    module = torch.nn.LSTM(INPUTS, HIDDEN, 2, batch_first=True)
    assert_same(from_onnx(exported_by_torch(padded, module, opset_version=7)), from_torch(module))


def last_state(net, x, lengths):
    return net[0](x)[1][-1]


def from_a_given_state(net, x, lengths):
    return net[0](x, x[:, :HIDDEN, :2].permute(2, 0, 1))[0]


@pytest.mark.parametrize(
    ("kind", "options", "forward", "exporter"),
    [
        ("LSTM", BOTH | {"num_layers": 2}, padded, {"free": True}),
        ("RNN", BOTH | {"num_layers": 2}, padded, {"free": True}),  # which it unrolls
        ("RNN", {"num_layers": 2, "nonlinearity": "relu", "bias": False}, last_state, {}),
        ("RNN", BOTH, from_a_given_state, {"optimize": False}),
    ],
)
def test_the_default_exporter_gives_the_modules_weights(kind, options, forward, exporter):
    module = getattr(torch.nn, kind)(INPUTS, HIDDEN, batch_first=True, **options)
    program = exported_by_torch(forward, module, dynamo=True, **exporter)
    assert_same(from_onnx(program), from_torch(module))


def with_a_learned_state(forward, spread, module, **exporter):
    """A graph whose module starts from parameters, and its outputs."""
    shape = module.num_layers * (1 + module.bidirectional), 1, HIDDEN
    states = torch.nn.ParameterList(torch.tensor(noise(*shape, seed=seed)) for seed in range(2))

    def started(net, x, lengths):
        h, c = (spread(state, x.shape[0]) for state in net[1])
        return forward(net, x, lengths, (h, c) if module.mode == "LSTM" else h)

    expected = started([module, states], torch.tensor(X), torch.tensor(LENGTHS)).detach()
    return exported_by_torch(started, module, states, **exporter), expected


def repeated(state, rows):
    return state.repeat(1, rows, 1)


def expanded(state, rows):
    return state.expand(-1, rows, -1).contiguous()


@pytest.mark.parametrize(
    ("kind", "forward", "spread", "exporter"),
    [
        ("LSTM", padded, expanded, {"free": True}),
        ("GRU", padded, repeated, {"free": True, "dynamo": True}),
        ("GRU", packed, repeated, {}),
        ("RNN", packed, expanded, {"free": True}),
    ],
)
def test_a_learned_initial_state_is_kept(kind, forward, spread, exporter):
    module = getattr(torch.nn, kind)(INPUTS, HIDDEN, 2, batch_first=True, bidirectional=kind == "LSTM")
    graph, expected = with_a_learned_state(forward, spread, module, **exporter)
    assert_close(run(from_onnx(graph), lengths=LENGTHS if forward is packed else None)[1], expected)


def test_a_state_that_is_looked_up_by_an_input_is_the_callers():
    module, table = torch.nn.GRU(INPUTS, HIDDEN, batch_first=True), torch.nn.Embedding(6, HIDDEN)
    graph = exported_by_torch(lambda net, x, ids: net[0](x, net[1](ids)[None])[0], module, table)
    assert_same(from_onnx(graph), from_torch(module))


def test_what_the_default_exporter_loses_is_refused():
    projecting = torch.nn.LSTM(INPUTS, HIDDEN, proj_size=2, batch_first=True)
    with pytest.raises(ValueError, match=r"proj_size.*from_torch"):
        from_onnx(exported_by_torch(padded, projecting, dynamo=True, free=True))
    plain = torch.nn.RNN(INPUTS, HIDDEN, batch_first=True)
    with pytest.raises(ValueError, match="dynamo=False"):  # it stores only the state's product with U
        from_onnx(with_a_learned_state(padded, repeated, plain, dynamo=True)[0])


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x, ys, h: [ys.relu()], "Relu lies between"),
        (lambda x, ys, h: [ys.transpose(0, 1)], r"reads that node's outputs as \['batch', 'time'"),
        (lambda x, ys, h: [ys.reshape(5, 6, 3)], "Reshape lies between"),
        (lambda x, ys, h: [x], "does not read"),
        (lambda x, ys, h: [ys, (h, h)], "initial state comes from a recurrent node"),
    ],
)
def test_nodes_that_are_no_stack_must_be_chosen(between, reason):
    modules = torch.nn.GRU(3, 3), torch.nn.LSTM(3, 3)

    def forward(net, x, _):
        ys, h = net[0](x)
        return net[1](*between(x, ys, h))[0], h

    graph = exported_by_torch(forward, *modules)
    with pytest.raises(ValueError, match=f"{reason}.*nodes=.*0: GRU.*1: LSTM"):
        from_onnx(graph)
    name = next(node.name for node in graph.graph.node if node.op_type == "LSTM")
    for nodes, module in zip((0, name), modules, strict=True):
        assert_same(from_onnx(graph, nodes=nodes), from_torch(module, time_major=False))
    with pytest.raises(ValueError, match="nodes must be among"):
        from_onnx(graph, nodes=[2])
