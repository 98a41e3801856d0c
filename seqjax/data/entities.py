"""Entities as spans of words, the tags that mark them, and their F1."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ENTITY_TAG = re.compile(r"O|[BIESLUM](-.+)?")
SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES


class Entity(NamedTuple):
    """The words `[start:stop]` of a sentence."""

    type: str
    start: int
    stop: int


class EntityScore(NamedTuple):
    """`support` is the number of true entities. A ratio of no entities is 0."""

    f1: float
    precision: float
    recall: float
    support: int


def is_entity_tag(tag: str) -> bool:
    """Whether it is `O`, or a letter of BIO, BIOES, BILOU or BMES with any `-type`."""
    return ENTITY_TAG.fullmatch(tag) is not None


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """The entities of a sentence. As in conlleval, an `I` or `E` that continues none starts one.

    >>> find_entities(["B-PER", "I-PER", "O", "I-LOC"])
    [Entity(type='PER', start=0, stop=2), Entity(type='LOC', start=3, stop=4)]
    """
    entities: list[Entity] = []
    open_type = None
    for index, tag in enumerate(tags):
        if not is_entity_tag(tag):
            raise ValueError(f"An entity tag is O, or starts with B-, I-, E- or S-, got {tag!r}.")
        letter, type_ = SYNONYMS.get(tag[0], tag[0]), tag[2:]
        if letter in "IE" and type_ == open_type:
            entities[-1] = entities[-1]._replace(stop=index + 1)
        elif letter != "O":
            entities.append(Entity(type_, index, index + 1))
        open_type = type_ if letter in "BI" else None
    return entities


def entity_tags(entities: Iterable[Entity], length: int, *, bioes: bool = False) -> list[str]:
    """The BIO or BIOES tags of a sentence of `length` words, whose entities do not overlap.

    >>> entity_tags([Entity("PER", 0, 2), Entity("LOC", 3, 4)], 4, bioes=True)
    ['B-PER', 'E-PER', 'O', 'S-LOC']
    """
    tags = ["O"] * length
    for entity in entities:
        size = entity.stop - entity.start
        if entity.start < 0 or size < 1 or tags[entity.start : entity.stop] != ["O"] * size:
            raise ValueError(f"Entities must lie apart, within the {length} words, got {entity}.")
        letters = ["B"] + ["I"] * (size - 1)
        if bioes:
            letters[-1] = "S" if size == 1 else "E"
        tags[entity.start : entity.stop] = [f"{x}-{entity.type}" if entity.type else x for x in letters]
    return tags


def entity_scores(
    labels: Iterable[Sequence[str]], predicted: Iterable[Sequence[str]]
) -> tuple[EntityScore, dict[str, EntityScore]]:
    """The score over all entities, and that of each type, from the tags of each sentence.

    An entity is right if its type and both its ends are. The figures are those of conlleval, and of seqeval's
    default mode.

    >>> total, by_type = entity_scores([["B-PER", "O", "B-LOC"]], [["B-PER", "B-LOC", "I-LOC"]])
    >>> total.f1, by_type["LOC"].f1
    (0.5, 0.0)
    """
    true, found, right = Counter[str](), Counter[str](), Counter[str]()
    for wanted, given in zip(labels, predicted, strict=True):
        if len(wanted) != len(given):
            raise ValueError(f"A sentence of {len(wanted)} labels needs as many tags, got {len(given)}.")
        these, those = set(find_entities(wanted)), set(find_entities(given))
        for counts, entities in ((true, these), (found, those), (right, these & those)):
            counts.update(entity.type for entity in entities)
    types = sorted(set(itertools.chain(true, found)))
    by_type = {type_: _score(right[type_], found[type_], true[type_]) for type_ in types}
    return _score(right.total(), found.total(), true.total()), by_type


def _score(right: int, found: int, true: int) -> EntityScore:
    return EntityScore(2 * right / max(found + true, 1), right / max(found, 1), right / max(true, 1), true)
