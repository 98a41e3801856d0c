"""The model of `seqjax tag`: a BiLSTM over each word's characters, under a BiLSTM over the sentence."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import heads, nn
from seqjax.data import Vocabulary
from seqjax.tasks import exports
from seqjax.tasks.compiling import quick_jit
from seqjax.tasks.layers import recurrent
from seqjax.tasks.tag.corpus import Batch, Corpus, affixes_of

LABEL_SMOOTHING, FINE_TAG_WEIGHT = 0.1, 0.7


class Network(nnx.Module):
    """Scores the tags of a batch's words. With `crf`, it also scores which tag follows which.

    `fine_tags` are a second output, used in training only: they tell more about each word than `tags` do.
    """

    def __init__(
        self,
        *,
        words: Vocabulary,
        affixes: Vocabulary,
        characters: Vocabulary,
        tags: Vocabulary,
        fine_tags: Vocabulary,
        embedding_size: int,
        character_size: int,
        spelling_size: int,
        hidden_size: int,
        num_layers: int,
        dropout: float,
        cell: str = "lstm",
        crf: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        def embedding(vocabulary: Vocabulary, size: int, scale: float) -> nnx.Embed:
            return nnx.Embed(len(vocabulary), size, embedding_init=nnx.initializers.normal(scale), rngs=rngs)

        self.words, self.affixes, self.characters = words, affixes, characters
        self.tags, self.fine_tags = tags, fine_tags
        self.word_embedding = embedding(words, embedding_size, 0.1)
        self.affix_embedding = embedding(affixes, embedding_size, 0.1)
        self.character_embedding = embedding(characters, character_size, 0.5)
        self.spelling_lstm = recurrent(cell, character_size, spelling_size, bidirectional=True, rngs=rngs)
        word_size = 2 * embedding_size + 2 * spelling_size
        self.sentence_lstm = recurrent(
            cell,
            word_size,
            hidden_size,
            num_layers=num_layers,
            bidirectional=True,
            dropout=dropout,
            rngs=rngs,
        )
        self.dropout = nn.Dropout(dropout, rngs=rngs)
        self.crf = nn.CRF(2 * hidden_size, len(tags), rngs=rngs) if crf else None
        self.output = nnx.Linear(2 * hidden_size, (0 if crf else len(tags)) + len(fine_tags), rngs=rngs)

    def __call__(self, batch: Batch) -> list[jax.Array]:
        """The logits `[rows, width, classes]` of the tags and of the fine tags."""
        return self.score(
            batch["words"], batch["affixes"], self.read_spellings(batch), **_sentences_of(batch)
        )

    def score(
        self, words: jax.Array, affixes: jax.Array, spellings: Sequence[jax.Array], **sentences: Any
    ) -> list[jax.Array]:
        features = [self.word_embedding(words), self.affix_embedding(affixes).sum(-2), *spellings]
        inputs = self.dropout(jnp.concatenate(features, axis=-1))
        states = self.dropout(self.sentence_lstm(inputs, **sentences))
        if self.crf:
            return [self.crf(states), self.output(states)]
        return jnp.split(self.output(states), [len(self.tags)], axis=-1)

    def read_spellings(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """For each word, the state of each direction once it has reached the word's far end."""
        inputs = self.character_embedding(batch["characters"])
        states = self.spelling_lstm(
            inputs, lengths=batch["character_lengths"], segment_ids=batch["spelling_ids"]
        )
        states = states.reshape(-1, 2, states.shape[-1] // 2)
        return states[batch["last_characters"], 0], states[batch["first_characters"], 1]

    def read_padded_spellings(self, characters: jax.Array, lengths: jax.Array) -> jax.Array:
        """`read_spellings`, joined, where each word has a row of its own: `[*words, letters]`."""
        inputs = self.character_embedding(characters)
        [directions], _ = self.spelling_lstm(inputs, lengths=lengths, return_carry=True)
        return jnp.concatenate([getattr(carry, "h", carry) for carry in directions], axis=-1)


class Tagger(Network):
    """A part-of-speech tagger. `tagger.tag([["It", "works"]])` gives the tags of each sentence.

    With several `networks`, each learns from its own initial weights, and tagging adds up their scores.
    """

    def __init__(self, *, networks: int = 1, **settings: Any) -> None:
        super().__init__(**settings)
        self.others = nnx.List([Network(**settings) for _ in range(networks - 1)])

    def encode(self, sentences: Sequence[Sequence[str]]) -> Corpus:
        return Corpus(sentences, self.words, self.affixes, self.characters)

    def predict(self, corpus: Corpus) -> list[str]:
        """The likeliest tag of each running word."""
        graph, states = self._split_networks()
        spellings = [_spell_all(graph, state, corpus) for state in states]
        predicted = np.zeros(len(corpus.text), np.int32)
        for batch in corpus.unspelt_batches():
            text, real = corpus.text[batch["positions"]], batch["sentence_ids"] >= 0
            pairs = zip(states, spellings, strict=True)
            logits = np.sum([_logits(graph, state, batch, table[text]) for state, table in pairs], axis=0)
            tags = _viterbi(graph, states, logits, batch) if self.crf else logits.argmax(-1)
            predicted[batch["positions"][real]] = np.asarray(tags)[real]
        return self.tags.decode(predicted)

    def _split_networks(self) -> tuple[Any, list[nnx.State]]:
        """One graph, and the state of each network, so that all of them share their compiled programs."""
        graph, _ = nnx.split((self, *self.others)[-1])
        own = nnx.state(self, lambda path, _: path[0] != "others")
        return graph, [own, *map(nnx.state, self.others)]

    def tag(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """The likeliest tag of each word of each sentence."""
        for sentence in sentences:
            if isinstance(sentence, str) or not all(sentence):
                raise ValueError(
                    f"Each sentence must be a list of non-empty words, got {sentence!r:.60}. Split it first."
                )
        tags = iter(self.predict(self.encode(sentences)) if any(sentences) else [])
        return [list(itertools.islice(tags, len(sentence))) for sentence in sentences]

    def to_onnx(self, path: exports.Path) -> None:
        words, affixes, characters = (
            exports.example(),
            exports.example(len(affixes_of("a"))),
            exports.example(4),
        )
        inputs = words, affixes, characters, 1 + words, exports.LENGTHS
        tables = {name: getattr(self, name).tokens for name in ("words", "affixes", "characters", "tags")}
        exports.export(self._graph, path, inputs, {"characters": ["batch", "time", "letters"]}, **tables)

    def _graph(
        self, words: Any, affixes: Any, characters: Any, character_lengths: Any, lengths: Any
    ) -> dict[str, jax.Array]:
        """One sentence a row, since ONNX's recurrent operators know no segments."""

        networks, each = (self, *self.others), []
        for network in networks:
            spellings = network.read_padded_spellings(characters, character_lengths)
            each.append(network.score(words, affixes, [spellings], lengths=lengths)[0])
        logits = functools.reduce(jnp.add, each)
        return {"tags": _best_path(networks, logits, lengths=lengths) if self.crf else logits.argmax(-1)}


def loss(tagger: Tagger, batch: Batch) -> jax.Array:
    return jnp.stack([_network_loss(network, batch) for network in (tagger, *tagger.others)]).mean()


def _network_loss(network: Network, batch: Batch) -> jax.Array:
    (logits, fine_logits), (tags, fine_tags), lengths = network(batch), batch["labels"], batch["lengths"]
    if network.crf:
        main = heads.crf_loss(
            logits, tags, network.crf.transitions, labelled=tags >= 0, **_sentences_of(batch)
        )
    else:
        main = heads.cross_entropy(
            logits, tags, lengths=lengths, mask=tags >= 0, label_smoothing=LABEL_SMOOTHING
        )
    fine = heads.cross_entropy(fine_logits, fine_tags, lengths=lengths, mask=fine_tags >= 0)
    return main + FINE_TAG_WEIGHT * fine


def _sentences_of(batch: Batch) -> dict[str, Any]:
    """Where a batch's sentences lie in its rows, as a layer or a head takes it."""
    return {"lengths": batch["lengths"], "segment_ids": batch["sentence_ids"]}


def _best_path(networks: Sequence[Network], logits: jax.Array, **sentences: Any) -> jax.Array:
    each = [network.crf and network.crf.transitions for network in networks]
    return heads.crf_viterbi(logits, jax.tree.map(lambda *parts: sum(parts), *each), **sentences)


def _spell_all(graph: Any, state: Any, corpus: Corpus) -> np.ndarray:
    """What a network makes of the spelling of each distinct word."""
    return np.concatenate([_spell(graph, state, *batch) for batch in corpus.spelling_batches()])


@quick_jit
def _spell(graph: Any, state: Any, characters: jax.Array, lengths: jax.Array) -> jax.Array:
    return nnx.merge(graph, state).read_padded_spellings(characters, lengths)


@quick_jit
def _logits(graph: Any, state: Any, batch: Batch, spellings: jax.Array) -> jax.Array:
    network = nnx.merge(graph, state)
    return network.score(batch["words"], batch["affixes"], [spellings], **_sentences_of(batch))[0]


@quick_jit
def _viterbi(graph: Any, states: Sequence[Any], logits: jax.Array, batch: Batch) -> jax.Array:
    return _best_path([nnx.merge(graph, state) for state in states], logits, **_sentences_of(batch))
