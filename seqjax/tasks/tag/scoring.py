"""How `seqjax tag` scores tags: by accuracy or, if they mark entities, by entity F1."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from seqjax.data import EntityScore, Sentence, entity_scores, is_entity_tag

Tags = Sequence[Sequence[str]]  # of each sentence


def labels_of(sentences: Iterable[Sentence]) -> list[str]:
    return [tag for sentence in sentences for tag in sentence.tags if tag is not None]


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Whether most are `O` or such as `B-PER`, or else all are such as `B`, `I` and `O`."""
    counts = Counter(tags)
    typical = sum(n for tag, n in counts.items() if tag == "O" or ("-" in tag and is_entity_tag(tag)))
    is_untyped = "O" in counts and all(map(is_entity_tag, counts))
    return 2 * typical > len(tags) or is_untyped


def check_entity_tags(sentences: Iterable[Sentence], path: Path) -> None:
    """In a file of entities, a sentence has an entity tag for each word, or no tags at all."""
    for sentence in filter(lambda sentence: any(sentence.tags), sentences):
        for word, tag in zip(sentence.words, sentence.tags, strict=True):
            if tag is None or not is_entity_tag(tag):
                raise ValueError(
                    f"{path}, in the sentence from line {sentence.line}: an entity tag is O, or starts with "
                    f"B-, I-, E- or S-, got {tag and repr(tag[:30])} for {word[:30]!r}. Correct it."
                )


def accuracy(predicted: Tags, sentences: Sequence[Sentence]) -> float:
    """The fraction of labelled running words that are tagged right."""
    hits = [
        tag == label
        for tags, sentence in zip(predicted, sentences, strict=True)
        for tag, label in zip(tags, sentence.tags, strict=True)
        if label is not None
    ]
    return sum(hits) / len(hits)


def entity_f1(predicted: Tags, sentences: Sequence[Sentence]) -> tuple[EntityScore, dict[str, EntityScore]]:
    """`entity_scores` of the labelled sentences."""
    pairs = [(labels_of([s]), tags) for tags, s in zip(predicted, sentences, strict=True) if any(s.tags)]
    return entity_scores([labels for labels, _ in pairs], [tags for _, tags in pairs])


def table(total: EntityScore, by_type: dict[str, EntityScore]) -> list[str]:
    width = max(18, *map(len, by_type), 0)
    rows = [
        f"  {name:<{width}} {score.f1:7.2%} {score.precision:10.2%} {score.recall:8.2%} {score.support:9,}"
        for name, score in [*by_type.items(), ("all", total)]
    ]
    return [f"  {'':<{width}} {'F1':>7} {'precision':>10} {'recall':>8} {'entities':>9}", *rows]
