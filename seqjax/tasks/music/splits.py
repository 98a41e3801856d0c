"""The data of `seqjax music`, split for training, validation and the test."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data import files_below, read_midi, read_piano_rolls, warn_of_files
from seqjax.tasks.options import named_files

STEPS_PER_BEAT = {"jsb": 1, "nottingham": 2, "musedata": 2, "piano-midi": 2}  # of the named data sets
MIDI_SUFFIXES = ".mid", ".midi", ".smf", ".kar", ".rmi"


class Pieces(NamedTuple):
    """Piano rolls."""

    training: list[np.ndarray]
    validation: list[np.ndarray]
    test: list[np.ndarray]


def read_pieces(source: str, steps_per_beat: int) -> Pieces:
    """The training, validation and test pieces. Of a folder's distinct pieces, a tenth each are held out."""
    if source in STEPS_PER_BEAT:
        return Pieces(*read_piano_rolls(named_files(source)["rolls"]))
    if not Path(source).is_dir():
        raise ValueError(
            f"--data must be {', '.join(STEPS_PER_BEAT)} or a folder of MIDI files, got {source}."
        )
    distinct: dict[str, np.ndarray] = {}
    silent, copies = [], []
    for path in files_below(source, MIDI_SUFFIXES):
        piece = read_midi(path, steps_per_beat=steps_per_beat)
        if len(piece) < 2:
            silent.append(path.relative_to(source))
        elif distinct.setdefault(digest(piece), piece) is not piece:
            copies.append(path.relative_to(source))
    warn_of_files(source, silent, "under two steps of pitched notes")
    warn_of_files(source, copies, "the same notes as another file")
    if len(distinct) < 3:
        raise ValueError(
            f"{source}: training, validation and test need three different .mid files, got {len(distinct)}. "
            "Add more."
        )
    pieces, each = [distinct[key] for key in sorted(distinct)], max(1, len(distinct) // 10)
    return Pieces(pieces[2 * each :], pieces[:each], pieces[each : 2 * each])


def digest(piece: np.ndarray) -> str:
    return hashlib.sha256(piece.tobytes()).hexdigest()
