"""onnxruntime's LSTM and GRU operators. They have no gradients."""

import functools

import jax
import numpy as np
import onnxruntime

from benchmarks.cases import STANDARD
from benchmarks.contenders.job import Job
from seqjax.interop.onnx_export import Graph


def model_of(problem):
    """Leaner than `to_onnx`'s graph: time-major, of fixed shape, with no final states or unused lengths."""
    case, graph = problem.case, Graph()
    x = graph.take("x0", [case.steps, case.rows, case.inputs])
    lengths = graph.take("lengths", [case.rows], np.int32) if case.padding else ""
    for cells in problem.cells:
        (y,) = graph.add_recurrence(cells, finals=False, X=x, sequence_lens=lengths)
        y = graph.add("Transpose", y, perm=[0, 2, 1, 3]) if case.bidirectional else y
        x = graph.add("Reshape", y, [case.steps, case.rows, -1])
    graph.give("y", x, None)
    return graph.to_model()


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
