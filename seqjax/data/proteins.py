"""Proteins with their secondary structure: as FASTA, a table, or the columns of Qian and Sejnowski (1988)."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqjax.data.files import read_text
from seqjax.data.rows import find_header, first_cell, rows_under

AMINO_ACIDS, STRUCTURES = "ACDEFGHIKLMNPQRSTVWY", "_eh"  # coil, sheet, helix
STATES = dict.fromkeys("HGI", "h") | dict.fromkeys("EB", "e") | dict.fromkeys("CLTSP_-~. ", "_")  # DSSP's
RESIDUE = re.compile(r"([A-Z])\s+(\S)")
SEQUENCE_COLUMNS = "sequence", "seq", "input", "residues"
STRUCTURE_COLUMNS = "structure", "dssp3", "sst3", "ss3", "q3", "dssp8", "sst8", "ss8", "q8", "dssp", "ss"
NAME_COLUMNS = "name", "id", "pdb_id"
TITLE = re.compile(  # such as 101M:A:secstr, which names a protein and then a part of it
    rf"(?P<name>.*?)(?:[\W_]+(?P<part>{'|'.join(SEQUENCE_COLUMNS + STRUCTURE_COLUMNS)}|secstr|disorder))?",
    re.IGNORECASE,
)


class Protein(NamedTuple):
    """One letter a residue: its amino acid in upper case, and one of `STRUCTURES` if the file gives them."""

    residues: str
    structure: str


class Entry(NamedTuple):
    """A protein as a file spells it, from the given line on."""

    line: int
    name: str
    residues: str
    states: str


class Record(NamedTuple):
    """A FASTA title, whole and split as `TITLE` does, and the lines under it."""

    line: int
    title: str
    name: str
    part: str
    lines: list[str]


def read_proteins(path: str | Path) -> list[Protein]:
    """Read FASTA, a CSV table, or lines such as `G _` and `A h` with `<>` between proteins.

    DSSP's eight states become three: H, G and I are helix, E and B are sheet, and the rest are coil. In FASTA
    a structure follows its residues, in the same record or in the next of that name. Without any, every
    `structure` is empty.
    """
    return [protein for _, protein in read_named_proteins(path)]


def read_named_proteins(path: str | Path) -> list[tuple[str, Protein]]:
    """`read_proteins`, with the FASTA title or the table's name of each, or else its number from 1."""
    lines = read_text(path).split("\n")
    first = next((line.strip() for line in lines if line.strip() and not _is_comment(line)), "")
    uncommented = ["" if line.startswith("#") else line for line in lines]
    try:
        if first.startswith(">"):
            entries = list(_fasta_entries(lines))
        elif (header := find_header(uncommented, SEQUENCE_COLUMNS)) is not None:
            entries = list(_table_entries(uncommented, header))
        else:
            entries = list(_column_entries(lines))
        labelled = any(entry.states for entry in entries)
        proteins = [(e.name or str(number), _protein(e, labelled)) for number, e in enumerate(entries, 1)]
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not proteins:
        raise ValueError(f"{path}: expected at least one protein, got none. Is it the right file?")
    return proteins


def _protein(entry: Entry, labelled: bool) -> Protein:
    residues, states = "".join(entry.residues.split()).removesuffix("*"), entry.states.upper()
    if not re.fullmatch("[A-Za-z]+", residues):
        got = repr(other[0]) if (other := re.search("[^A-Za-z]", residues)) else "none"
        raise ValueError(
            f"line {entry.line}: expected a letter for each amino acid, and then any structure, got {got}. "
            "Correct that protein."
        )
    if unknown := set(states) - STATES.keys():
        raise ValueError(
            f"line {entry.line}: a structure is made of DSSP's letters HGIEBTSP, and C, L, _, -, ~, . or a "
            f"space for coil, got {min(unknown)!r}. Correct that protein."
        )
    if labelled and len(states) != len(residues):
        raise ValueError(
            f"line {entry.line}: each residue needs a state, got {len(residues)} residues and {len(states)} "
            "states. Correct that protein, or give no protein a structure."
        )
    return Protein(residues.upper(), "".join(STATES[state] for state in states))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", ";"))


