"""onnxruntime's LSTM and GRU operators. They have no gradients."""

import functools

import jax
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cases import STANDARD
from benchmarks.contenders.job import Job
from benchmarks.contenders.layouts import reordered


def model_of(problem):
    case, nodes = problem.case, []
    constants = {"shape": np.array([case.steps, case.rows, -1])}
    options = {"hidden_size": case.hidden, "direction": "bidirectional" if case.bidirectional else "forward"}
    order, more = ([0, 3, 1, 2], {}) if case.cell == "LSTM" else ([1, 0, 2], {"linear_before_reset": 1})
    for i, cells in enumerate(problem.cells):
        w, u, *biases = map(np.stack, zip(*(reordered(cell, order) for cell in cells), strict=True))
        constants |= {f"w{i}": w.mT, f"u{i}": u.mT, f"b{i}": np.hstack(biases)}
        operands = [f"x{i}", f"w{i}", f"u{i}", f"b{i}", *case.padding]
        nodes.append(helper.make_node(case.cell, operands, [f"y{i}"], **options, **more))
        if case.bidirectional:
            nodes.append(helper.make_node("Transpose", [f"y{i}"], [f"t{i}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "shape"], [f"x{i + 1}"]))
    inputs = [helper.make_tensor_value_info("x0", TensorProto.FLOAT, [case.steps, case.rows, case.inputs])]
    inputs += [helper.make_tensor_value_info(name, TensorProto.INT32, [case.rows]) for name in case.padding]
    output = helper.make_tensor_value_info(f"x{case.layers}", TensorProto.FLOAT, None)
    tensors = [numpy_helper.from_array(np.ascontiguousarray(a), name) for name, a in constants.items()]
    graph = helper.make_graph(nodes, "rnn", inputs, [output], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def jobs(problem, training):
    case = problem.case
    if (
        training
        or case.cell not in STANDARD
        or not case.padding.keys() <= {"lengths"}
        or jax.default_backend() != "cpu"
    ):
        return {}
    feed = {"x0": problem.x.swapaxes(0, 1).copy()} | {
        name: a.astype(np.int32) for name, a in case.padding.items()
    }
    session = functools.cache(lambda: onnxruntime.InferenceSession(model_of(problem).SerializeToString()))

    def run():
        return session().run(None, feed)

    return {"": Job(run, lambda: [run()[0].swapaxes(0, 1)], lambda: None)}
