"""A picture of where the decoder looks."""

import unicodedata
from collections.abc import Sequence
from typing import BinaryIO

from seqjax.data import Pair
from seqjax.tasks.translate.model import Translator
from seqjax.tasks.translate.units import split

PANELS, MOST_LABELS, LONGEST_LABEL = 4, 40, 16


def draw_attention(model: Translator, translated: Sequence[Pair], file: BinaryIO) -> None:
    """Write a PNG of the attention for a few pairs, spread over all of them."""
    from matplotlib.figure import Figure  # slow to import, and needed only at the end

    shown = translated[:: max(1, len(translated) // PANELS)][:PANELS]
    sources, targets = [pair.source for pair in shown], [pair.target or "" for pair in shown]
    figure = Figure(figsize=(4 * len(shown) + 1, 4.5), layout="constrained")
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for axes, source, target, weights in zip(
        panels, sources, targets, model.attention(sources, targets), strict=True
    ):
        image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set(xlabel="source", ylabel="prediction")
        if max(weights.shape) <= MOST_LABELS:
            columns, rows = (
                labels(split(source, model.source_units)),
                labels(split(target, model.target_units)),
            )
            is_wide = max(map(len, columns[:-1])) > 2
            axes.set_xticks(range(len(columns)), columns, rotation=90 if is_wide else 0, parse_math=False)
            axes.set_yticks(range(len(rows)), rows, parse_math=False)
    figure.colorbar(image, ax=panels, label="attention weight")
    figure.savefig(file, format="png")


def labels(tokens: Sequence[str]) -> list[str]:
    """A character that the font lacks is given by its name, and a word with one by its number."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))

    def label(number: int, token: str) -> str:
        if all(font.get_char_index(ord(character)) for character in token):
            return token[:LONGEST_LABEL]
        name = unicodedata.name(token, "") if len(token) == 1 else ""
        return name.rpartition(" ")[2].lower() or f"#{number}"

    return [*(label(number, token) for number, token in enumerate(tokens, 1)), "end"]