def _column_entries(lines: list[str]) -> Iterator[Entry]:
    """A residue and its state on each line. `<>`, `end` and `<end>` part proteins, and `#` comments."""
    pairs: list[tuple[str, ...]] = []
    for number, line in enumerate([*lines, "<>"], start=1):
        content = line.partition("#")[0].strip().upper()
        if content in ("<>", "END", "<END>"):
            if pairs:
                residues, states = map("".join, zip(*pairs, strict=True))
                yield Entry(number - len(pairs), "", residues, states)
            pairs = []
        elif (match := RESIDUE.fullmatch(content)) and match[2] in STATES:
            pairs.append(match.groups())
        elif content:
            raise ValueError(
                f"line {number}: expected an amino acid's letter, then _ or c (coil), e (sheet), h (helix) "
                f"or another DSSP state, got {line[:40]!r}. Put one residue on a line and <> before each "
                "protein, or use FASTA, or a table with a column named sequence."
            )


def _table_entries(lines: list[str], header: int) -> Iterator[Entry]:
    for number, row in rows_under(lines, header):
        chain = "".join(first_cell(row, SEQUENCE_COLUMNS).split())
        states = first_cell(row, STRUCTURE_COLUMNS).replace("\n", "")
        yield Entry(number, first_cell(row, NAME_COLUMNS).strip(), chain, _fitted(states, len(chain)))


def _fitted(states: str, length: int) -> str:
    """Spaces around a structure are coil if it needs them to have that `length`."""
    return states if len(states) == length else states.strip()


def _fasta_entries(lines: list[str]) -> Iterator[Entry]:
    records = (record for record in _records(lines) if record.part != "disorder")
    for name, namesakes in itertools.groupby(records, key=lambda record: record.name):
        first, *others = namesakes
        is_marked = all(other.part in ("secstr", *STRUCTURE_COLUMNS) for other in others)
        is_evident = not _is_structure(first.lines) and all(_is_structure(other.lines) for other in others)
        if others and (is_marked or is_evident):
            yield Entry(first.line, name, "".join(first.lines), _states(others[0], first.lines))
        else:
            yield from map(_whole_entry, [first, *others])


def _records(lines: list[str]) -> list[Record]:
    records: list[Record] = []
    for number, line in enumerate(lines, start=1):
        content = line.lstrip("\ufeff ")  # files joined end to end each bring their BOM
        if content.startswith(">") and (title := TITLE.fullmatch(content[1:].strip())):
            records.append(Record(number, title[0], title["name"], (title["part"] or "").lower(), []))
        elif records and not _is_comment(line):
            records[-1].lines.append(line)
    return records


def _is_structure(lines: list[str]) -> bool:
    return all(set(line.strip().upper()) <= STATES.keys() for line in lines)


def _states(record: Record, residue_lines: list[str]) -> str:
    """Where coil is a space, as in the PDB's files, an editor may have cut it from the ends of lines."""
    text = "".join(record.lines).upper()
    if set(text) & set("CL_-~.") or not (" " in text or record.part == "secstr"):
        return "".join(text.split())
    widths = [len(line.strip()) for line in residue_lines]
    widths += [0] * len(record.lines)
    return "".join(line.rstrip().ljust(width) for line, width in zip(record.lines, widths, strict=False))


def _whole_entry(record: Record) -> Entry:
    """A record of residues, or of residues and then their states, each on any number of lines.

    Most states are amino acids too. So lines of nothing but states are a structure only if they are about as
    long as the lines before them. A short tail such as HHHHHH is part of the chain.
    """
    lines = [line for line in record.lines if line.strip()]
    sizes = list(itertools.accumulate(map(len, lines)))
    cut = min(range(1, len(lines)), key=lambda cut: abs(2 * sizes[cut - 1] - sizes[-1]), default=0)
    if cut and _is_structure(lines[cut:]) and 3 * sizes[cut - 1] <= 2 * sizes[-1]:
        states = _states(record._replace(lines=lines[cut:]), lines[:cut])
        return Entry(record.line, record.title, "".join(lines[:cut]), states)
    return Entry(record.line, record.title, "".join(lines), "")
