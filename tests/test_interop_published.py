"""Weights that others trained. The wheels that hold them are in the folder `$SEQJAX_WHEELS_DIR`:

pip download --no-deps --dest "$SEQJAX_WHEELS_DIR" silero-vad==6.3 Resemblyzer==0.1.4
"""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conversions import LENGTHS, run
from support import assert_close, noise

from seqjax.interop import from_onnx, from_torch

torch = pytest.importorskip("torch")


@pytest.fixture
def member(tmp_path):
    def extract(name):
        if "SEQJAX_WHEELS_DIR" not in os.environ:
            pytest.skip("SEQJAX_WHEELS_DIR is not set")
        wheels, package = Path(os.environ["SEQJAX_WHEELS_DIR"]).glob("*.whl"), name.partition("/")[0]
        (wheel,) = (each for each in wheels if each.name.lower().startswith(package))
        with zipfile.ZipFile(wheel) as archive:
            return archive.extract(name, tmp_path)

    return extract


def test_silero_onnx_matches_onnxruntime(member):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = member("silero_vad/data/silero_vad_16k_sequence.onnx")
    graph = onnx.load(path)
    (node,) = (node for node in graph.graph.node if node.op_type == "LSTM")
    graph.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [node.input[0], node.output[0]]))
    h, c = noise(2, 1, 1, 128) / 4
    feed = {"input": noise(20, 576) / 10, "h": h, "c": c}
    _, h_n, c_n, x, y = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, feed)
    model = from_onnx(path, time_major=True)
    assert_close(run(model, x, None, initial_carry=[(c[0], h[0])]), (c_n[0], h_n[0], y[:, 0]))


def test_silero_safetensors_match_pytorch(member):
    path, cell = member("silero_vad/data/silero_vad_16k.safetensors"), torch.nn.LSTMCell(128, 128)
    state = pytest.importorskip("safetensors.torch").load_file(path)
    cell.load_state_dict({name: state[f"lstm_cell.{name}"] for name in cell.state_dict()})
    x, states = noise(6, 5, 128), [None]
    for step in torch.tensor(x).unbind(1):
        states.append(cell(step, states[-1]))
    h, c = np.stack([torch.stack(each).detach().numpy() for each in states[1:]], 2)
    final, real = (np.arange(6), LENGTHS - 1), np.arange(5)[:, None] < LENGTHS[:, None, None]
    assert_close(run(from_torch(path), x), (c[final], h[final], h * real))


def test_silero_without_an_lstm_node_is_refused(member):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match=r"op15\.onnx: there is no LSTM, GRU or RNN node"):
        from_onnx(member("silero_vad/data/silero_vad_16k_op15.onnx"))


def test_resemblyzer_matches_pytorch(member):
    state = torch.load(member("resemblyzer/pretrained.pt"), map_location="cpu", weights_only=True)[
        "model_state"
    ]
    lstm, x = torch.nn.LSTM(40, 256, 3), noise(6, 5, 40) ** 2 / 100  # like a mel spectrogram
    lstm.load_state_dict({name: state[f"lstm.{name}"] for name in lstm.state_dict()})
    with torch.no_grad():
        ys, (h, c) = lstm(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), LENGTHS, True, False))
    ys, _ = torch.nn.utils.rnn.pad_packed_sequence(ys, batch_first=True)
    model = from_torch(state, prefix="lstm.")
    assert_close(
        model(x, lengths=LENGTHS, return_carry=True), ([*zip(c.numpy(), h.numpy(), strict=True)], ys.numpy())
    )
