"""The input of the tagger: sentences as batches of words, affixes and spellings, all of one shape."""

import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from seqjax.data import Vocabulary, bucket_length, pack, pad

Batch = dict[str, Any]

ROWS, WIDTH = 16, 48  # sentences lie end to end in the rows of a batch, and so do the spellings of its words
TAGGING_ROWS, TAGGING_WIDTH, SPELLING_ROWS = 8, 256, 256
HEAD, TAIL = 6, 8  # of a long word, only this many first and last characters are spelt out
WITHHOLDING = {"words": 60, "affixes": 100}
CHARACTER_DROPOUT = 0.05


def spelling(word: str) -> str:
    return word if len(word) <= HEAD + TAIL else word[:HEAD] + word[-TAIL:]


def affixes_of(word: str) -> list[str]:
    """A word's shape, as runs of Unicode categories, then its beginnings and endings.

    >>> affixes_of("Tagging")
    ['LuLl', 'ta-', 'tag-', 'tagg-', '~g', '~ng', '-g', '-ng', '-ing', '-ging']
    """
    shape = "".join(kind for kind, _ in itertools.groupby(map(unicodedata.category, spelling(word))))
    word = word.lower()
    letters = unicodedata.normalize("NFD", word[-2:])  # a Korean ending is often only part of a syllable
    endings = [f"~{letters[-n:]}" for n in (1, 2)] + [f"-{word[-n:]}" for n in (1, 2, 3, 4)]
    return [shape, *(f"{word[:n]}-" for n in (2, 3, 4)), *endings]


def vocabularies(running_words: Sequence[str]) -> dict[str, Vocabulary]:
    """The vocabularies of a training text. Their sizes are capped, since each step updates every entry."""
    affixes = itertools.chain.from_iterable(map(affixes_of, set(running_words)))
    return {
        "words": Vocabulary.build(map(str.lower, running_words), max_size=16_000),
        "affixes": Vocabulary.build(affixes, min_count=3, max_size=10_000),
        "characters": Vocabulary.build("".join(running_words), min_count=2),
    }


