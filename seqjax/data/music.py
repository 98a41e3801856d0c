"""Piano rolls, `[time, 88]` booleans whose column 0 is MIDI note 21, in MIDI and MATLAB files."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from seqjax.data.files import is_gzipped, replacing
from seqjax.data.left_out import warn_left_out
from seqjax.data.midi import read_notes
from seqjax.extras import require

KEYS, LOWEST_NOTE, LONGEST_ROLL = 88, 21, 1_000_000
TICKS_PER_STEP, FINEST_GRID = 120, 256  # a file's header has room for 32,767 ticks a beat


def read_midi(path: str | Path, *, steps_per_beat: int = 2) -> np.ndarray:
    """The keys held at each step of a MIDI file of type 0 or 1, from its first note to its last.

    Time is counted in beats, so tempo plays no part. A note is rounded to whole steps, at least one.
    Drums (channel 10) and the pedal are ignored. A `LeftOutWarning` counts notes beyond the piano's range.
    """
    _check_grid(steps_per_beat)
    notes, ticks_per_beat = read_notes(path)
    notes[:, 0] -= LOWEST_NOTE
    on_piano = (notes[:, 0] >= 0) & (notes[:, 0] < KEYS)
    if beyond := (~on_piano).sum():
        warn_left_out(f"{path}: left out {beyond:,} of {len(notes):,} notes, beyond the piano's range.")
    notes = notes[on_piano]
    if not len(notes):
        return np.zeros((0, KEYS), bool)
    starts, ends = np.floor(notes.T[1:] * steps_per_beat / ticks_per_beat + 0.5).astype(np.int64)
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
    _check_grid(steps_per_beat)
    mido = require("mido", extra="midi")
    midi, now = mido.MidiFile(type=0, ticks_per_beat=TICKS_PER_STEP * steps_per_beat), 0
    track = midi.add_track()
    changes = np.diff((np.asarray(roll) > 0).astype(int), axis=0, prepend=0, append=0)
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


def _check_grid(steps_per_beat: int) -> None:
    if not 1 <= steps_per_beat <= FINEST_GRID:
        raise ValueError(f"A beat may have 1 to {FINEST_GRID} steps, got {steps_per_beat}. Try 2 or 4.")
