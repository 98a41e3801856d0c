"""Whole models in onnxruntime, on other shapes than those of their examples."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import ROOT, assert_close, examples, noise
from task_predictions import MODELS

import seqjax
from seqjax import heads, nn
from seqjax.__main__ import main
from seqjax.interop import to_onnx
from seqjax.interop.onnx_tracing import rewrites
from seqjax.train import load_model

EXAMPLE = np.ones((2, 7, 3), np.float32), [7, 2]
X, LENGTHS = noise(4, 5, 3), np.array([5, 0, 2, 3], np.int32)
FIXTURES = ROOT / "tests/fixtures/tasks-v1"
pytestmark = pytest.mark.filterwarnings("error:.*onnxruntime")


@pytest.fixture
def session(monkeypatch, on_cpu):
    pytest.importorskip("jax2onnx")
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "scan")  # it defines the results, and compiles fastest
    return pytest.importorskip("onnxruntime").InferenceSession


def built(make):
    """A module with random weights, which takes no compiling."""
    graph, parameters, others = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))), nnx.Param, ...)
    count = iter(range(1000))
    parameters = jax.tree.map(lambda a: jnp.asarray(noise(*a.shape, seed=next(count)) / 2), parameters)
    return nnx.merge(graph, parameters, jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), others))


def loops_in(proto):
    return [node.op_type for node in proto.graph.node if node.op_type in ("LSTM", "GRU", "RNN", "Scan")]


def shapes_of(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def pooled(model, x, lengths):
    ys = model(x, lengths=lengths)
    return [seqjax.pool(ys, mode, lengths=lengths, bidirectional=True) for mode in ("mean", "max", "final")]


def with_carry(**options):
    return lambda model, x, n: model(x, lengths=n, return_carry=True, **{k: f(x) for k, f in options.items()})


def strided(model, x, lengths):
    return model[1](model[0](x), lengths=(lengths + 1) // 2, return_carry=True)


def slices(_, x, lengths):
    last = x[jnp.arange(x.shape[0]), lengths - 1]
    return x[:, 1:], x[:, ::-1], jnp.roll(x, 1, 1), jnp.cumsum(x, 1), last, x * (lengths % 2)[:, None, None]


CASES = {
    "stack": (lambda r: nn.LSTM(3, 4, num_layers=2, bidirectional=True, rngs=r), pooled, ["LSTM"] * 2),
    "mask": (
        lambda r: nn.RNN(3, 4, bidirectional=True, merge="sum", learn_carry=True, rngs=r),
        with_carry(mask=lambda x: x[..., 0] > 0),
        ["RNN"],
    ),
    "carry": (
        lambda r: nn.LSTM(3, 3, peepholes=True, rngs=r),
        with_carry(initial_carry=lambda x: (seqjax.LSTMState(x[:, 0], 2 * x[:, 0]),)),
        ["LSTM"],
    ),
    "traced weights": (
        lambda r: nn.GRU(3, 4, rngs=r),
        lambda model, x, n: nnx.jit(lambda model: model(x, lengths=n))(nnx.clone(model)),
        ["GRU"],
    ),
    "vmap": (
        lambda r: nn.GRU(3, 4, rngs=r),
        lambda model, x, n: jax.vmap(lambda x, n: model(x, lengths=n))(x, n),
        ["Scan"],
    ),
    "convolution": (
        lambda r: nnx.List([nnx.Conv(3, 2, 3, strides=2, rngs=r), nn.GRU(2, 4, rngs=r)]),
        strided,
        ["GRU"],
    ),
    "resets": (
        lambda r: nn.GRU(3, 4, rngs=r),
        with_carry(resets=lambda x: x[..., 0] > 0, mask=lambda x: x[..., 1] > -1),
        ["Scan"] * 2,
    ),
    "another cell": (lambda r: nn.MGU(3, 4, bidirectional=True, rngs=r), with_carry(), ["Scan"] * 2),
    "projection": (
        lambda r: nn.LSTM(3, 4, projection_size=2, layer_norm=True, rngs=r),
        with_carry(),
        ["Scan"],
    ),
    "viterbi": (lambda r: nn.CRF(3, 4, rngs=r), lambda crf, x, n: crf.predict(x, lengths=n), ["Scan"] * 2),
    "slices": (lambda r: nnx.List(), slices, []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_graph_gives_the_models_results_on_other_shapes(name, session):
    make, apply, loops = CASES[name]
    model = built(make)

    def function(x, lengths):
        return apply(model, x, lengths)

    proto = to_onnx(function, inputs=(noise(2, 7, 3), [7, 2]))
    assert loops_in(proto) == loops
    results = session(proto.SerializeToString()).run(None, {"x": X, "lengths": LENGTHS})
    assert_close(results, jax.jit(function)(X, LENGTHS))


def test_a_module_is_exported_without_dropout_and_stays_in_training_mode(session):
    model = nn.GRU(3, 4, num_layers=2, dropout=0.5, time_major=True, rngs=nnx.Rngs(0))
    proto = to_onnx(model, inputs=(noise(7, 2, 3), [7, 2]), metadata={"author": "me"})
    assert not model.dropout.deterministic
    assert shapes_of(proto.graph.input) == {"x": ["time", "batch", 3], "lengths": ["batch"]}
    running = session(proto.SerializeToString())
    assert running.get_modelmeta().custom_metadata_map == {"author": "me"}
    model.eval()
    x = X.swapaxes(0, 1)
    assert_close(running.run(["y"], {"x": x, "lengths": LENGTHS}), model(x, lengths=LENGTHS))


def test_names_and_free_axes(session):
    def function(state, x, *, context, source):
        return {"x": x + context[:, None], "both": (state["h"], state["h"])}

    inputs = {"h": noise(2, 4)}, EXAMPLE[0], noise(2, 3), noise(2, 9)
    graph = to_onnx(function, inputs=inputs, axes={"source": ["batch", "words"]}).graph
    assert shapes_of(graph.input) == {
        "state_h": ["batch", 4],
        "x": ["batch", "time", 3],
        "context": ["batch", 3],
        "source": ["batch", "words"],
    }
    assert [value.name for value in graph.output] == ["both_0", "both_1", "output_x"]


def test_traces_for_export_and_for_running_never_mix(session, monkeypatch):
    """With fixed axes, `jit` sees the same shapes in both."""
    monkeypatch.delenv("SEQJAX_IMPLEMENTATION")
    model, cumsum = built(lambda r: nn.GRU(3, 4, rngs=r)), jnp.cumsum
    function = jax.jit(lambda x: model(x))
    before = function(X)
    assert loops_in(to_onnx(function, inputs=(X,), axes={"x": []})) == ["GRU"]
    assert_close(function(X), before)
    assert jnp.cumsum is cumsum


def test_a_wrong_translation_warns(session, monkeypatch):
    monkeypatch.setitem(rewrites.RULES, "sin", lambda _, a: [jnp.cos(a)])
    with pytest.warns(UserWarning, match="onnxruntime's 'y' differs"):
        to_onnx(lambda x: jnp.sin(x), inputs=(X,))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x, {"inputs": EXAMPLE}, r"names the parameters \['x'\], got 2 inputs"),
        (lambda x: x, {"inputs": (X,), "axes": {"y": []}}, r"some of the inputs \['x'\], got 'y'"),
        (lambda x: x, {"inputs": (X,), "axes": {"x": "batch"}}, "a name or None for each leading axis"),
        (lambda x: x, {"inputs": ()}, "an example of each array"),
        (lambda x: x, {"axes": {}}, "Pass `inputs=` too"),
        (lambda x: x, {"inputs": (X,), "initial_carry": True}, "export a method that takes its carry"),
        (lambda x: jax.lax.scan(lambda h, x: (h + x, x), 0j, x[:, 0, 0])[1], {"inputs": (X,)}, "complex"),
        (nnx.List(), {}, "With example `inputs=`"),
    ],
)
def test_errors(function, options, message, session):
    with pytest.raises(ValueError, match=message):
        to_onnx(function, **options)


def test_an_axis_that_cannot_be_free_gets_a_note(session):
    with pytest.raises(TypeError) as caught:
        to_onnx(lambda x: x @ jnp.ones((3, 2)), inputs=(noise(2, 3),))
    assert any("x [batch, time]. If other axes should be free" in note for note in caught.value.__notes__)


def exported(name, tmp_path, session):
    """The model of a task, and a function that runs its graph."""
    path, task = tmp_path / "model.onnx", name.partition("-")[0]
    if task in ("text", "music", "waveform"):  # these commands would also sample
        load_model(FIXTURES / f"{name}.npz", MODELS[name][0]).to_onnx(path)
    else:
        assert main([task, "--model", str(FIXTURES / f"{name}.npz"), "--onnx", str(path)]) == 0
    running = session(path)
    names = [output.name for output in running.get_outputs()]

    def run(**feed):
        return dict(zip(names, running.run(names, feed), strict=True))

    run.inputs = running.get_inputs()
    return load_model(FIXTURES / f"{name}.npz", MODELS[name][0]), run


def test_the_manuals_tagger_gives_the_same_tags_without_jax(tmp_path, session, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tagger, _ = exported("tag-crf", tmp_path, session)
    (tmp_path / "model.onnx").rename("tagger.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["tagger.onnx"]
    sentences = [
        ["It", "works", "."],
        ["the", "Incomprehensibilities", "sat", "a", "cafe\u0301", "갔다"],
        ["a"],
    ]
    program = f"import sys; sys.modules['jax'] = None\n{examples('docs/deployment.md', 'py')}"
    program += f"print(list(map(tag, {sentences!a})))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines()[-1] == str(tagger.tag(sentences))


@pytest.mark.parametrize("name", ["text-markov", "music-best", "waveform"])
def test_a_generative_task_streams(name, tmp_path, session):
    model, run = exported(name, tmp_path, session)
    x = {"t": (noise(1, 6) > 0).astype(np.int32) + 2, "m": noise(1, 6, 88) > 1, "w": noise(1, 6, 20)}[name[0]]
    types = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
    carry = {i.name: np.zeros((1, *i.shape[1:]), types[i.type]) for i in run.inputs[3:]}
    first = run(x=x[:, :2], lengths=np.int32([2]), reset=np.array([True]), **carry)
    carry = {key: first[f"next_{key}"] for key in carry}
    second = run(x=x[:, 2:], lengths=np.int32([4]), reset=np.array([False]), **carry)
    whole = jax.jit(lambda x: model.head(model.layer(x)).logits if name == "waveform" else model(None, x)[1])
    assert_close(np.concatenate([first["logits"], second["logits"]], 1), whole(x))


def test_the_other_tasks(tmp_path, session):
    ids, holes, lengths = np.int32([[3, 1, 4, 1, 5, 9, 2]]), np.int32([[0, 4, 5]]), np.int32([7])
    filler, run = exported("cloze", tmp_path, session)
    assert_close(run(ids=ids, holes=holes, lengths=lengths), jax.jit(lambda: filler(ids, holes, lengths))())

    predictor, run = exported("protein-delayed", tmp_path, session)
    chain = "".join(seqjax.tasks.protein.model.RESIDUES.decode(ids[0]))
    assert_close(
        run(ids=ids, lengths=lengths)["probabilities"][0],
        np.exp(*predictor.log_probabilities([chain])).mean(0),
    )

    recognizer, run = exported("speech", tmp_path, session)
    steps = 9 * noise(1, 7, recognizer.stride * 40)
    found = run(steps=steps, lengths=lengths)
    assert_close(found["logits"], jax.jit(lambda: recognizer(steps, lengths))())
    assert_close((found["labels"], found["label_counts"]), heads.ctc_greedy(found["logits"])[:2])


@pytest.mark.parametrize("path", ["model.npz", "missing/model.onnx"])
def test_a_bad_path_is_refused_before_training(path, tmp_path, capsys):
    assert main(["cloze", "--onnx", str(tmp_path / path)]) == 1
    assert "--onnx must name a .onnx file" in capsys.readouterr().err