def pieces_of(sentence: np.ndarray) -> list[np.ndarray]:
    """Training cuts a sentence that exceeds a row into even pieces."""
    return np.array_split(sentence, -(-len(sentence) // WIDTH)) if len(sentence) > WIDTH else [sentence]


class Corpus:
    """Encoded sentences. A distinct word is encoded once, and spelt out once in each batch that has it."""

    def __init__(
        self,
        sentences: Sequence[Sequence[str]],
        words: Vocabulary,
        affixes: Vocabulary,
        characters: Vocabulary,
        look_up: Callable[[Sequence[str]], np.ndarray] | None = None,
    ) -> None:
        """`look_up` gives the pretrained vectors of words."""
        running = [unicodedata.normalize("NFC", word) for sentence in sentences for word in sentence]
        distinct = Vocabulary(dict.fromkeys(running), unknown=None)
        self.text = distinct.encode(running)  # indexes the tables below
        self.lengths = np.array([len(sentence) for sentence in sentences])
        self.words = words.encode(map(str.lower, distinct.tokens))
        self.affixes = np.stack([affixes.encode(affixes_of(word)) for word in distinct.tokens])
        spellings = [characters.encode(spelling(word)) for word in distinct.tokens]
        self.spellings, self.spelling_lengths = pad(spellings, length=HEAD + TAIL)
        self.vectors = look_up(distinct.tokens) if look_up else None

    def batches(self) -> list[Batch]:
        """Every sentence, whole. A batch's `positions` say which running word is in each slot."""
        return [batch | self.vectors_of(batch) for batch in self._with_spellings(self.unspelt_batches())]

    def unspelt_batches(self) -> list[Batch]:
        """`batches` without the characters. They have one shape, unless a sentence is very long."""
        width = bucket_length(self.lengths.max(), shortest=TAGGING_WIDTH, growth=4)
        rows = max(1, TAGGING_ROWS * TAGGING_WIDTH // width)
        return self._batches(np.arange(len(self.text)), self.lengths, rows, width)

    def spelling_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The characters of the distinct words, one word a row, and their lengths. All have one shape."""
        for first in range(0, len(self.spellings), SPELLING_ROWS):
            chosen = slice(first, first + SPELLING_ROWS)
            yield (
                _grow(self.spellings[chosen], SPELLING_ROWS),
                _grow(self.spelling_lengths[chosen], SPELLING_ROWS),
            )

    def training_batches(self, rng: np.random.Generator, word_dropout: float = 0.0) -> list[Batch]:
        """The sentences in random order, cut where they exceed a row, with rare words often withheld.

        Any word, with the chance `word_dropout`, shows nothing but its shape and spelling.
        """
        sentences = np.split(np.arange(len(self.text)), self.lengths.cumsum()[:-1])
        pieces = [piece for sentence in sentences for piece in pieces_of(sentence)]
        pieces = [pieces[index] for index in rng.permutation(len(pieces))]
        lengths = np.array([len(piece) for piece in pieces])
        batches = self._with_spellings(self._batches(np.concatenate(pieces), lengths, ROWS, WIDTH))

        # Something seen n times passes as unknown with probability a / (a + n), which teaches the model to
        # read spellings. Here a follows the share of words seen once: that of new words in new text.
        novelty = np.sum(np.bincount(self.text) == 1) / len(self.text)
        for name, strength in WITHHOLDING.items():
            a, counts = strength * novelty, np.bincount(getattr(self, name)[self.text].ravel())
            for batch in batches:
                batch[name] *= rng.random(batch[name].shape) >= a / (a + counts[batch[name]])
        for batch in batches:
            batch["characters"] *= rng.random(batch["characters"].shape) >= CHARACTER_DROPOUT
            if word_dropout:
                is_shown = rng.random(batch["words"].shape) >= word_dropout
                batch["words"] *= is_shown
                batch["affixes"][..., 1:] *= is_shown[..., None]
        return batches

    def _batches(self, positions: np.ndarray, lengths: np.ndarray, rows: int, width: int) -> list[Batch]:
        """Pack the running words at `positions`, which form sentences of `lengths`."""
        packing, batches = pack(lengths, width), []
        for first in range(0, len(packing.lengths), rows):
            chosen = slice(first, first + rows)
            batch = {
                "positions": _grow(positions[packing.steps[chosen]], rows),
                "lengths": _grow(packing.lengths[chosen], rows),
                "sentence_ids": _grow(packing.segment_ids[chosen], rows, -1),
            }
            text = self.text[batch["positions"]]
            batches.append(batch | {"words": self.words[text], "affixes": self.affixes[text]})
        return batches

    def vectors_of(self, batch: Batch) -> Batch:
        """The batch's pretrained `"vectors"`, if any. They are large, so a batch gets them when it is due."""
        return {} if self.vectors is None else {"vectors": self.vectors[self.text[batch["positions"]]]}

    def _with_spellings(self, batches: list[Batch]) -> list[Batch]:
        batches = [batch | self._spell(self.text[batch["positions"]]) for batch in batches]
        spelling_rows = bucket_length(max(len(batch["characters"]) for batch in batches), growth=1.25)
        for batch in batches:
            for name in ("characters", "character_lengths", "spelling_ids"):
                batch[name] = _grow(batch[name], spelling_rows)
        return batches

    def _spell(self, text: np.ndarray) -> Batch:
        distinct, which = np.unique(text, return_inverse=True)
        lengths = self.spelling_lengths[distinct]
        characters = self.spellings[distinct][np.arange(self.spellings.shape[1]) < lengths[:, None]]
        packing = pack(lengths, WIDTH)
        return {
            "characters": characters[packing.steps],
            "character_lengths": packing.lengths,
            "spelling_ids": packing.segment_ids,
            "first_characters": packing.starts[which],
            "last_characters": (packing.starts + lengths - 1)[which],
        }


def _grow(array: np.ndarray, rows: int, value: int = 0) -> np.ndarray:
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), value, array.dtype)])
