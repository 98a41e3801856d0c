"""MIDI files, and `seqjax music`."""

import json
import os
import struct

import mido
import numpy as np
import pytest
from flax import nnx

from seqjax.__main__ import main
from seqjax.data import read_midi, read_piano_rolls, write_midi
from seqjax.tasks import music
from seqjax.tasks.next_step import evaluate


def on(note, time=0, **options):
    return mido.Message("note_on", note=note, time=time, **options)


def off(note, time=0, **options):
    return mido.Message("note_off", note=note, time=time, **options)


def save(path, *tracks, **options):
    mido.MidiFile(tracks=list(map(mido.MidiTrack, tracks)), **{"ticks_per_beat": 96} | options).save(path)
    return path


def notes(roll):
    return [(np.flatnonzero(step) + 21).tolist() for step in roll]


@pytest.mark.parametrize("kind", [0, 1])
def test_midi_with_tempo_changes_drums_and_sloppy_notes(kind, tmp_path):
    tracks = [
        [mido.MetaMessage("set_tempo", tempo=tempo, time=100) for tempo in (300_000, 900_000)],
        [on(60, 98), on(60, 90, velocity=0), on(62, 50), off(62, 3), off(70), on(5), off(5, 9)],
        [
            on(60, 96, channel=1),
            off(60, 48, channel=1),
            on(48, channel=1),
            off(99, 144),
        ],  # 48 is never released
        [on(36, channel=9), off(36, 96, channel=9)],
    ]
    path = save(tmp_path / "a.mid", *(tracks if kind else [mido.merge_tracks(tracks)]), type=kind)
    assert notes(read_midi(path)) == [[60], [48, 60], [48], [48, 62]]


def chunk(name, content):
    return name + struct.pack(">I", len(content)) + content


def midi(*tracks, extra=b""):
    header = chunk(b"MThd", struct.pack(">3H", 1, len(tracks), 96))
    return header + extra + b"".join(chunk(b"MTrk", bytes.fromhex(track)) for track in tracks)


TWICE = "00903c40 603c00 303c40 303c00 00ff2f00"  # middle C for a beat, a rest, and for half a beat
AS_SAVED = {
    "running status": midi(TWICE),
    "unknown chunk": midi(TWICE, extra=chunk(b"XFIH", b"abc")),
    "RIFF": b"RIFF\x35\0\0\0RMIDdata\x29\0\0\0" + midi(TWICE),
    "trailing bytes": midi(TWICE + "00") + b"\x1a" * 9,
    "bad key and time code": midi("00ff590210ff 00ff54050070000000" + TWICE),
    "other events": midi("00c005 00903c40 30ff080161 10f0027ef7 203c00 10d001 10e00040 10903c40 303c00"),
    "releases in another track": midi("00903c40 81103c40", "60803c00 603c00"),
    "pressed twice": midi("00903c40 003c40 603c00 303c40 303c00"),
    "released twice": midi("00803c00" + TWICE),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_midi_as_programs_save_it(name, tmp_path):
    (tmp_path / "a.mid").write_bytes(AS_SAVED[name])
    assert notes(read_midi(tmp_path / "a.mid")) == [[60], [60], [], [60]]


def test_a_written_roll_reads_back(tmp_path):
    roll = np.random.default_rng(0).random((30, 88)) < 0.2
    roll[10:13] = False
    write_midi(tmp_path / "a.mid", roll, steps_per_beat=3)
    np.testing.assert_array_equal(read_midi(tmp_path / "a.mid", steps_per_beat=3), roll)


def test_bad_files_are_named(tmp_path):
    whole = save(tmp_path / "a.mid", [on(60), off(60, 96)]).read_bytes()
    for content in [whole[:size] for size in range(len(whole))] + [b"not music at all"]:
        (tmp_path / "a.mid").write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.mid, byte \d+: not a complete MIDI file"):
            read_midi(tmp_path / "a.mid")
        with pytest.raises(ValueError, match=r"a\.mid: expected a MATLAB file"):
            read_piano_rolls(tmp_path / "a.mid")
    with pytest.raises(ValueError, match="1 to 256 steps"):
        read_midi(tmp_path / "a.mid", steps_per_beat=480)
    with pytest.raises(ValueError, match="type 0 or 1"):
        read_midi(save(tmp_path / "b.mid", [on(60)], type=2))
    with pytest.raises(ValueError, match="may last 1,000,000 steps"):
        read_midi(save(tmp_path / "c.mid", [on(60), off(60, 2**27)], ticks_per_beat=1))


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
    training, _, test = splits = music.read_pieces(name, 2)
    model = music.Composer("tanh", 1, steps_per_beat=1, rngs=nnx.Rngs(0))
    model.output.kernel[...] *= 0
    model.output.bias[...] += music.note_log_odds(training)
    assert tuple(map(len, splits)) == pieces
    assert round(evaluate(model, test), 2) == baseline


def test_a_folder_of_scales_is_learned_and_continued(tmp_path, capsys):
    for index in range(13):  # the last repeats the first
        roll = np.eye(88, dtype=bool)[40 + (index + np.arange(40)) % 12]
        write_midi(tmp_path / f"midi/{index % 2}/{index}.{'MID' if index % 2 else 'midi'}", roll)
    (tmp_path / "midi/._0.mid").write_bytes(b"a Mac's notes on the file")
    write_midi(tmp_path / "midi/.Trash/old.mid", np.eye(88))
    save(tmp_path / "midi/drums.mid", [on(36, channel=9)])
    assert [len(part) for part in music.read_pieces(str(tmp_path / "midi"), 2)] == [10, 1, 1]
    assert "drums.mid is left out" in capsys.readouterr().err

    run, again = tmp_path / "run", tmp_path / "again"
    assert main(f"music --data {tmp_path / 'midi'} --cell gru --out {run} --length 8".split()) == 0
    assert json.loads((run / "metrics.json").read_text())["test"] < 1  # 3.4 for independent notes
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(read_midi(run / "sample.mid")) > music.OPENING
    assert main(f"music --model {run} --out {again} --length 64".split()) == 0
    assert read_midi(again / "sample.mid")[:, 40:52].any()
