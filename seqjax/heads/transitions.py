"""Which label may follow which in a CRF, and how well."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Transitions(NamedTuple):
    """A value for each way to start, continue and end a sequence: scores, or booleans for what is allowed."""

    start: Any  # [classes]
    pairs: Any  # [classes, classes], from the row's label to the column's
    end: Any  # [classes]


def constrain(transitions: Transitions, allowed: Transitions) -> Transitions:
    """The scores `transitions`, with -inf for all that is not `allowed`."""
    classes = len(transitions.start)
    check_transitions(allowed, classes)
    if any(jnp.asarray(part).dtype != bool for part in allowed):
        raise ValueError(f"allowed must hold booleans, got {[str(jnp.asarray(a).dtype) for a in allowed]}.")
    return Transitions(
        *(
            jnp.where(jnp.asarray(ok), scores, -jnp.inf)
            for scores, ok in zip(transitions, allowed, strict=True)
        )
    )


def bio_transitions(tags: Sequence[str]) -> Transitions:
    """What is allowed among the tags `O`, `B-X` and `I-X`: `I-X` comes only after `B-X` or `I-X`.

    >>> bio_transitions(["O", "B-PER", "I-PER"]).pairs.astype(int).tolist()
    [[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    """
    _check_scheme(tags, "BIO")
    inside = _starts_with(tags, "I")
    continues = _starts_with(tags, "BI")[:, None] & _same_type(tags)
    return Transitions(~inside, ~inside[None] | continues, np.ones(len(tags), bool))


def bioes_transitions(tags: Sequence[str]) -> Transitions:
    """What is allowed in BIOES: `B-X` and `I-X` are followed by `I-X` or `E-X`, which follow nothing else.

    >>> bioes_transitions(["O", "B-PER", "E-PER", "S-PER"]).pairs.astype(int).tolist()
    [[1, 1, 0, 1], [0, 0, 1, 0], [1, 1, 0, 1], [1, 1, 0, 1]]
    """
    _check_scheme(tags, "BIOES")
    continues, goes_on = _starts_with(tags, "IE"), _starts_with(tags, "BI")
    within = goes_on[:, None] & continues[None] & _same_type(tags)
    return Transitions(~continues, within | (~goes_on[:, None] & ~continues[None]), ~goes_on)


def _check_scheme(tags: Sequence[str], scheme: str) -> None:
    letters = list(scheme.replace("O", ""))
    for tag in tags:
        if tag != "O" and tag.partition("-")[0] not in letters:
            raise ValueError(
                f"{scheme} tags must be O, {'-X, '.join(letters[:-1])}-X or {letters[-1]}-X, got {tag!r}. "
                "For another scheme, build the `Transitions`."
            )


def _starts_with(tags: Sequence[str], letters: str) -> np.ndarray:
    return np.array([tag[0] in letters for tag in tags])


def _same_type(tags: Sequence[str]) -> np.ndarray:
    types = np.array([tag[2:] for tag in tags])
    return types[:, None] == types[None]


def check_transitions(transitions: Transitions, classes: int) -> None:
    wanted = [(classes,), (classes, classes), (classes,)]
    shapes = [np.shape(part) for part in transitions] if isinstance(transitions, Transitions) else None
    if shapes != wanted:
        raise ValueError(
            f"{classes} classes need Transitions(start, pairs, end) of shapes {wanted}, "
            f"got {shapes or type(transitions).__name__}."
        )
