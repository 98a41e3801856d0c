"""Numbering tokens."""

from collections import Counter
from collections.abc import Iterable

import numpy as np


class Vocabulary:
    """A numbering of tokens: words, characters or labels.

    Id 0 is `unknown`, which stands for every token outside the vocabulary. With `unknown=None`, as suits
    labels, no id is set aside and such a token is an error. Padding needs no id, since lengths mark it.

    >>> letters = Vocabulary.build("abracadabra", min_count=2)
    >>> letters.tokens
    ('<unk>', 'a', 'b', 'r')
    >>> letters.encode("bard")
    array([2, 1, 3, 0], dtype=int32)
    >>> letters.decode([3, 0])
    ['r', '<unk>']
    """

    def __init__(self, tokens: Iterable[str], *, unknown: str | None = "<unk>") -> None:
        self.unknown = unknown
        reserved = () if unknown is None else (unknown,)
        self.tokens = (*reserved, *(token for token in tokens if token != unknown))
        self._ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            [(token, count)] = Counter(self.tokens).most_common(1)
            raise ValueError(
                f"Tokens must be distinct, got {token!r} {count} times. Use Vocabulary.build on running text."
            )

    @classmethod
    def build(
        cls,
        tokens: Iterable[str],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        unknown: str | None = "<unk>",
    ) -> "Vocabulary":
        """Number the tokens seen `min_count` times or more, commonest first. `max_size` counts `unknown`."""
        if max_size is not None and max_size < 1:
            raise ValueError(f"max_size must be at least 1, got {max_size}. Pass None for no limit.")
        counts = Counter(tokens)
        kept = [token for token, count in counts.items() if count >= min_count and token != unknown]
        kept.sort(key=lambda token: (-counts[token], token))
        room = None if max_size is None else max_size - (unknown is not None)
        return cls(kept[:room], unknown=unknown)

    def encode(self, tokens: Iterable[str]) -> np.ndarray:
        """The int32 id of each token."""
        if self.unknown is not None:
            return np.fromiter((self._ids.get(token, 0) for token in tokens), np.int32)
        try:
            return np.fromiter((self._ids[token] for token in tokens), np.int32)
        except KeyError as error:
            raise ValueError(
                f"A vocabulary with unknown=None encodes only its own tokens, got {error.args[0]!r}. "
                "Build it with that token, or with an unknown token."
            ) from None

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The token of each id."""
        indices = [int(index) for index in ids]
        for index in indices:
            if not 0 <= index < len(self):
                raise ValueError(
                    f"Ids must be in 0..{len(self) - 1}, got {index}. Cut off any padding first."
                )
        return [self.tokens[index] for index in indices]

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and (self.tokens, self.unknown) == (other.tokens, other.unknown)

    def __hash__(self) -> int:
        return hash((len(self), self.unknown))  # cheap, since `jit` hashes a module's attributes on each call

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} tokens, unknown={self.unknown!r})"
