"""MIDI files."""

import struct

import mido
import numpy as np
import pytest

from seqjax.data import LeftOutWarning, read_midi, read_piano_rolls, write_midi

pytestmark = pytest.mark.filterwarnings("error::seqjax.data.LeftOutWarning")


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
    with pytest.warns(LeftOutWarning, match="1 of 5 notes, beyond the piano"):
        assert notes(read_midi(path)) == [[60], [48, 60], [48], [48, 62]]


def chunk(name, content, excess=0):
    return name + struct.pack(">I", max(len(content) + excess, 0)) + content


def midi(*tracks, extra=b"", count=None, excess=0, after=b""):
    """A file whose header has this `count`, and whose tracks' lengths are wrong by `excess`."""
    header = chunk(b"MThd", struct.pack(">3H", 1, len(tracks) if count is None else count, 96))
    return header + extra + b"".join(chunk(b"MTrk", bytes.fromhex(t), excess) + after for t in tracks)


TWICE = "00903c40 603c00 303c40 303c00 00ff2f00"  # middle C for a beat, a rest, and for half a beat
PARTS = "00903c40 603c00 00ff2f00", "8110903c40 303c00 00ff2f00"  # the same in two tracks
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
    "pressed twice, then released twice": midi("00903c40 003c40 603c00 303c40 303c00 603c00"),
    "struck again before the release": midi("00903c40 303c40 003c00 303c00 303c40 303c00"),
    "struck again for no time": midi("00903c40 303c40 303c00 303c40 103c40 003c00 7fff2f00"),
    "a note of no length, and a late release": midi("00903c40 603c00 303c40 003c00 7f3c00"),
    "all notes off": midi("00903c40 60b07b00 30903c40 30b07800 7fff2f00"),
    "held to the end of the track": midi("00903c40 603c00 303c40 30ff2f00"),
    "one channel on two ports": midi("00ff210101" + TWICE, "00903c40 303c00"),
    "empty events": midi("00ff5100 00ff5900 00f000 00ff2100" + TWICE),
    "empty tracks": midi("", "00ff2f00", TWICE, ""),
    "clock bytes": midi("00f8 00f20000 00903c40 30fe 303c00 303c40 303c00"),
    "ended twice": midi(*(part + "00ff2f00" for part in PARTS)),
    "tracks declared too long": midi(*PARTS, excess=3),
    "tracks without the end that they count": midi(*(part[:-6] for part in PARTS), excess=3),
    "the last byte missing": midi(TWICE)[:-1],
    "tracks declared far too long": midi(*PARTS, excess=2**31),
    "tracks declared too short": midi(*PARTS, excess=-7),
    "tracks declared empty": midi(*PARTS, excess=-99),
    "padded tracks": midi(*PARTS, after=b"\0"),
    "too few tracks counted": midi(*PARTS, count=1),
    "no tracks counted": midi(*PARTS, count=0),
    "a vendor's chunk counted": midi(*PARTS, count=3, extra=chunk(b"XFIH", b"MTrk\x90\x40\x40")),
    "a vendor's chunk declared too long": midi(*PARTS, extra=chunk(b"XFIH", b"abc", excess=3)),
    "a vendor's chunks after long tracks": midi(*PARTS, excess=3, after=chunk(b"XFKM", b"abc")),
    "a track's name in a text": midi("00ff0104 4d54726b" + TWICE) + b"\x1a",
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_midi_as_programs_save_it(name, tmp_path):
    (tmp_path / "a.mid").write_bytes(AS_SAVED[name])
    assert notes(read_midi(tmp_path / "a.mid")) == [[60], [60], [], [60]]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (midi(TWICE, count=2), "counts 2 tracks, but it has 1"),
        (midi(TWICE) + midi("00904040 604000"), "outside its tracks"),
        (midi(TWICE + "00904040 604000"), "outside its tracks"),
    ],
    ids=["a missing track", "a second piece", "notes after the end"],
)
def test_what_a_player_would_not_sound_is_told(content, warning, tmp_path):
    (tmp_path / "a.mid").write_bytes(content)
    with pytest.warns(LeftOutWarning, match=warning):
        assert notes(read_midi(tmp_path / "a.mid")) == [[60], [60], [], [60]]


def test_an_event_longer_than_its_track_does_not_hide_notes(tmp_path):
    (tmp_path / "a.mid").write_bytes(midi("00ff017f" + TWICE))
    with pytest.raises(ValueError, match=r"byte 26: .*ends within an event"):
        read_midi(tmp_path / "a.mid")


def test_a_written_roll_reads_back(tmp_path):
    roll = np.random.default_rng(0).random((30, 88)) < 0.2
    roll[10:13] = False
    write_midi(tmp_path / "a.mid", roll, steps_per_beat=3)
    np.testing.assert_array_equal(read_midi(tmp_path / "a.mid", steps_per_beat=3), roll)


def test_bad_files_are_named(tmp_path):
    whole = save(tmp_path / "a.mid", [on(60), off(60, 96)]).read_bytes()
    for content in [whole[:size] for size in range(len(whole) - 4)] + [b"not music at all"]:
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
