"""What `seqjax tag` does differently when its tags mark entities."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from seqjax import heads
from seqjax.data import Entity, Vocabulary, entity_tags, find_entities
from seqjax.tasks.tag.corpus import pieces_of

Scheme = Literal["BIO", "BIOES"]
TRANSITIONS = {"BIO": heads.bio_transitions, "BIOES": heads.bioes_transitions}


def scheme_of(tags: Iterable[str]) -> Scheme:
    """IOB1 counts as BIO, and BILOU and BMES as BIOES."""
    return "BIO" if {tag[0] for tag in tags} <= set("BIO") else "BIOES"


def all_tags(tags: Iterable[str], scheme: Scheme) -> Vocabulary:
    """`O` and then every tag of each type, since an entity may be longer than any in training."""
    types = sorted({tag[2:] for tag in tags if tag != "O"})
    entities = [Entity(type_, 0, length) for type_ in types for length in (3, 1)]
    spelt = [tag for e in entities for tag in entity_tags([e], e.stop, bioes=scheme == "BIOES")]
    return Vocabulary(dict.fromkeys(["O", *spelt]), unknown=None)


def entity_starts(tags: Vocabulary) -> np.ndarray:
    """1 for the tags that start an entity, and 0 for the others."""
    return np.array([tag[0] in "BS" for tag in tags.tokens], np.float32)


def well_formed(tags: Sequence[str], scheme: Scheme) -> list[str]:
    """A sentence's tags as the CRF allows them in each piece that training cuts it into.

    >>> well_formed(["I-PER", "O", "I-LOC", "I-LOC"], "BIO")
    ['B-PER', 'O', 'B-LOC', 'I-LOC']
    """
    pieces = ([tags[index] for index in piece] for piece in pieces_of(np.arange(len(tags))))
    bioes = scheme == "BIOES"
    return [tag for piece in pieces for tag in entity_tags(find_entities(piece), len(piece), bioes=bioes)]
