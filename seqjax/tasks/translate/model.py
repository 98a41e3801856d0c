"""The model of `seqjax translate`: a bidirectional encoder, and a decoder that attends to its states."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import Source, decode, nn
from seqjax.data import Vocabulary, bucket_batches, pad
from seqjax.tasks import exports
from seqjax.tasks.layers import recurrent
from seqjax.tasks.translate.units import Units, join, split

SHORTEST_BUCKET, SEARCHED_AT_ONCE = 16, 8192  # tokens: of a row, and of all the beams in a batch


class Network(nnx.Module):
    """One encoder and decoder, on ids."""

    def __init__(
        self,
        source_classes: int,
        target_classes: int,
        *,
        embedding_size: int,
        encoder_size: int,
        encoder_layers: int,
        decoder_size: int,
        dropout: float,
        cell: str,
        rngs: nnx.Rngs,
    ) -> None:
        def embedding(classes: int) -> nnx.Embed:
            return nnx.Embed(classes, embedding_size, embedding_init=nnx.initializers.normal(0.5), rngs=rngs)

        self.source_embedding, self.target_embedding = embedding(source_classes), embedding(target_classes)
        layers: dict[str, Any] = {"num_layers": encoder_layers, "bidirectional": True, "dropout": dropout}
        self.encoder = recurrent(cell, embedding_size, encoder_size, **layers, rngs=rngs)
        width = self.encoder.out_features
        (inner,) = recurrent(cell, embedding_size + width, decoder_size, rngs=rngs).cells
        self.decoder = nn.Attention(inner, embedding_size, width, attention_features=64, rngs=rngs)
        self.mix = nnx.Linear(self.decoder.out_features, decoder_size, rngs=rngs)
        self.output = nnx.Linear(decoder_size, target_classes, rngs=rngs)
        self.dropout = nn.Dropout(dropout, rngs=rngs)

    def encode(self, ids: jax.Array, lengths: jax.Array) -> Source:
        states = self.encoder(self.dropout(self.source_embedding(ids)), lengths=lengths)
        return self.decoder.source(self.dropout(states), lengths=lengths)

    def __call__(self, source: Source, previous: jax.Array, lengths: jax.Array) -> jax.Array:
        """The logits `[batch, time, classes]` of the token that follows each of the `previous` ones."""
        inputs = self.dropout(self.target_embedding(previous))
        return self._logits(self.decoder(inputs, lengths=lengths, context=source))

    def step(self, carry: Any, previous: jax.Array, source: Source) -> tuple[Any, jax.Array]:
        carry, state = self.decoder.step(carry, self.target_embedding(previous), context=source)
        return carry, self._logits(state)

    def _logits(self, states: jax.Array) -> jax.Array:
        return self.output(self.dropout(jnp.tanh(self.mix(states))))


class Translator(nnx.Module):
    """`translator.translate(["a text"])` gives the likeliest translation of each text.

    Every sequence of ids closes with the id after its vocabulary's, which also prompts the decoder. With
    several `networks`, each learns from its own initial weights, and their log probabilities are averaged.

    A translation has at most `stretch` tokens for each of the source, and `slack` more.
    """

    def __init__(
        self,
        *,
        sources: Vocabulary,
        targets: Vocabulary,
        source_units: Units,
        target_units: Units,
        stretch: float,
        slack: int,
        networks: int = 1,
        **sizes: Any,
    ) -> None:
        self.sources, self.targets = sources, targets
        self.source_units, self.target_units = source_units, target_units
        self.stretch, self.slack = stretch, slack
        self.networks = nnx.List(
            [Network(len(sources) + 1, len(targets) + 1, **sizes) for _ in range(networks)]
        )

    @property
    def end(self) -> int:
        return len(self.targets)

    def __call__(
        self, source: jax.Array, lengths: jax.Array, previous: jax.Array, previous_lengths: jax.Array
    ) -> jax.Array:
        """The logits of the token that follows each of the `previous` ones, which begin with `end`."""
        return _averaged(
            [net(net.encode(source, lengths), previous, previous_lengths) for net in self.networks]
        )

    def shifted(self, target: jax.Array) -> jax.Array:
        """The token before each of the target's."""
        return jnp.roll(target, 1, axis=1).at[:, 0].set(self.end)

    def translate(self, texts: Sequence[str], beam_size: int = 5) -> list[str]:
        """The best translation that beam search finds for each text."""
        if isinstance(texts, str):
            raise ValueError(f"Texts must come in a list, got the string {texts!r:.60}. Pass [text].")
        ids = [closed_ids(split(text, self.source_units), self.sources) for text in texts]
        translations, (graph, state) = [""] * len(texts), nnx.split(self)
        for bucket in bucket_batches(
            [*map(len, ids)], SEARCHED_AT_ONCE // beam_size, shortest=SHORTEST_BUCKET
        ):
            found = jax.device_get(_search(graph, state, *bucket.pad(ids), beam_size=beam_size))
            for row, index in enumerate(bucket.indices):
                tokens = found.tokens[row, : found.lengths[row]]
                translations[index] = join(self.targets.decode(tokens[tokens != self.end]), self.target_units)
        return translations

    def attention(self, texts: Sequence[str], translations: Sequence[str]) -> list[np.ndarray]:
        """Where the first network looks for each translation: `[target, source]`, with their ends."""
        source, lengths = pad([closed_ids(split(text, self.source_units), self.sources) for text in texts])
        target, steps = pad(
            [closed_ids(split(text, self.target_units), self.targets) for text in translations]
        )
        weights = np.asarray(_weights(*nnx.split(self), source, lengths, target))
        return [each[:rows, :columns] for each, rows, columns in zip(weights, steps, lengths, strict=True)]

    def to_onnx(self, path: exports.Path) -> None:
        def graph(
            source: jax.Array, lengths: jax.Array, previous: jax.Array, previous_lengths: jax.Array
        ) -> dict[str, jax.Array]:
            return {"logits": model(source, lengths, previous, previous_lengths)}

        model = nnx.clone(self)
        model.eval()
        inputs = exports.example(), exports.LENGTHS, exports.example()[:, :4], exports.LENGTHS - 1
        tables = {"sources": self.sources.tokens, "targets": self.targets.tokens}
        units = {"source_units": self.source_units, "target_units": self.target_units}
        exports.export(graph, path, inputs, {"previous": ["batch", "written"]}, **tables, **units)


