"""Collections of recordings: a user's folder or manifest, or the Free Spoken Digit Dataset."""

import collections
import gzip
import hashlib
import io
import itertools
import math
import os
import re
import tarfile
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data.audio import PADDING_SECONDS, SUFFIXES, audio_header, decode_audio, read_audio
from seqjax.data.clips import Clip, find_clips
from seqjax.data.left_out import warn_of_files

LOWEST_RATE, HIGHEST_RATE = 8_000, 16_000
MOST_HOURS = 6  # 1.4 GB at 16 kHz, and room for any of LibriSpeech's dev and test sets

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
    """Every sound in a folder or a manifest of at most `MOST_HOURS`, as `find_clips` finds them.

    All get the lowest rate among the files, but at least 8 and at most 16 kHz. With `transcripts`, each needs
    one. A `LeftOutWarning` names copies, which count once.
    """
    clips = sorted(find_clips(path, transcripts=transcripts))
    distinct: dict[bytes, Recording] = {}
    copies = []
    for recording in read_clips(clips, _common_rate(clips, path), dequantize=dequantize):
        if distinct.setdefault(hashlib.sha256(recording.samples.data).digest(), recording) is not recording:
            copies.append(os.path.relpath(recording.name, path) if Path(path).is_dir() else recording.name)
    warn_of_files(path, copies, "the same sound as another file")
    return list(distinct.values())


def read_clips(clips: Iterable[Clip], rate: int, *, dequantize: bool = False) -> Iterator[Recording]:
    """The sound of each clip, at `rate`. Neighbouring clips of one file share its decoding."""
    for file, parts in itertools.groupby(clips, key=lambda clip: clip.file):
        samples = read_audio(file, rate, dequantize=dequantize).samples
        for clip in parts:
            yield Recording(clip.name, _cut(samples, rate, clip), rate, clip.speaker, clip.transcript)


def _cut(samples: np.ndarray, rate: int, clip: Clip) -> np.ndarray:
    seconds = len(samples) / rate
    part = samples[round(min(clip.start, seconds) * rate) : round(min(clip.end, seconds) * rate)]
    if not len(part) or seconds + PADDING_SECONDS < clip.end < math.inf:
        raise ValueError(
            f"{clip.file}: a clip must lie within its {seconds:.2f} s, got {clip.start:g} to {clip.end:g}. "
            "Give times in seconds."
        )
    return part.copy()  # so that the rest can be freed


def _common_rate(clips: Sequence[Clip], source: str | Path) -> int:
    """The rate to read the clips at. Too much sound is refused here, before any is decoded."""
    hours, lowest = 0.0, HIGHEST_RATE
    for file, parts in itertools.groupby(clips, key=lambda clip: clip.file):
        seconds, rate = audio_header(file)
        hours += sum(max(0, min(clip.end, seconds) - clip.start) for clip in parts) / 3_600
        lowest = min(lowest, rate)
        if hours > MOST_HOURS:
            kind = "folder" if Path(source).is_dir() else "file"
            raise ValueError(
                f"{source}: a {kind} may hold {MOST_HOURS} hours, got {hours:.2f} or more. Use a part of it."
            )
    return max(lowest, LOWEST_RATE)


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
