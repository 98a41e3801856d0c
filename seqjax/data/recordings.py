"""Collections of recordings: a user's folder, or the Free Spoken Digit Dataset."""

import collections
import gzip
import hashlib
import io
import os
import re
import tarfile
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data.audio import SUFFIXES, audio_files, audio_header, decode_audio, read_audio
from seqjax.data.files import read_text
from seqjax.data.left_out import warn_of_files

LOWEST_RATE, HIGHEST_RATE = 8_000, 16_000
MOST_HOURS = 5  # in a folder: 1.2 GB at 16 kHz

FSDD_MEMBER = re.compile(r"(?:^|/)recordings/(\d_[a-z]+_\d+)\.wav$")
FSDD_DIGEST = "805d126b19fa6708357f6689a286b87b0d469b9cf1a67995df0a95a5cadd2a38"
FSDD_RATE, FSDD_LARGEST_FILE = 8_000, 100_000


class Recording(NamedTuple):
    """A named sound, who speaks in it and, if that is known, what they say."""

    name: str
    samples: np.ndarray
    rate: int
    speaker: str = ""
    transcript: str = ""


class Splits(NamedTuple):
    """Recordings to learn from, to choose a model on, and to score it on."""

    training: list[Recording]
    validation: list[Recording]
    test: list[Recording]


def read_recordings(
    path: str | Path, *, transcripts: bool = False, dequantize: bool = False
) -> list[Recording]:
    """Every sound in a folder of at most `MOST_HOURS`. A `LeftOutWarning` names copies, which count once.

    All get the lowest rate among the files, but at least 8 and at most 16 kHz. A file's speaker is the
    sub-folder of `path` that it lies in. With `transcripts`, each needs one: see `read_transcript`.
    """
    files = audio_files(path)
    rate = _common_rate(files, path)
    distinct: dict[bytes, Recording] = {}
    copies = []
    for file in files:
        transcript = read_transcript(file) if transcripts else ""
        if transcripts and not transcript:
            raise ValueError(f"{file}: expected its transcript beside it. Write it in {file.stem}.txt.")
        samples, folders = read_audio(file, rate, dequantize=dequantize).samples, file.relative_to(path).parts
        speaker = unicodedata.normalize("NFC", folders[0]) if len(folders) > 1 else ""
        recording = Recording(str(file), samples, rate, speaker, transcript)
        if distinct.setdefault(hashlib.sha256(samples.data).digest(), recording) is not recording:
            copies.append(file.relative_to(path))
    warn_of_files(path, copies, "the same sound as another file")
    return list(distinct.values())


def _common_rate(files: Sequence[Path], source: str | Path) -> int:
    """The rate to read the files at. Too much sound is refused here, before any is decoded."""
    hours, lowest = 0.0, HIGHEST_RATE
    for file in files:
        seconds, rate = audio_header(file)
        hours, lowest = hours + seconds / 3_600, min(lowest, rate)
        if hours > MOST_HOURS:
            raise ValueError(
                f"{source}: a folder may hold {MOST_HOURS} hours, got {hours:.2f} or more. Use a part of it."
            )
    return max(lowest, LOWEST_RATE)


def read_transcript(sound: str | Path) -> str:
    """The text in the `.txt` file beside a sound, in lower case and NFC with single spaces; else none."""
    for suffix in (".txt", ".TXT", ".Txt"):
        if (path := Path(sound).with_suffix(suffix)).is_file():
            text = unicodedata.normalize("NFC", " ".join(read_text(path).lower().split()))
            if not text:
                raise ValueError(f"{path}: the transcript is empty. Save what is said as UTF-8.")
            return text
    return ""


def split_recordings(recordings: Sequence[Recording], source: str | Path) -> Splits:
    """Set aside a tenth each for validation and the test, by name alone. Errors name the `source`.

    Files such as `a.wav` and `a.mp3` are likely one take in two formats, so they stay on one side.
    """
    takes: dict[tuple[str | int, str], list[Recording]] = collections.defaultdict(list)
    for index, recording in enumerate(recordings):
        name, suffix = os.path.splitext(recording.name)
        is_file = suffix.lower() in SUFFIXES
        takes[name if is_file else index, recording.speaker].append(recording)
    if len(takes) < 3:
        raise ValueError(
            f"{source}: training, validation and the test need 3 or more distinct recordings, "
            f"got {len(takes)}. Add more."
        )

    def lot(take: list[Recording]) -> int:
        stem = unicodedata.normalize("NFC", Path(take[0].name).stem).lower()
        return zlib.crc32(ascii((stem, take[0].speaker)).encode())

    shuffled, each = sorted(takes.values(), key=lot), max(1, len(takes) // 10)
    parts = shuffled[2 * each :], shuffled[:each], shuffled[each : 2 * each]
    return Splits(*([recording for take in part for recording in take] for part in parts))


def read_fsdd(archive: str | Path, *, dequantize: bool = False) -> Splits:
    """The 3,000 spoken digits of FSDD 1.0.10, from `dataset_files("fsdd")["recordings"]`.

    Each speaker says each digit 50 times. Takes 0-4 are the data set's own test split, takes 5-9 serve
    for validation, and the other 40 for training.
    """
    splits = Splits([], [], [])
    for name, content in _fsdd_members(archive).items():
        digit, speaker, take = name.split("_")
        audio = decode_audio(io.BytesIO(content), name, FSDD_RATE, dequantize=dequantize)
        split = splits.test if int(take) < 5 else splits.validation if int(take) < 10 else splits.training
        split.append(Recording(name, *audio, speaker, digit))
    return splits


def _fsdd_members(archive: str | Path) -> dict[str, bytes]:
    """The recordings in order of name. They are what is checked, since the archive's own bytes vary."""
    members = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                match = FSDD_MEMBER.search(member.name)
                if match and member.isfile() and (file := tar.extractfile(member)):
                    members[match[1]] = file.read(FSDD_LARGEST_FILE)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{archive}: expected a complete .tar.gz. Delete it and fetch it again.") from error
    members, digest = dict(sorted(members.items())), hashlib.sha256()
    for name, content in members.items():
        digest.update(name.encode() + content)
    if digest.hexdigest() != FSDD_DIGEST:
        raise ValueError(
            f"{archive}: expected the 3,000 recordings of FSDD 1.0.10, got {len(members):,} with another "
            "checksum. Delete it and fetch it again."
        )
    return members
