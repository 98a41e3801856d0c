"""Proteins with their secondary structure, in the format of Qian and Sejnowski (1988)."""

import re
from pathlib import Path
from typing import NamedTuple

from seqjax.data.files import read_text

AMINO_ACIDS, STRUCTURES = "ACDEFGHIKLMNPQRSTVWY", "_eh"  # coil, sheet, helix
RESIDUE = re.compile(r"([a-z])\s+([_ceh])", re.ASCII)


class Protein(NamedTuple):
    """One letter a residue: its amino acid in upper case, and one of `STRUCTURES`."""

    residues: str
    structure: str


def read_proteins(path: str | Path) -> list[Protein]:
    """Read lines such as `G _` and `A h`. `<>`, `end` and `<end>` part proteins, and `#` comments."""
    proteins: list[list[tuple[str, ...]]] = [[]]
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        content = line.partition("#")[0].strip().lower()
        if content in ("<>", "end", "<end>"):
            proteins.append([])
        elif match := RESIDUE.fullmatch(content):
            proteins[-1].append((match[1].upper(), match[2].replace("c", "_")))
        elif content:
            raise ValueError(
                f"{path}, line {number}: expected an amino acid's letter, then _ or c (coil), e (sheet) or "
                f"h (helix), got {line[:40]!r}. Put one residue on a line, and <> before each protein."
            )
    if not any(proteins):
        raise ValueError(f"{path}: expected at least one protein, got none. Is it the right file?")
    return [Protein(*map("".join, zip(*pairs, strict=True))) for pairs in proteins if pairs]
