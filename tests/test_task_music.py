"""`seqjax music`."""

import json
import os

import mido
import numpy as np
import pytest
from flax import nnx

from seqjax.__main__ import main
from seqjax.data import LeftOutWarning, read_midi, write_midi
from seqjax.tasks.music.model import Composer, note_log_odds
from seqjax.tasks.music.splits import read_pieces
from seqjax.tasks.music.task import OPENING
from seqjax.tasks.next_step import evaluate


@pytest.mark.skipif(not os.environ.get("SEQJAX_DATA_DIR"), reason="needs the music in SEQJAX_DATA_DIR")
@pytest.mark.parametrize(
    ("name", "pieces", "baseline"),
    [
        ("jsb", (229, 76, 77), 11.09),
        ("nottingham", (694, 173, 170), 10.26),
        ("musedata", (524, 135, 124), 11.51),
        ("piano-midi", (87, 12, 25), 11.05),
    ],
)
def test_independent_notes_score_as_published(name, pieces, baseline):
    training, _, test = splits = read_pieces(name, 2)
    model = Composer("tanh", 1, steps_per_beat=1, rngs=nnx.Rngs(0))
    model.output.kernel[...] *= 0
    model.output.bias[...] += note_log_odds(training)
    assert tuple(map(len, splits)) == pieces
    assert round(evaluate(model, test), 2) == baseline


def test_a_folder_of_scales_is_learned_and_continued(tmp_path, capsys):
    for index in range(13):  # the last repeats the first
        roll = np.eye(88, dtype=bool)[40 + (index + np.arange(40)) % 12]
        write_midi(tmp_path / f"midi/{index % 2}/{index}.{'MID' if index % 2 else 'midi'}", roll)
    (tmp_path / "midi/._0.mid").write_bytes(b"a Mac's notes on the file")
    write_midi(tmp_path / "midi/.Trash/old.mid", np.eye(88))
    drums = mido.MidiTrack([mido.Message("note_on", note=36, channel=9)])
    mido.MidiFile(tracks=[drums]).save(tmp_path / "midi/drums.mid")
    (tmp_path / "midi/1").rename(tmp_path / "elsewhere")
    (tmp_path / "midi/1").symlink_to(tmp_path / "elsewhere")
    with pytest.warns(LeftOutWarning):
        assert [len(part) for part in read_pieces(str(tmp_path / "midi"), 2)] == [10, 1, 1]

    run, again = tmp_path / "run", tmp_path / "again"
    assert main(f"music --data {tmp_path / 'midi'} --cell gru --out {run} --length 8".split()) == 0
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")] == [
        f"Warning: {tmp_path / 'midi'}: left out {what}."
        for what in (
            "'.Trash/old.mid': hidden",
            "'drums.mid': under two steps of pitched notes",
            "'0/12.midi': the same notes as another file",
        )
    ]
    assert json.loads((run / "metrics.json").read_text())["test"] < 1  # 3.4 for independent notes
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(read_midi(run / "sample.mid")) > OPENING
    assert main(f"music --model {run} --out {again} --length 64".split()) == 0
    assert read_midi(again / "sample.mid")[:, 40:52].any()
