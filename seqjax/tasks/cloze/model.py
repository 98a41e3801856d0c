"""The model of `seqjax cloze`: an LSTM that reads text with holes in it, and guesses what they hide."""

import unicodedata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import seqjax
from seqjax.data import Vocabulary, bucket_length, pad
from seqjax.tasks import exports
from seqjax.tasks.compiling import quick_jit

BLANK = "_"
HIDDEN = 0  # the vocabulary's unknown id: a character never seen tells the model as little as a hidden one


class Filler(nnx.Module):
    """Guesses hidden characters. `filler.fill("the val_e")` puts one in place of each underscore."""

    def __init__(
        self,
        characters: Vocabulary,
        *,
        bidirectional: bool,
        embedding_features: int = 32,
        hidden_features: int = 128,
        mixing_features: int = 256,
        rngs: nnx.Rngs,
    ) -> None:
        self.characters = characters
        self.embedding = nnx.Embed(
            len(characters), embedding_features, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.lstm = seqjax.nn.LSTM(
            embedding_features, hidden_features, bidirectional=bidirectional, rngs=rngs
        )
        # A hidden layer lets the directions bear on each other; a linear one could only add their votes.
        self.mix = nnx.Linear(hidden_features * (2 if bidirectional else 1), mixing_features, rngs=rngs)
        self.output = nnx.Linear(mixing_features, len(characters), rngs=rngs)

    def __call__(self, ids: Any, holes: Any, lengths: Any = None) -> jax.Array:
        """The logits `[batch, holes, characters]` at the positions `holes` of `ids`, `[batch, time]`.

        What `ids` holds at those positions is hidden here, so it cannot leak.
        """
        rows = jnp.arange(ids.shape[0])[:, None]
        states = self.lstm(self.embedding(jnp.asarray(ids).at[rows, holes].set(HIDDEN)), lengths=lengths)
        return self.output(nnx.relu(self.mix(states[rows, holes])))

    def guess(self, ids: np.ndarray, holes: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        """Log-probabilities for each hole, among the characters that the model knows."""
        log_p = np.array(_log_probabilities(*nnx.split(self), ids, holes, lengths))
        log_p[..., HIDDEN] = -np.inf
        return log_p

    def fill(self, text: str) -> str:
        """Replace each underscore by one character, surest first, so that each guess informs the next."""
        filled = list(f"\n{unicodedata.normalize('NFC', text)}\n")  # in training, line ends frame a paragraph
        blanks = [position for position, character in enumerate(filled) if character == BLANK]
        length, most = bucket_length(len(filled), shortest=128), bucket_length(len(blanks), shortest=32)
        while blanks:
            ids, lengths = pad([self.characters.encode(filled)], length=length)
            log_p = self.guess(ids, np.resize(blanks, (1, most)), lengths)[0, : len(blanks)]
            log_p[:, self.characters.encode([BLANK, "\n"])] = -np.inf
            surest, character = np.unravel_index(log_p.argmax(), log_p.shape)
            filled[blanks.pop(surest)] = self.characters.tokens[character]
        return "".join(filled[1:-1])

    def to_onnx(self, path: exports.Path) -> None:
        def graph(ids: jax.Array, holes: jax.Array, lengths: jax.Array) -> dict[str, jax.Array]:
            return {"logits": self(ids, holes, lengths)}

        inputs = exports.example(), np.array([[0, 2], [1, 2]]), exports.LENGTHS
        exports.export(graph, path, inputs, {"holes": ["batch", "holes"]}, characters=self.characters.tokens)


@quick_jit
def _log_probabilities(graph: Any, state: Any, *inputs: Any) -> jax.Array:
    return jax.nn.log_softmax(nnx.merge(graph, state)(*inputs))
