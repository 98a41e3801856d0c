"""The model of `seqjax speech`: bidirectional layers over log-mel spectra, with a CTC output."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import heads
from seqjax.data import QUIETEST, Bucket, Vocabulary, bucket_batches, log_mel, pad
from seqjax.tasks import exports
from seqjax.tasks.compiling import quick_jit
from seqjax.tasks.layers import recurrent
from seqjax.tasks.speech.inputs import BANDS, model_steps, speech_frames

ROWS, FRAMES = 24, 384  # the shape of a batch of short utterances; longer ones get fewer rows
COMPONENTS, WHITENESS = 96, 0.7


def split_units(transcript: str, units: str) -> list[str]:
    """
    >>> split_units("to be", "words"), split_units("to be", "characters")
    (['to', 'be'], ['t', 'o', ' ', 'b', 'e'])
    """
    return transcript.split() if units == "words" else list(transcript)


def spectra_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """The model's log-mel spectra. Silence has none, since normalising it would make a sound of it."""
    spectra = log_mel(samples, rate, bands=BANDS)
    return spectra if spectra.max() > np.log(2 * QUIETEST) else spectra[:0]


class Recognizer(nnx.Module):
    """Turns speech into text: `recognizer.transcribe([samples])`, for samples at `recognizer.rate`.

    Label 0 is the blank. `stride` frames of 10 ms make one step.
    """

    def __init__(
        self,
        *,
        labels: Vocabulary,
        units: str,
        rate: int,
        stride: int,
        cell: str,
        hidden_size: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.labels, self.units, self.rate, self.stride = labels, units, rate, stride
        inputs = min(COMPONENTS, stride * BANDS)
        self.usual_spectrum = nnx.Variable(jnp.zeros(BANDS))
        self.whitening = nnx.Variable(jnp.eye(stride * BANDS, inputs))
        self.layers = recurrent(
            cell, inputs, hidden_size, num_layers=2, bidirectional=True, dropout=dropout, rngs=rngs
        )
        mostly_blank = nnx.initializers.constant(4.0 * (jnp.arange(len(labels)) == 0))  # else slow to learn
        self.output = nnx.Linear(2 * hidden_size, len(labels), bias_init=mostly_blank, rngs=rngs)

    def calibrate(self, spectra: Sequence[np.ndarray]) -> None:
        """Measure the training spectra, so as to decorrelate their bands: that speeds up learning."""
        usual = np.concatenate([speech_frames(s) for s in spectra]).mean(axis=0)
        steps = np.concatenate([model_steps(s, usual, self.stride) for s in spectra])
        variances, axes = np.linalg.eigh(steps.T @ steps / len(steps) + 0.1 * np.eye(steps.shape[1]))
        scales = variances[-COMPONENTS:] ** (-WHITENESS / 2)
        scales /= np.sqrt(np.mean(scales**2 * variances[-COMPONENTS:]))
        self.usual_spectrum[...] = jnp.asarray(usual)
        self.whitening[...] = jnp.asarray(axes[:, -COMPONENTS:] * scales, jnp.float32)

    def __call__(self, steps: Any, lengths: Any) -> jax.Array:
        """The logits `[rows, time, labels]` for a padded batch of `model_steps`."""
        return self.output(self.layers(steps @ self.whitening[...], lengths=lengths))

    def buckets(self, frames: Sequence[int], seed: int | None = None) -> list[Bucket]:
        """Batches for utterances of so many frames, with their lengths in steps."""
        shortest = FRAMES // self.stride
        steps = [-(-count // self.stride) for count in frames]
        return bucket_batches(steps, ROWS * shortest, shortest=shortest, seed=seed)

    def read(self, spectra: Sequence[np.ndarray]) -> list[str]:
        """The transcript of each utterance's `spectra_of`, along its likeliest path."""
        graph, state = nnx.split(self)
        usual = np.asarray(self.usual_spectrum[...])
        texts = [""] * len(spectra)
        heard = [index for index, utterance in enumerate(spectra) if len(utterance)]
        for indices, rows, length in self.buckets([len(spectra[i]) for i in heard]):
            members = [heard[i] for i in indices]
            steps = [model_steps(spectra[i], usual, self.stride) for i in members]
            labels, counts, _ = jax.device_get(
                _likeliest(graph, state, *pad(steps, rows=rows, length=length))
            )
            for row, index in enumerate(members):
                tokens = self.labels.decode(labels[row, : counts[row]])
                texts[index] = " ".join(tokens if self.units == "words" else "".join(tokens).split())
        return texts

    def transcribe(self, sounds: Sequence[np.ndarray]) -> list[str]:
        """The transcript of each of `sounds`, which are samples `[time]` at `self.rate`."""
        return self.read([spectra_of(samples, self.rate) for samples in sounds])

    def to_onnx(self, path: exports.Path) -> None:
        inputs = exports.example(self.stride * BANDS, dtype=np.float32), exports.LENGTHS
        sound = {
            "rate": self.rate,
            "stride": self.stride,
            "usual_spectrum": self.usual_spectrum[...].tolist(),
        }
        exports.export(self._graph, path, inputs, None, labels=self.labels.tokens, units=self.units, **sound)

    def _graph(self, steps: jax.Array, lengths: jax.Array) -> dict[str, jax.Array]:
        logits = self(steps, lengths)
        labels, counts, _ = heads.ctc_greedy(logits, lengths=lengths)
        return {"labels": labels, "label_counts": counts, "logits": logits}


@quick_jit
def _likeliest(graph: Any, state: Any, steps: jax.Array, lengths: jax.Array) -> Any:
    return heads.ctc_greedy(nnx.merge(graph, state)(steps, lengths), lengths=lengths)
