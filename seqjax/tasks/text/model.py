"""The models of `seqjax text`. Each reads characters, and gives the logits of the next."""

import functools
import unicodedata
from typing import Any

import jax
import numpy as np
from flax import nnx

from seqjax import decode, heads, nn
from seqjax.data import Vocabulary, bucket_length, pad
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent
from seqjax.tasks.next_step import NextStep, steps_to_draw
from seqjax.tasks.text.blocks import MIXERS, Blocks


class Writer(NextStep):
    """A model of characters. `kind` is "markov", "window" or a cell's name; `options` go to that layer."""

    def __init__(
        self,
        characters: Vocabulary,
        kind: str,
        *,
        embedding_size: int = 0,
        hidden_size: int = 0,
        output_dropout: float = 0.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.characters, self.kind = characters, kind
        if kind == "markov":
            self.body: Any = nn.Markov(**options)
            return
        self.embedding = nnx.Embed(
            len(characters), embedding_size, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        if kind == "window":
            self.body = nn.WindowNetwork(embedding_size, hidden_size, rngs=rngs, **options)
        elif kind in MIXERS:
            self.body = Blocks(kind, hidden_size, rngs=rngs, **options)
        else:
            self.body = recurrent(kind, embedding_size, hidden_size, rngs=rngs, **options)
        self.output_dropout = nn.Dropout(output_dropout, rngs=rngs)
        self.output = nnx.Linear(hidden_size, len(characters), rngs=rngs)

    def __call__(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, jax.Array]:
        if self.kind == "markov":
            return self.body.stream(carry, x, **layout)
        carry, states = self.body.stream(carry, self.embedding(x), **layout)
        return carry, self.output(self.output_dropout(states))

    def nats(self, logits: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        return heads.cross_entropy(logits, targets, mask=mask)

    def write(self, prompt: str, length: int, *, seed: int = 0, **sampling: Any) -> str:
        """`prompt` and `length` more characters. `sampling` is `temperature`, `top_k` and `top_p`."""
        ids = self.characters.encode(unicodedata.normalize("NFC", prompt) or "\n")
        prompts = pad([ids], length=bucket_length(len(ids), shortest=64, growth=4))
        steps, options = steps_to_draw(length), tuple(sampling.items())
        tokens = np.asarray(_continued(*nnx.split(self), *prompts, jax.random.key(seed), steps, options))
        return prompt + "".join(self.characters.decode(tokens[0, :length]))

    def to_onnx(self, path: exports.Path) -> None:
        x = exports.example()
        exports.export_stream(self, NextStep.named_logits, path, x, characters=self.characters.tokens)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _continued(
    graph: Any, state: Any, prompts: Any, lengths: Any, key: jax.Array, steps: int, sampling: Any
) -> jax.Array:
    model = nnx.merge(graph, state)

    def step(carry: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        carry, logits = model.step(carry, ids)
        return carry, logits.at[:, 0].set(-np.inf)  # the unknown character has no spelling

    return decode.generate(
        step, None, prompts, lengths=lengths, steps=steps, key=key, **dict(sampling)
    ).tokens
