"""The data of `seqjax translate`, split for training and validation."""

import zlib
from pathlib import Path
from typing import NamedTuple

from seqjax.data import read_pairs
from seqjax.tasks.terminal import note
from seqjax.tasks.translate.options import Options
from seqjax.tasks.translate.units import split

LONGEST = 255  # tokens on either side of a pair to learn from: attention takes time by their product
MOST_SET_ASIDE = 5_000


class Example(NamedTuple):
    source: tuple[str, ...]
    target: tuple[str, ...]


class Examples(NamedTuple):
    training: list[Example]
    validation: list[Example]


def read_examples(path: Path, options: Options) -> list[Example]:
    pairs = read_pairs(path)
    if not any(pair.target for pair in pairs):
        raise ValueError(
            f"{path}: training and validation need a source, a tab and a target on each line, got no target. "
            "Save it with tabs between the columns."
        )
    if all(source.startswith('"') and source.endswith('"') for source, _ in pairs):
        note(f"Warning: {path}: every source is in quotation marks, which are read as part of it.")
    examples = [
        Example(tuple(split(source, options.source)), tuple(split(target, options.target)))
        for source, target in pairs
        if target
    ]
    short = [example for example in examples if max(map(len, example)) <= LONGEST]
    if not short:
        raise ValueError(f"{path}: a text may have {LONGEST} tokens, but every pair has more. Split them up.")
    reasons = {"no target": len(pairs) - len(examples), f"over {LONGEST} tokens": len(examples) - len(short)}
    for reason, count in reasons.items():
        if count:
            note(f"Warning: {path}: left out {count:,} of {len(pairs):,} lines, which have {reason}.")
    return short


def set_aside(examples: list[Example], path: Path) -> Examples:
    """A tenth of the distinct sources serves for validation, with all their targets."""
    sources = sorted({e.source for e in examples}, key=lambda s: (zlib.crc32(" ".join(s).encode()), s))
    if len(sources) < 2:
        raise ValueError(f"{path}: one source cannot serve for validation too. Add more, or --dev.")
    aside = set(sources[::10][:MOST_SET_ASIDE])
    return Examples(
        [e for e in examples if e.source not in aside], [e for e in examples if e.source in aside]
    )


def warn_of_new_words(data: Examples, options: Options) -> None:
    """Words that training never has can be neither read nor written."""
    for side in ("source", "target"):
        known = {token for example in data.training for token in getattr(example, side)}
        is_new = [token not in known for example in data.validation for token in getattr(example, side)]
        if getattr(options, side) == "words" and sum(is_new) > len(is_new) / 2:
            note(
                f"Warning: {sum(is_new) / len(is_new):.0%} of the {side} words in validation are not in "
                f"training. Try --{side} characters."
            )
