"""Where a user's sounds are, and what is said in them: from a folder, LibriSpeech's layout or a manifest."""

import itertools
import json
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqjax.data.audio import CHAPTER_SUFFIX, audio_files
from seqjax.data.files import read_text
from seqjax.data.rows import Row, find_header, first_cell, rows_under

TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
PATH_COLUMNS = (
    *("path", "audio_filepath", "audio_path", "file_name", "filename", "file", "wav_filename", "wav"),
    "audio",
)
TEXT_COLUMNS = "text", "sentence", "transcript", "transcription", "wrd"
SPEAKER_COLUMNS = "speaker", "speaker_id", "client_id", "spk_id"
START_COLUMNS, END_COLUMNS = ("offset", "start", "start_time"), ("end", "end_time", "stop")


class Clip(NamedTuple):
    """A sound file, from `start` to `end` in seconds. The speaker and the transcript may be empty."""

    file: Path
    speaker: str = ""
    transcript: str = ""
    start: float = 0.0
    end: float = math.inf

    @property
    def name(self) -> str:
        is_whole = self.start == 0 and self.end == math.inf
        return str(self.file) if is_whole else f"{self.file} from {self.start:.10g} s"


def find_clips(path: str | Path, *, transcripts: bool | None = None) -> list[Clip]:
    """The sounds that a manifest lists, those in a folder, or one sound file.

    A manifest is CSV, TSV or JSON Lines, with a `path` for each sound and any `text`, `speaker`, `start` and
    `end`. In a folder, a speaker is a sub-folder or, in LibriSpeech's layout, the start of a file's name.
    With `transcripts=True` each sound needs a transcript, and with `False` none is looked for in a folder.
    """
    path = Path(path)
    if _kind(path) in TABLE_SUFFIXES + JSON_SUFFIXES and not path.is_dir():
        return _read_manifest(path, needs_text=bool(transcripts))
    clips = []
    for file in audio_files(path):
        transcript = "" if transcripts is False else read_transcript(file)
        if transcripts and not transcript:
            raise ValueError(
                f"{file}: expected its transcript beside it. Write it in {file.stem}.txt, or give a manifest."
            )
        clips.append(Clip(file, unicodedata.normalize("NFC", _speaker(file, path)), transcript))
    return clips


def read_transcript(sound: str | Path) -> str:
    """What is said in a sound, in lower case and NFC with single spaces; else nothing.

    That is the text of the `.txt` file beside it or, for LibriSpeech's `19-198-0001.flac`, of its line in
    `19-198.trans.txt`.
    """
    sound = Path(sound)
    for suffix in (".txt", ".TXT", ".Txt"):
        if (path := sound.with_suffix(suffix)).is_file():
            if not (text := _normalised(read_text(path))):
                raise ValueError(f"{path}: the transcript is empty. Save what is said as UTF-8.")
            return text
    if not (chapter := _chapter(sound)).is_file():
        return ""
    for name, *words in filter(None, map(str.split, read_text(chapter).split("\n"))):
        if name == sound.stem and words:
            return _normalised(" ".join(words))
    raise ValueError(f"{chapter}: expected a line with {sound.stem} and what is said, got none. Add it.")


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.lower().split()))


def _chapter(sound: Path) -> Path:
    return sound.with_name(sound.stem.rpartition("-")[0] + CHAPTER_SUFFIX)


def _speaker(file: Path, folder: Path) -> str:
    if _chapter(file).is_file():
        return file.name.partition("-")[0]
    parts = file.relative_to(folder).parts
    return parts[0] if len(parts) > 1 else ""


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_manifest(path: Path, needs_text: bool) -> list[Clip]:
    lines, clips = read_text(path).split("\n"), []
    try:
        for number, row in _json_rows(lines) if _kind(path) in JSON_SUFFIXES else _table_rows(lines):
            try:
                clips.append(_clip(row, path.parent, needs_text))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not clips:
        raise ValueError(f"{path}: expected a row for each sound, got none. Is it the right file?")
    return clips


def _table_rows(lines: list[str]) -> Iterator[tuple[int, Row]]:
    if (header := find_header(lines, PATH_COLUMNS)) is None:
        raise ValueError(
            f"line 1: expected a header with a column named {_one_of(PATH_COLUMNS)}, got {lines[0][:60]!r}. "
            "Add one, such as path,text."
        )
    return rows_under(lines, header)


def _json_rows(lines: list[str]) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))  # files joined end to end each bring their BOM
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(
                f"line {number}: expected a whole JSON object on each line, got {line[:60]!r}. "
                "Save it as JSON Lines."
            )
        plain = {key: value for key, value in record.items() if isinstance(value, str | int | float)}
        yield number, {key.lower(): str(value) for key, value in plain.items()}


def _clip(row: Row, folder: Path, needs_text: bool) -> Clip:
    file, transcript = _sound_file(row, folder), _normalised(first_cell(row, TEXT_COLUMNS))
    if needs_text and not transcript:
        raise ValueError(f"expected what is said under {_one_of(TEXT_COLUMNS)}, got nothing. Add it.")
    speaker = unicodedata.normalize("NFC", first_cell(row, SPEAKER_COLUMNS).strip())
    return Clip(file, speaker, transcript, *_span(row))


def _sound_file(row: Row, folder: Path) -> Path:
    if not (name := first_cell(row, PATH_COLUMNS).strip().replace("\\", "/")):
        raise ValueError(f"expected a sound file under {_one_of(PATH_COLUMNS)}, got nothing. Add it.")
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    for place, spelling in itertools.product((folder, folder / "clips"), spellings):  # Common Voice has clips
        if (place / spelling).is_file():
            return place / spelling
    raise ValueError(f"there is no file {folder / name}. Give paths from the manifest's folder, or absolute.")


def _span(row: Row) -> tuple[float, float]:
    """A duration without a start merely describes the file."""
    start, end = first_cell(row, START_COLUMNS).strip(), first_cell(row, END_COLUMNS).strip()
    duration = row.get("duration", "").strip() if start and not end else ""
    first = _seconds(start or "0")
    last = _seconds(end) if end else first + _seconds(duration) if duration else math.inf
    if last <= first:
        raise ValueError(f"a clip must end after its start, got {first:g} to {last:g} s. Correct it.")
    return first, last


def _seconds(cell: str) -> float:
    try:
        seconds = float(cell)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expected a time in seconds, such as 1.5, got {cell[:20]!r}. Correct it.")
    return seconds


def _one_of(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