def closed_ids(tokens: Sequence[str], vocabulary: Vocabulary) -> np.ndarray:
    return np.append(vocabulary.encode(tokens), np.int32(len(vocabulary)))


def _averaged(logits: Sequence[jax.Array]) -> jax.Array:
    """Up to a constant, the mean of the logits is that of the log probabilities."""
    return jnp.stack(logits).mean(0)


@functools.partial(jax.jit, static_argnames="beam_size")
def _search(graph: Any, state: Any, ids: jax.Array, lengths: jax.Array, beam_size: int) -> decode.Hypothesis:
    model = nnx.merge(graph, state)
    model.eval()

    def step(carries: Any, previous: jax.Array, sources: list[Source]) -> tuple[Any, jax.Array]:
        each = zip(model.networks, carries, sources, strict=True)
        carries, logits = zip(
            *(net.step(carry, previous, source) for net, carry, source in each), strict=True
        )
        return carries, _averaged(logits)

    return decode.beam_search(
        step,
        [None] * len(model.networks),
        jnp.full((len(ids), 1), model.end),
        context=[network.encode(ids, lengths) for network in model.networks],
        steps=math.ceil(model.stretch * ids.shape[1]) + model.slack,
        beam_size=beam_size,
        end=model.end,
    )


@jax.jit
def _weights(graph: Any, state: Any, source: jax.Array, lengths: jax.Array, target: jax.Array) -> jax.Array:
    model = nnx.merge(graph, state)
    model.eval()
    network = model.networks[0]
    inputs = network.target_embedding(model.shifted(target))
    return network.decoder.weights(inputs, context=network.encode(source, lengths))
