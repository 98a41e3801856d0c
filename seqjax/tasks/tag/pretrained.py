"""The pretrained word vectors of `seqjax tag --vectors`, which training leaves as they are."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax.data import Vocabulary, WordVectors

MOST_WORDS = 250_000
NO_WORD = ""  # id 0, whose vector is zero


class Pretrained(nnx.Module):
    """A vector for each of `words`, in float16, since they make up most of a saved model."""

    def __init__(self, words: Vocabulary, table: jax.Array) -> None:
        self.words, self.table = words, nnx.Variable(table)

    @classmethod
    def of(cls, pretrained: WordVectors) -> "Pretrained":
        """Centred, and with a mean square of 1 in each vector, so that any source suits the same recipe."""
        vectors = pretrained.vectors - pretrained.vectors.mean(0)
        vectors /= np.sqrt(np.square(vectors).mean(1, keepdims=True)).clip(np.finfo(np.float32).tiny)
        table = np.pad(vectors.astype(np.float16), [(1, 0), (0, 0)])
        return cls(Vocabulary(pretrained.words, unknown=NO_WORD), jnp.asarray(table))

    @property
    def size(self) -> int:
        return self.table.shape[1]

    def ids(self, words: Iterable[str]) -> np.ndarray:
        """A word that has no vector as it is written takes that of its lower case."""
        return self.words.encode(word if word in self.words else word.lower() for word in words)

    def look_up(self, words: Iterable[str]) -> np.ndarray:
        return np.asarray(self.table[...])[self.ids(words)].astype(np.float32)
