"""The notes in a Standard MIDI File.

Real files often hold a key signature, a time code or a chunk that a strict reader refuses, so everything but
the notes is skipped by its length and never interpreted.
"""

import collections
import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

LARGEST_FILE, DRUMS = 10 * 2**20, 9
RELEASE, PRESS, PROGRAM, PRESSURE = 0x8, 0x9, 0xC, 0xD  # the upper half of a status byte
SYSTEM_EXCLUSIVE, META, END_OF_TRACK = (0xF0, 0xF7), 0xFF, 0x2F

Event = tuple[int, int, int, bool]  # tick, channel, note, whether it is pressed


def read_notes(path: str | Path) -> tuple[np.ndarray, int]:
    """`[notes, 3]`, the number, first tick and last tick of each pitched note; and the ticks in a beat."""
    if (size := Path(path).stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path}: a MIDI file may have {LARGEST_FILE:,} bytes, got {size:,}. Split it.")
    content = Path(path).read_bytes()
    file = io.BytesIO(content)
    file.seek(max(content.find(b"MThd"), 0))  # past a RIFF or MacBinary wrapper
    try:
        kind, tracks, ticks_per_beat = struct.unpack_from(">HHh", _chunk(file, b"MThd"))
        events = [event for _ in range(tracks) for event in _events(_chunk(file, b"MTrk"))]
    except (struct.error, ValueError) as error:
        cause = error if isinstance(error, ValueError) else "a chunk is missing or ends too soon"
        raise ValueError(
            f"{path}, byte {file.tell()}: not a complete MIDI file ({cause}). "
            "Copy it again, or take it out of the folder."
        ) from error
    if kind > 1 or ticks_per_beat <= 0:
        got = f"type {kind}" if kind > 1 else "no beats"
        raise ValueError(
            f"{path}: MIDI must be of type 0 or 1 and timed in beats, got {got}. Export it again."
        )
    notes = _paired(sorted(event for event in events if event[1] != DRUMS))
    return np.array(list(notes), np.int64).reshape(-1, 3), ticks_per_beat


def _chunk(file: io.BytesIO, wanted: bytes) -> bytes:
    """The content of the next chunk of that name."""
    while True:
        name, size = struct.unpack(">4sI", file.read(8))
        [content] = struct.unpack(f"{size}s", file.read(size))
        if name == wanted:
            return content


def _events(content: bytes) -> Iterator[Event]:
    track, tick, status = io.BytesIO(content), 0, 0
    while track.tell() < len(content):
        tick += _number(track)
        first = _byte(track)
        if first in (META, *SYSTEM_EXCLUSIVE):
            if first == META and _byte(track) == END_OF_TRACK:
                return
            track.seek(_number(track), io.SEEK_CUR)
            continue
        if first >= 0x80:
            status, first = first, _byte(track)
        if not 0x80 <= status < 0xF0:
            raise ValueError(f"the track that ends there has an event with the status {status:#04x}")
        kind, channel = divmod(status, 16)
        velocity = 0 if kind in (PROGRAM, PRESSURE) else _byte(track)
        if kind in (PRESS, RELEASE):
            yield tick, channel, first, kind == PRESS and velocity > 0


def _byte(track: io.BytesIO) -> int:
    return struct.unpack("B", track.read(1))[0]


def _number(track: io.BytesIO) -> int:
    """Seven bits a byte, in up to four bytes. The eighth bit says that another follows."""
    number = 0
    for _ in range(4):
        more, bits = divmod(_byte(track), 0x80)
        number = number << 7 | bits
        if not more:
            return number
    raise ValueError("the track that ends there has a number of over four bytes")


def _paired(events: list[Event]) -> Iterator[tuple[int, int, int]]:
    """A key's presses and releases pair off in order, whatever their tracks.

    If they do not match, a note lasts until the key's next release, or else until the last event.
    """
    keys: dict[tuple[int, int], tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for tick, channel, note, is_pressed in events:
        keys[channel, note][is_pressed].append(tick)
    for (_, note), (ends, starts) in keys.items():
        if len(starts) != len(ends) or np.greater(starts, ends).any():
            ends = np.array([*ends, events[-1][0]])[np.searchsorted(ends, starts, "right")].tolist()
        yield from ((note, start, end) for start, end in zip(starts, ends, strict=True))
