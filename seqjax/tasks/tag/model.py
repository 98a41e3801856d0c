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
from seqjax.data import Vocabulary, is_entity_tag
from seqjax.tasks import exports
from seqjax.tasks.compiling import quick_jit
from seqjax.tasks.layers import recurrent
from seqjax.tasks.tag.corpus import Batch, Corpus, affixes_of
from seqjax.tasks.tag.entities import TRANSITIONS, Scheme, entity_starts
from seqjax.tasks.tag.pretrained import Pretrained

LABEL_SMOOTHING, FINE_TAG_WEIGHT = 0.1, 0.7
VECTOR_SCALE = 0.5  # like that of the other features


class Network(nnx.Module):
    """Scores the tags of a batch's words. With `crf`, it also scores which tag follows which.

    `fine_tags` are a second output, used in training only: XPOS, or entity tags without their types.
    With a `scheme`, the tags mark entities, and the CRF allows only what that scheme does.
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
        scheme: Scheme | None = None,
        vector_size: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        def embedding(vocabulary: Vocabulary, size: int, scale: float) -> nnx.Embed:
            return nnx.Embed(len(vocabulary), size, embedding_init=nnx.initializers.normal(scale), rngs=rngs)

        self.words, self.affixes, self.characters = words, affixes, characters
        self.tags, self.fine_tags, self.scheme = tags, fine_tags, scheme
        self.word_embedding = embedding(words, embedding_size, 0.1)
        self.affix_embedding = embedding(affixes, embedding_size, 0.1)
        self.character_embedding = embedding(characters, character_size, 0.5)
        self.spelling_lstm = recurrent(cell, character_size, spelling_size, bidirectional=True, rngs=rngs)
        word_size = 2 * embedding_size + 2 * spelling_size + vector_size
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
        allowed = TRANSITIONS[scheme](tags.tokens) if scheme else None
        self.crf = nn.CRF(2 * hidden_size, len(tags), allowed=allowed, rngs=rngs) if crf else None
        self.output = nnx.Linear(2 * hidden_size, (0 if crf else len(tags)) + len(fine_tags), rngs=rngs)

    def __call__(self, batch: Batch) -> list[jax.Array]:
        """The logits `[rows, width, classes]` of the tags and of the fine tags."""
        return self.score(batch, self.read_spellings(batch), **_sentences_of(batch))

    def score(self, batch: Batch, spellings: Sequence[jax.Array], **sentences: Any) -> list[jax.Array]:
        """Of `batch`, it reads the `"words"`, the `"affixes"` and any pretrained `"vectors"`."""
        features = [self.word_embedding(batch["words"]), self.affix_embedding(batch["affixes"]).sum(-2)]
        features += spellings
        if "vectors" in batch:
            features.append(VECTOR_SCALE * batch["vectors"])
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
    """Tags parts of speech, or entities. `tagger.tag([["It", "works"]])` gives the tags of each sentence.

    With several `networks`, each learns from its own initial weights, and tagging adds up their scores.
    """

    def __init__(self, *, networks: int = 1, vector_words: Vocabulary | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.others = nnx.List([Network(**settings) for _ in range(networks - 1)])
        self.pretrained: Pretrained | None = nnx.data(None)
        if vector_words is not None:
            table = jnp.zeros((len(vector_words), settings["vector_size"]), jnp.float16)
            self.pretrained = Pretrained(vector_words, table)

    @property
    def finds_entities(self) -> bool:
        return "O" in self.tags and all(map(is_entity_tag, self.tags.tokens))

    def encode(self, sentences: Sequence[Sequence[str]], pretrained: Pretrained | None = None) -> Corpus:
        """`pretrained` stands in for its own vectors, which it does not hold while it trains."""
        pretrained = pretrained or self.pretrained
        look_up = pretrained.look_up if pretrained else None
        return Corpus(sentences, self.words, self.affixes, self.characters, look_up)

    def predict(self, corpus: Corpus) -> list[str]:
        """The likeliest tag of each running word."""
        return self.predict_with_bonuses(corpus, [0.0])[0]

    def predict_with_bonuses(self, corpus: Corpus, bonuses: Sequence[float]) -> list[list[str]]:
        """What `predict` would give after `add_bonus` with each of these."""
        graph, states = self._split_networks()
        spellings = [_spell_all(graph, state, corpus) for state in states]
        crfs = _split_crfs((self, *self.others))
        starts = entity_starts(self.tags)
        predicted = np.zeros((len(bonuses), len(corpus.text)), np.int32)
        for batch in corpus.unspelt_batches():
            text, real = corpus.text[batch["positions"]], batch["sentence_ids"] >= 0
            inputs, pairs = batch | corpus.vectors_of(batch), zip(states, spellings, strict=True)
            logits = np.sum([_logits(graph, state, inputs, table[text]) for state, table in pairs], axis=0)
            for row, bonus in zip(predicted, bonuses, strict=True):
                scores = logits + np.float32(bonus * len(states)) * starts
                tags = _viterbi(crfs, scores, _sentences_of(batch)) if self.crf else scores.argmax(-1)
                row[batch["positions"][real]] = np.asarray(tags)[real]
        return [self.tags.decode(row) for row in predicted]

    def add_bonus(self, bonus: float) -> None:
        """Raise each CRF's score for an entity by `bonus`, which trades precision for recall."""
        for network in (self, *self.others):
            if network.crf and (bias := network.crf.linear.bias) is not None:
                bias[...] += bonus * entity_starts(self.tags)

    def _split_networks(self) -> tuple[Any, list[nnx.State]]:
        """One graph, and the state of each network, so that all of them share their compiled programs."""
        graph, last = nnx.split((self, *self.others)[-1])
        own = nnx.state(self, lambda path, _: path[0] in last)
        return graph, [own, *map(nnx.state, self.others)]

    def tag(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """The likeliest tag of each word of each sentence."""
        for sentence in sentences:
            if isinstance(sentence, str) or not all(sentence):
                raise ValueError(
                    f"Each sentence must be a list of non-empty words, got {sentence!r:.60}. Split it first."
                )
        return by_sentence(self.predict(self.encode(sentences)) if any(sentences) else [], sentences)

    def to_onnx(self, path: exports.Path) -> None:
        words, affixes, characters = (
            exports.example(),
            exports.example(len(affixes_of("a"))),
            exports.example(4),
        )
        inputs = [words, affixes, characters, 1 + words, exports.LENGTHS]
        tables = {name: getattr(self, name).tokens for name in ("words", "affixes", "characters", "tags")}
        if self.pretrained:
            inputs.append(words)
            tables["vector_words"] = self.pretrained.words.tokens
        exports.export(self._graph, path, inputs, {"characters": ["batch", "time", "letters"]}, **tables)

    def _graph(
        self,
        words: Any,
        affixes: Any,
        characters: Any,
        character_lengths: Any,
        lengths: Any,
        vector_words: Any = None,
    ) -> dict[str, jax.Array]:
        """One sentence a row, since ONNX's recurrent operators know no segments."""
        batch = {"words": words, "affixes": affixes}
        if self.pretrained:
            batch["vectors"] = self.pretrained.table[...][vector_words].astype(jnp.float32)
        networks, each = (self, *self.others), []
        for network in networks:
            spellings = network.read_padded_spellings(characters, character_lengths)
            each.append(network.score(batch, [spellings], lengths=lengths)[0])
        logits = functools.reduce(jnp.add, each)
        if self.crf:
            return {"tags": _best_path(_split_crfs(networks), logits, {"lengths": lengths})}
        return {"tags": logits.argmax(-1)}


def by_sentence(tags: Sequence[str], sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    """Part the tags of running words as the `sentences` are."""
    remaining = iter(tags)
    return [list(itertools.islice(remaining, len(sentence))) for sentence in sentences]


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


def _best_path(crfs: Any, logits: jax.Array, sentences: dict[str, Any]) -> jax.Array:
    """By the sum of the transitions of `crfs`, which `nnx.split` has split."""
    each = [crf.transitions for crf in nnx.merge(*crfs)]
    return heads.crf_viterbi(logits, jax.tree.map(lambda *parts: sum(parts), *each), **sentences)


def _split_crfs(networks: Sequence[Network]) -> Any:
    return nnx.split([network.crf for network in networks])


def _spell_all(graph: Any, state: Any, corpus: Corpus) -> np.ndarray:
    """What a network makes of the spelling of each distinct word."""
    return np.concatenate([_spell(graph, state, *batch) for batch in corpus.spelling_batches()])


@quick_jit
def _spell(graph: Any, state: Any, characters: jax.Array, lengths: jax.Array) -> jax.Array:
    return nnx.merge(graph, state).read_padded_spellings(characters, lengths)


@quick_jit
def _logits(graph: Any, state: Any, batch: Batch, spellings: jax.Array) -> jax.Array:
    network = nnx.merge(graph, state)
    return network.score(batch, [spellings], **_sentences_of(batch))[0]


_viterbi = quick_jit(_best_path)
