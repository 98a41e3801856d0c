"""Piano rolls, `[time, 88]` booleans whose column 0 is MIDI note 21, in MIDI and MATLAB files."""

import collections
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.data.files import is_gzipped, replacing
from seqjax.extras import require

KEYS, LOWEST_NOTE, DRUMS = 88, 21, 9
LARGEST_FILE, LONGEST_ROLL = 10 * 2**20, 1_000_000  # bytes, and steps
TICKS_PER_STEP = 120


def read_midi(path: str | Path, *, steps_per_beat: int = 2) -> np.ndarray:
    """The keys held at each step of a MIDI file of type 0 or 1, from its first note to its last.

    Time is counted in beats, so tempo plays no part. A note is rounded to whole steps, at least one.
    Drums (channel 10), the pedal and notes beyond the piano's range are left out.
    """
    if steps_per_beat < 1:
        raise ValueError(f"steps_per_beat must be at least 1, got {steps_per_beat}.")
    midi = _open_midi(path)
    notes = np.array([note for track in midi.tracks for note in _notes(track)], np.int64).reshape(-1, 3)
    if not len(notes):
        return np.zeros((0, KEYS), bool)
    starts, ends = np.floor(notes.T[1:] * steps_per_beat / midi.ticks_per_beat + 0.5).astype(np.int64)
    starts, ends = np.stack([starts, np.maximum(ends, starts + 1)]) - starts.min()
    if ends.max() > LONGEST_ROLL:
        raise ValueError(f"{path}: a piece may last {LONGEST_ROLL:,} steps, got {ends.max():,}. Split it.")
    roll = np.zeros((ends.max(), KEYS), bool)
    for key, start, end in zip(notes[:, 0], starts, ends, strict=True):
        roll[start:end, key] = True
    return roll


def write_midi(path: str | Path, roll: np.ndarray, *, steps_per_beat: int = 2) -> None:
    """Write a piano roll at 120 beats a minute. A key that stays down is one note."""
    if np.shape(roll)[1:] != (KEYS,):
        raise ValueError(f"A piano roll must have the shape [time, {KEYS}], got {list(np.shape(roll))}.")
    mido = require("mido", extra="midi")
    midi, now = mido.MidiFile(type=0, ticks_per_beat=TICKS_PER_STEP * steps_per_beat), 0
    track, changes = (
        midi.add_track(),
        np.diff((np.asarray(roll) > 0).astype(int), axis=0, prepend=0, append=0),
    )
    for step, key in np.argwhere(changes).tolist():
        kind = "note_on" if changes[step, key] > 0 else "note_off"
        track.append(mido.Message(kind, note=LOWEST_NOTE + key, time=TICKS_PER_STEP * (step - now)))
        now = step
    with replacing(path) as file:
        midi.save(file=file)


def read_piano_rolls(path: str | Path) -> tuple[list[np.ndarray], ...]:
    """The training, validation and test pieces of a `.mat` file in the form of the named music data sets."""
    import scipy.io  # slow to import, and needed only here

    with (gzip.open if is_gzipped(path) else open)(path, "rb") as file:
        try:
            cells = scipy.io.loadmat(file)
            return tuple(
                [roll > 0 for roll in cells[f"{part}data"].ravel()] for part in ("train", "valid", "test")
            )
        except (
            scipy.io.matlab.MatReadError,
            KeyError,
            IndexError,
            ValueError,
            OSError,
            EOFError,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{path}: expected a MATLAB file with traindata, validdata and testdata ({error}). "
                "Copy it again."
            ) from error


def _open_midi(path: str | Path) -> Any:
    mido = require("mido", extra="midi")
    if (size := Path(path).stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path}: a MIDI file may have {LARGEST_FILE:,} bytes, got {size:,}. Split it.")
    with open(path, "rb") as file:
        try:
            midi = mido.MidiFile(file=file, clip=True)
        except (EOFError, OSError, ValueError, LookupError, mido.KeySignatureError) as error:
            raise ValueError(
                f"{path}, byte {file.tell()}: not a complete MIDI file ({str(error) or 'it ends too soon'}). "
                "Copy it again, or take it out of the folder."
            ) from error
    if midi.type == 2 or midi.ticks_per_beat <= 0:
        got = "type 2" if midi.type == 2 else "no beats"
        raise ValueError(
            f"{path}: MIDI must be of type 0 or 1 and timed in beats, got {got}. Export it again."
        )
    return midi


def _notes(track: Any) -> Iterator[tuple[int, int, int]]:
    """The key, first tick and last tick of each note. One that is never released ends with its track."""
    held: dict[tuple[int, int], collections.deque[int]] = collections.defaultdict(collections.deque)
    now = 0
    for message in track:
        now += message.time
        if message.type not in ("note_on", "note_off") or message.channel == DRUMS:
            continue
        if 0 <= (key := message.note - LOWEST_NOTE) < KEYS:
            if message.type == "note_on" and message.velocity:
                held[message.channel, key].append(now)
            elif held[message.channel, key]:
                yield key, held[message.channel, key].popleft(), now
    yield from ((key, start, now) for (_, key), starts in held.items() for start in starts)
