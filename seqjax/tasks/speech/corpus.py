"""The training batches of `seqjax speech`, made afresh in each epoch from spectra computed once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from seqjax.data import Bucket, Recording, Vocabulary, pad
from seqjax.tasks.speech import inputs
from seqjax.tasks.speech.model import ROWS, Recognizer, spectra_of, split_units

LONGEST_SECONDS = 60
STRIDES = 4, 3, 2  # the first that leaves the transcripts room is taken
PASSES, STEPS_PER_EPOCH = 8, (25, 240)  # an epoch is about that many passes, within these bounds

Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # steps, lengths, labels, their lengths


class Corpus:
    """Recordings to learn from. With `digits`, an utterance is a random string of them; else just one."""

    def __init__(self, recordings: Sequence[Recording], units: str, *, digits: bool) -> None:
        self.recordings, self.digits = recordings, digits
        self.spectra = [spectra_of(recording.samples, recording.rate) for recording in recordings]
        tokens = [split_units(recording.transcript, units) for recording in recordings]
        self.labels = Vocabulary.build(itertools.chain(*tokens), unknown="<no label>")
        self.ids = [self.labels.encode(transcript) for transcript in tokens]
        self.most_labels = inputs.MOST_DIGITS if digits else max(map(len, tokens))
        room = min(len(s) / steps_needed(ids) for s, ids in zip(self.spectra, self.ids, strict=True))
        self.stride = next((stride for stride in STRIDES if room >= 1.25 * stride), STRIDES[-1])
        utterances = self.deal(np.random.default_rng(0))
        self.steps_per_epoch = int(np.clip(PASSES * len(utterances) // ROWS, *STEPS_PER_EPOCH))

    def deal(self, rng: np.random.Generator) -> list[list[int]]:
        """Utterances that hold each recording once."""
        if self.digits:
            return inputs.digit_strings(self.recordings, rng)
        return [[index] for index in range(len(self.recordings))]

    def sample(self, count: int) -> list[np.ndarray]:
        """The spectra of up to `count` utterances, as they were spoken."""
        utterances = self.deal(np.random.default_rng(0))
        chosen = utterances[:: -(-len(utterances) // count)]
        return [np.concatenate([self.spectra[i] for i in utterance]) for utterance in chosen]

    def batches(self, model: Recognizer, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch."""
        utterances: list[list[int]] = []
        while len(utterances) < self.steps_per_epoch * ROWS:
            utterances += self.deal(rng)
        frames = [sum(len(self.spectra[i]) for i in utterance) for utterance in utterances]
        usual = np.asarray(model.usual_spectrum[...])
        for bucket in model.buckets(frames, int(rng.integers(2**31)))[: self.steps_per_epoch]:
            yield self._batch([utterances[i] for i in bucket.indices], bucket, usual, rng)

    def _batch(
        self, utterances: list[list[int]], bucket: Bucket, usual: np.ndarray, rng: np.random.Generator
    ) -> Batch:
        labels, steps = [np.concatenate([self.ids[i] for i in utterance]) for utterance in utterances], []
        for utterance, ids in zip(utterances, labels, strict=True):
            parts = [
                inputs.trimmed(self.spectra[i], rng) if self.digits else self.spectra[i] for i in utterance
            ]
            spectra = inputs.other_voice(
                parts, steps_needed(ids) * self.stride, bucket.length * self.stride, rng
            )
            steps.append(inputs.masked(inputs.model_steps(spectra, usual, self.stride), rng))
        return (
            *pad(steps, rows=bucket.rows, length=bucket.length),
            *pad(labels, rows=bucket.rows, length=min(bucket.length, self.most_labels)),
        )


def steps_needed(labels: Sequence | np.ndarray) -> int:
    """CTC takes a step for each label, and a blank between equal neighbours.

    >>> steps_needed("hello")
    6
    """
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))


def check_learnable(recording: Recording, units: str) -> None:
    seconds = len(recording.samples) / recording.rate
    needed = steps_needed(split_units(recording.transcript, units)) * STRIDES[-1] / 100
    if seconds > LONGEST_SECONDS:
        raise ValueError(
            f"{recording.name}: training takes utterances of up to {LONGEST_SECONDS} s, got {seconds:.1f} s. "
            "Split it and its transcript."
        )
    if seconds < needed or not len(spectra_of(recording.samples, recording.rate)):
        raise ValueError(
            f"{recording.name}: its transcript needs {needed:.2f} s of speech or more, got {seconds:.2f} s"
            f"{'' if seconds < needed else ' of silence'}. Correct the pair, or remove it."
        )
