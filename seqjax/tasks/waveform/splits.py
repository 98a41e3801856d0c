"""The data of `seqjax waveform`, split for training, validation and the test."""

from typing import Any

import numpy as np

from seqjax.data import FINEST_STEP, Recording, Splits, read_recordings, split_recordings, warn_of_files
from seqjax.tasks.waveform.model import AHEAD, CONTEXT, Sequences

ENOUGH_FILES = 10


def own_splits(path: str) -> Splits:
    """Whole files are held out if there are enough; else the last two tenths of each."""
    recordings = long_enough(read_recordings(path, dequantize=True), CONTEXT + AHEAD, path)
    if recordings and max(np.ptp(r.samples) for r in recordings) <= 2 * FINEST_STEP:
        raise ValueError(f"{path}: expected sound to learn from, got only silence. Check the recordings.")
    if len(recordings) >= ENOUGH_FILES:
        return split_recordings(recordings, path)
    parts = [split_in_time(r) for r in long_enough(recordings, 10 * (CONTEXT + AHEAD), path)]
    if not parts:
        raise ValueError(
            f"{path}: too little sound to learn from and to hold out: no file has {10 * (CONTEXT + AHEAD)} "
            "samples. Give some seconds, or more."
        )
    return Splits(*map(list, zip(*parts, strict=True)))


def long_enough(recordings: list[Recording], fewest: int, source: str) -> list[Recording]:
    warn_of_files(source, [r.name for r in recordings if len(r.samples) < fewest], f"under {fewest} samples")
    return [r for r in recordings if len(r.samples) >= fewest]


def split_in_time(recording: Recording) -> list[Recording]:
    tenth = len(recording.samples) // 10
    return [recording._replace(samples=part) for part in np.split(recording.samples, [-2 * tenth, -tenth])]


def describe(recordings: list[Recording]) -> dict[str, Any]:
    """Their rate, and the mean and standard deviation of all their samples."""
    sizes = [len(r.samples) for r in recordings]
    mean = float(np.average([r.samples.mean() for r in recordings], weights=sizes))
    variance = float(np.average([np.square(r.samples - mean).mean() for r in recordings], weights=sizes))
    return {"rate": recordings[0].rate, "mean": mean, "scale": variance**0.5}


def thinned(sequences: Sequences, most: int) -> Sequences:
    """At most `most` of them, evenly spread."""
    count = len(sequences.lengths)
    return sequences.take(np.linspace(0, count - 1, min(count, most)).round().astype(int))
