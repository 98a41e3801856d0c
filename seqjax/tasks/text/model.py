"""The models of `seqjax text`. Each reads characters, and gives the logits of the next."""

import unicodedata
from typing import Any

import jax
import numpy as np
from flax import nnx

from seqjax import decode, heads, nn
from seqjax.data import Vocabulary
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent
from seqjax.tasks.next_step import NextStep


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

        @nnx.jit
        def continued(model: Writer, prompts: Any, key: jax.Array) -> jax.Array:
            def step(carry: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
                carry, logits = model.step(carry, ids)
                return carry, logits.at[:, 0].set(-np.inf)  # the unknown character has no spelling

            return decode.generate(step, None, prompts, steps=length, key=key, **sampling).tokens

        ids = self.characters.encode(unicodedata.normalize("NFC", prompt) or "\n")
        return prompt + "".join(
            self.characters.decode(np.asarray(continued(self, ids[None], jax.random.key(seed)))[0])
        )

    def to_onnx(self, path: exports.Path) -> None:
        x = exports.example()
        exports.export_stream(self, NextStep.named_logits, path, x, characters=self.characters.tokens)
