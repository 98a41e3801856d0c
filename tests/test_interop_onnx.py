"""From and to ONNX, against onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conversions import HIDDEN, INPUTS, LENGTHS, X, assert_loads_again, assert_same, random_model, run
from support import assert_close, make_cell, noise, randomized

import seqjax
from seqjax.interop import from_onnx, to_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper
WITH_EMPTY_ROW = np.array([5, 0, 3, 5, 2, 4], np.int32)
BOTH = {"bidirectional": True}
TWO_WAY = {"direction": "bidirectional"}


def in_onnxruntime(graph, **feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = graph.SerializeToString() if isinstance(graph, onnx.ModelProto) else graph
    return onnxruntime.InferenceSession(source, options).run(None, feed)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", BOTH | {"num_layers": 2, "peepholes": True}),
        (
            "LSTM",
            {"coupled": True, "peepholes": True, "gate_activation": "hard_sigmoid", "activation": "identity"},
        ),
        ("LSTM", BOTH | {"learn_carry": True, "use_bias": False, "merge": "product"}),
        ("GRU", BOTH | {"hidden": [5, 4], "merge": "sum"}),
        ("GRU", {"num_layers": 2, "reset_after": False, "activation": "softsign", "learn_carry": True}),
        ("RNN", BOTH | {"activation": "relu", "merge": "mean"}),
        ("RNN", BOTH | {"activation": "hard_sigmoid"}),
    ],
)
def test_exports_match_and_round_trips_are_exact(kind, options, tmp_path):
    model, path = random_model(kind, **options), tmp_path / "model.onnx"
    graph = to_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    assert [node.op_type for node in graph.graph.node].count(kind) == len(model.cells)
    x = np.where(np.arange(5)[:, None] < WITH_EMPTY_ROW[:, None, None], X, np.nan)
    carry, ys = run(model, x, WITH_EMPTY_ROW)
    assert_close(in_onnxruntime(path, x=x, lengths=WITH_EMPTY_ROW), (ys, carry))
    assert_close(in_onnxruntime(path, x=x[2:3, :3], lengths=np.int32([3]))[0], ys[2:3, :3])  # free axes
    assert_same(from_onnx(path), model)
    assert_loads_again(from_onnx(path), tmp_path)


def test_an_export_streams_and_empty_rows_keep_their_state():
    model = random_model("LSTM", num_layers=2)
    start = randomized(jax.eval_shape(lambda: run(model)[0]))
    names = [f"initial_{state}_{layer}" for layer in range(2) for state in "ch"]
    graph, feed = to_onnx(model, initial_carry=True), dict(zip(names, jax.tree.leaves(start), strict=True))
    carry, ys = run(model, lengths=WITH_EMPTY_ROW, initial_carry=start)
    assert_close(in_onnxruntime(graph, x=X, lengths=WITH_EMPTY_ROW, **feed), (ys, carry))
    assert_same(from_onnx(graph), model)


def test_an_export_is_float32_batch_first_and_without_noise():
    model = random_model(
        "GRU", num_layers=2, param_dtype=jnp.bfloat16, time_major=True, dropout=0.5, zoneout=0.5
    )
    graph = to_onnx(model)
    assert_close(in_onnxruntime(graph, x=X, lengths=LENGTHS)[0], run(from_onnx(graph))[1])
    assert_same(from_onnx(graph, dtype=jnp.bfloat16), model)


def test_what_onnx_lacks_is_refused_by_name(tmp_path):
    gru, reset_before = make_cell("gru", 3, 4), make_cell("reset-before-gru", 3, 4)
    for model, name in [
        (random_model("LSTM", projection_size=2), "projection"),
        (random_model("RNN", activation="hard_tanh"), "activation='hard_tanh'"),
        (seqjax.nn.Recurrent(gru, reset_before), "directions that differ"),
        (seqjax.nn.Recurrent(gru, make_cell("gru", 3, 5)), "directions that differ"),
    ]:
        with pytest.raises(ValueError, match=f"cannot express {name}"):
            to_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def node_graph(kind, extra="", place="initializer", **attributes):
    """One node, written without seqjax. `extra` names what else it stores: initial h, initial c, and p."""
    directions = 1 + (attributes.get("direction") == "bidirectional")
    width = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * HIDDEN
    shapes = {"w": (width, INPUTS), "r": (width, HIDDEN), "b": (2 * width,), "p": (3 * HIDDEN,)}
    arrays = {name: noise(directions, *shape) / 2 for name, shape in shapes.items()}
    arrays |= {name: noise(directions, 1, HIDDEN, seed=ord(name)).repeat(len(X), 1) for name in "hc"}
    tensors = [onnx.numpy_helper.from_array(arrays[name], name) for name in "wrb" + extra]
    operands = [
        "x",
        *"wrb",
        "lengths",
        *(name * (name in extra) for name in ("hcp" if kind == "LSTM" else "h")),
    ]
    results = ["y", "y_h", "y_c"][: 2 + (kind == "LSTM")]
    nodes = [helper.make_node(kind, operands, results, **{"hidden_size": HIDDEN} | attributes)]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)]
    inputs += [helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, None)]
    if place == "constant":
        nodes, tensors = [helper.make_node("Constant", [], [t.name], value=t) for t in tensors] + nodes, []
    if place == "branch":
        branches = {"then_branch": helper.make_graph(nodes, "then", [], outputs)}
        branches["else_branch"] = helper.make_graph(
            [helper.make_node("Identity", ["x"], [r]) for r in results], "else", [], outputs
        )
        tensors.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
        nodes = [helper.make_node("If", ["yes"], [name.upper() for name in results], **branches)]
        outputs = [
            helper.make_tensor_value_info(name.upper(), onnx.TensorProto.FLOAT, None) for name in results
        ]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"extra": "hcp", "direction": "bidirectional"}),
        ("LSTM", {"extra": "hp", "input_forget": 1, "place": "constant"}),
        ("LSTM", {"direction": "reverse", "activations": ["Softsign", "Relu", "Relu"]}),
        ("GRU", {"place": "branch"}),
        ("GRU", {"extra": "h", "linear_before_reset": 1, "direction": "reverse"}),
        ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Sigmoid"]}),
        ("RNN", {"activations": ["Relu", "Tanh"]}),
        ("RNN", TWO_WAY | {"activations": ["Tanh", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("LSTM", {"activations": ["HardSigmoid", "Elu", "Elu"]}),
        ("GRU", TWO_WAY | {"activations": ["Sigmoid", "LeakyRelu", "HardSigmoid", "Softplus"]}),
        (
            "GRU",
            TWO_WAY
            | {
                "activations": ["HardSigmoid", "ThresholdedRelu", "Affine", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.05, 1.5],
                "activation_beta": [0.4, 0.6, 0.7],
            },
        ),
    ],
)
def test_imports_match(kind, options, tmp_path):
    graph = node_graph(kind, **options)
    y, *finals = in_onnxruntime(graph, x=X.swapaxes(0, 1), lengths=LENGTHS)
    ys, carry = y.transpose(2, 0, 1, 3).reshape(*X.shape[:2], -1), list(zip(*finals[::-1], strict=True))
    model = from_onnx(graph)
    assert_close(run(model), (carry, ys))
    assert_close(in_onnxruntime(to_onnx(model), x=X, lengths=LENGTHS), (ys, carry))
    assert_loads_again(model, tmp_path)


@pytest.mark.parametrize("constants", [{}, {"activation_alpha": [0.2]}, {"activation_beta": [0.5]}])
def test_hard_sigmoid_has_onnxs_default_slope(constants):
    graph = node_graph("LSTM", hidden_size=1, activations=["HardSigmoid", "Tanh", "Tanh"], **constants)
    arrays = np.ones((1, 4, 1)), np.ones((1, 4, 1)), np.zeros((1, 8))
    for tensor, array in zip(graph.graph.initializer, arrays, strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(array), tensor.name))
    assert run(from_onnx(graph), np.ones((1, 1, 1)), [1])[1].item() == pytest.approx(0.3414, abs=1e-4)


def test_a_reversed_model_is_a_reversed_scan_and_does_not_stream():
    model, x = from_onnx(node_graph("GRU", direction="reverse"), time_major=True), X.swapaxes(0, 1)
    options = {
        "mask": noise(5, 6) > -1,
        "segment_ids": np.int32(noise(5, 6, seed=1) > 0),
        "return_states": True,
    }
    carry, ys, states = seqjax.scan(
        model.cells[0], None, x, reverse=True, time_major=True, implementation="scan", **options
    )
    assert_close(run(model, x, None, **options), (carry, ys, states))
    for call in model.step, model.stream:
        with pytest.raises(ValueError, match="cannot be streamed"):
            call(None, x)


def test_batch_first_nodes_match_the_reference():
    """onnxruntime has no layout=1, and the reference ignores lengths."""
    from onnx.reference import ReferenceEvaluator

    graph, lengths = node_graph("GRU", layout=1), np.full(len(X), 5, np.int32)
    y, _ = ReferenceEvaluator(graph).run(None, {"x": X, "lengths": lengths})
    assert_close(run(from_onnx(graph), lengths=lengths)[1], y[:, :, 0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"clip": 3.0}, "clip=3.0"),
        ({"activations": ["Sigmoid", "Tanh", "Relu"]}, "activations="),
        ({"linear_before_reset": 1}, "linear_before_reset"),  # which is a GRU's
        ({"from_a_later_opset": 1}, "from_a_later_opset"),
    ],
)
def test_what_seqjax_lacks_is_refused_by_name(attributes, message):
    with pytest.raises(ValueError, match=f"cannot express.*{message}"):
        from_onnx(node_graph("LSTM", **attributes))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "backward"}, "direction must be one of .* got 'backward'"),
        ({"direction": "Reverse"}, "direction must be one of"),
        ({"layout": 2}, "layout must be one of"),
        ({"input_forget": "no"}, "input_forget must be one of"),
        ({"hidden_size": HIDDEN + 1}, "hidden_size=5.* W must be"),
        ({"activations": ["Sigmoid", "Tanh", "Tanh", "Relu"]}, "must have 3 activations"),
        (TWO_WAY | {"activations": ["Sigmoid", "Tanh", "Tanh"]}, "must have 6 activations"),
        ({"activations": ["Gelu", "Tanh", "Tanh"]}, "one of ONNX's .* got 'Gelu'"),
        ({"activations": ["ScaledTanh", "Tanh", "Tanh"]}, "no default alpha"),
    ],
)
def test_what_is_not_in_the_specification_is_refused(attributes, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(node_graph("LSTM", **attributes))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("p", (1, 3), "P must be"), ("b", (1, 16), "B must be"), ("c", (2, 6, HIDDEN), "each row of initial_c")],
)
def test_arrays_of_the_wrong_shape_are_refused(name, shape, message):
    graph = node_graph("LSTM", name * (name != "b"))
    graph.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(noise(*shape), name))
    with pytest.raises(ValueError, match=message):
        from_onnx(graph)


def test_bad_graphs_and_files_are_refused(tmp_path):
    by_row, unstored, path = node_graph("RNN", "h"), node_graph("RNN"), tmp_path / "model.ONNX"
    by_row.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(noise(1, 6, HIDDEN), "h"))
    del unstored.graph.initializer[0]
    for graph, message in (by_row, "initial_h that differs by row"), (unstored, "W must be stored"):
        with pytest.raises(ValueError, match=message):
            from_onnx(graph)
    for content, message in (
        (b"", "no LSTM, GRU or RNN node"),
        (unstored.SerializeToString()[:-40], "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"model.ONNX.*{message}"):
            from_onnx(path)
    onnx.save(node_graph("RNN"), path, save_as_external_data=True, location="data", size_threshold=0)
    assert_same(from_onnx(path), from_onnx(node_graph("RNN")))
    (tmp_path / "data").unlink()
    with pytest.raises(ValueError, match="external data"):
        from_onnx(path)


def test_a_reshape_that_scrambles_the_directions_is_refused():
    graph = to_onnx(random_model("RNN", num_layers=2, bidirectional=True))
    _, joining, *_ = (node for node in graph.graph.node if node.op_type == "Transpose")
    joining.attribute[0].ints[:] = range(4)
    with pytest.raises(ValueError, match="Reshape lies between"):
        from_onnx(graph)


def test_a_reshape_that_mixes_time_and_batch_is_refused():
    graph = to_onnx(random_model("RNN", num_layers=2, bidirectional=True))
    for size, value in zip(graph.graph.input[0].type.tensor_type.shape.dim, X.shape, strict=True):
        size.dim_value = value
    name = next(node.input[1] for node in graph.graph.node if node.op_type == "Reshape")
    shape = next(tensor for tensor in graph.graph.initializer if tensor.name == name)
    shape.CopyFrom(onnx.numpy_helper.from_array(np.array([*X.shape[:2], 2 * HIDDEN]), name))
    with pytest.raises(ValueError, match="mixes time and batch"):
        from_onnx(graph)
