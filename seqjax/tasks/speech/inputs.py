"""The inputs of `seqjax speech`: strings of digits, normalised spectra, and their augmentation."""

from collections.abc import Sequence

import numpy as np

from seqjax.data import Recording

BANDS = 40
DEPTH, SPEECH_DEPTH = 18.0, 9.0  # nats below the loudest band: where silence starts, and where speech ends
USUAL_FRAMES = 40  # how much speech it takes to weigh as much as the usual spectrum
MOST_DIGITS, MOST_SECONDS = 7, 2.8  # in a string
WARP, TEMPO = 0.15, 0.2  # the most that frequency and time are stretched, as logarithms


def digit_strings(recordings: Sequence[Recording], rng: np.random.Generator) -> list[list[int]]:
    """Deal the indices of `recordings` into strings of one to seven, each from one speaker."""
    strings: list[list[int]] = []
    speaker, room, seconds_left = None, 0, 0.0
    for index in sorted(rng.permutation(len(recordings)).tolist(), key=lambda i: recordings[i].speaker):
        recording = recordings[index]
        seconds = len(recording.samples) / recording.rate
        if recording.speaker != speaker or not room or seconds > seconds_left:
            strings.append([])
            speaker, room, seconds_left = recording.speaker, int(rng.integers(MOST_DIGITS)) + 1, MOST_SECONDS
        strings[-1].append(index)
        room, seconds_left = room - 1, seconds_left - seconds
    return strings


def spoken_strings(recordings: Sequence[Recording], deals: int = 4) -> list[Recording]:
    """Strings that are the same in every run, with their sounds joined. Each recording is in `deals`."""
    rng = np.random.default_rng(0)
    strings = [[recordings[i] for i in s] for _ in range(deals) for s in digit_strings(recordings, rng)]
    return [
        parts[0]._replace(
            name="+".join(part.name for part in parts),
            samples=np.concatenate([part.samples for part in parts]),
            transcript="".join(part.transcript for part in parts),
        )
        for parts in strings
    ]


def speech_frames(spectra: np.ndarray) -> np.ndarray:
    levels = spectra.max(axis=1)
    return spectra[levels >= levels.max() - SPEECH_DEPTH]


def model_steps(spectra: np.ndarray, usual: np.ndarray, stride: int) -> np.ndarray:
    """An utterance's log-mel spectra, `[frames, bands]`, normalised and stacked: `[steps, stride * bands]`.

    Each band loses its mean, and with it the volume and the microphone's colour. The mean of a single word
    is mostly that word, so a short utterance's is drawn towards the shape of the `usual` spectrum.

    >>> model_steps(np.zeros((10, BANDS)), np.zeros(BANDS), stride=4).shape
    (3, 160)
    """
    speech = speech_frames(spectra)
    colour, trust = speech.mean(axis=0) - usual, len(speech) / (len(speech) + USUAL_FRAMES)
    spectra = np.maximum(spectra, speech.max() - DEPTH) - (
        usual + trust * colour + (1 - trust) * colour.mean()
    )
    filled = np.minimum(np.arange(-(-len(spectra) // stride) * stride), len(spectra) - 1)
    return spectra[filled].reshape(-1, stride * BANDS)


def trimmed(word: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Now and then, the spectra of one word without some of what lies round its loudest part."""
    if rng.random() > 0.15:
        return word
    loudest = word.max(axis=1).argmax()
    before, after = (rng.random(2) * np.maximum([loudest - 5, len(word) - loudest - 8], 0)).astype(int)
    return word[before : len(word) - after]


def other_voice(parts: Sequence[np.ndarray], fewest: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Join spectra as if someone else had said them in another room, in `fewest` to `most` frames."""
    spectra = np.concatenate([piece for part in parts for piece in (_pause(rng), part)] + [_pause(rng)])
    frames = min(max(fewest, round(len(spectra) * np.exp(rng.triangular(-TEMPO, 0, TEMPO)))), most)
    spectra = _warped(spectra[np.arange(frames) * len(spectra) // frames], rng)
    noise = spectra.max() - rng.uniform(11, 24) + rng.normal(0, 1.5) * np.linspace(-1, 1, BANDS)
    return np.maximum(spectra, noise.astype(np.float32) + rng.random(spectra.shape, np.float32))


def masked(steps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Without two runs of bands and a few steps (SpecAugment, Park et al. 2019)."""
    bands = np.ones(BANDS, bool)
    for start, width in rng.integers([BANDS, 6], size=(2, 2)):
        bands[start : start + width] = False
    return steps * (np.resize(bands, steps.shape[1]) & (rng.random((len(steps), 1)) > 0.02))


def _pause(rng: np.random.Generator) -> np.ndarray:
    return np.full((rng.integers(30) if rng.random() < 0.15 else 0, BANDS), -30, np.float32)


def _warped(spectra: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With the formants moved, as by a longer or shorter vocal tract."""
    sources = np.arange(BANDS) * np.exp(rng.triangular(-WARP, 0, WARP)) + rng.triangular(-1, 0, 1)
    share, below = np.modf(sources.clip(0, BANDS - 1.001).astype(np.float32))
    lower, upper = (spectra.take(below.astype(int) + offset, axis=1) for offset in (0, 1))
    return lower + share * (upper - lower)
