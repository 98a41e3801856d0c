"""The notes in a Standard MIDI File, as a player sounds them.

Real files often hold a key signature, a time code or a chunk that a strict reader refuses, so everything but
the notes is skipped by its length and never interpreted. Counts of tracks and bytes are often wrong too.
"""

import collections
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seqjax.data.left_out import warn_left_out
from seqjax.data.midi_track import END_OF_TRACK_EVENT, Event, Track, read_track

LARGEST_FILE, DRUMS = 10 * 2**20, 9
CLOSING_BYTES = 4  # of a track's last event, which holds no note: a file may lack them
HEADER, CHUNK = struct.Struct(">4sIHHh"), struct.Struct(">4sI")
CHUNK_NAME, KNOWN_CHUNK = re.compile(rb"[ -~]{4}"), re.compile(rb"MTrk|MThd|\Z")
NOTE_ON = re.compile(rb"[\x90-\x9f][\x00-\x7f][\x01-\x7f]")


class Chunks(NamedTuple):
    """What follows the header."""

    tracks: list[Track]
    foreign: int  # how many chunks are a vendor's own
    stray: bytes  # all that is in no chunk, or after a track's end


def read_notes(path: str | Path) -> tuple[np.ndarray, int]:
    """`[notes, 3]`, the number, first tick and last tick of each pitched note; and the ticks in a beat."""
    if (size := Path(path).stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path}: a MIDI file may have {LARGEST_FILE:,} bytes, got {size:,}. Split it.")
    content = Path(path).read_bytes()
    start = content.find(b"MThd")  # past a RIFF or MacBinary wrapper
    try:
        if not 0 <= start <= len(content) - HEADER.size:
            raise ValueError("byte 0: not a complete MIDI file (it has no header)")
        *_, kind, declared, ticks_per_beat = HEADER.unpack_from(content, start)
        tracks, foreign, stray = _chunks(content, start + HEADER.size)
        if not tracks:
            raise ValueError(f"byte {len(content)}: not a complete MIDI file (it has no track)")
    except ValueError as error:
        raise ValueError(f"{path}, {error}. Copy it again, or take it out of the folder.") from error
    if kind > 1 or ticks_per_beat <= 0:
        got = f"type {kind}" if kind > 1 else "no beats"
        raise ValueError(
            f"{path}: MIDI must be of type 0 or 1 and timed in beats, got {got}. Export it again."
        )
    if len(tracks) + foreign < declared:
        warn_left_out(f"{path}: its header counts {declared} tracks, but it has {len(tracks)}. Is it whole?")
    if NOTE_ON.search(stray):
        warn_left_out(f"{path}: left out {len(stray):,} bytes outside its tracks, which may hold notes.")
    return np.array(list(_notes(tracks)), np.int64).reshape(-1, 3), ticks_per_beat


def _chunks(content: bytes, position: int) -> Chunks:
    """Every chunk from `position` on, however many the header counts."""
    tracks, foreign, stray = [], 0, []
    while position < len(content):
        name, body = content[position : position + 4], position + CHUNK.size
        declared_end = body + int.from_bytes(content[position + 4 : body])
        if name == b"MThd":  # another piece, which must not be laid over this one
            stray.append(content[position:])
            break
        if name == b"MTrk":
            end = _track_end(content, body, declared_end)
            may_be_cut = end == len(content) and (body > end or declared_end > end + CLOSING_BYTES)
            tracks.append(read_track(content, body, end, may_be_cut=may_be_cut))
            position = tracks[-1].end
        elif CHUNK_NAME.fullmatch(name) and _is_boundary(content, declared_end):
            foreign, position = foreign + 1, declared_end
        else:
            end = _next_known_chunk(content, position)
            stray.append(content[position:end])
            position = end
    return Chunks(tracks, foreign, b"".join(stray))


def _track_end(content: bytes, start: int, declared_end: int) -> int:
    """The declared end if a track can end there, and otherwise the start of the next track."""
    is_closed = declared_end <= len(content) and content.endswith(END_OF_TRACK_EVENT, start, declared_end)
    if is_closed or _is_boundary(content, declared_end):
        return declared_end
    return _next_known_chunk(content, start)


def _is_boundary(content: bytes, position: int) -> bool:
    """Whether the file ends at `position`, or a chunk starts there."""
    if position + CHUNK.size > len(content):
        return position == len(content)
    name, size = CHUNK.unpack_from(content, position)
    fits = position + CHUNK.size + size <= len(content)
    return name == b"MTrk" or (fits and bool(CHUNK_NAME.fullmatch(name)))


def _next_known_chunk(content: bytes, position: int) -> int:
    """Where the next track or header starts, or else the end of the file."""
    return next(KNOWN_CHUNK.finditer(content, position)).start()


def _notes(tracks: list[Track]) -> Iterator[tuple[int, int, int]]:
    """A key is one key in all tracks. Events of the same tick keep the order that they have in the file."""
    keys: dict[tuple[int, int], dict[int, list[Event]]] = collections.defaultdict(dict)
    for event in sorted((event for track in tracks for event in track.events), key=lambda event: event.tick):
        channel = keys[event.port, event.channel]
        if event.note is not None:
            channel.setdefault(event.note, []).append(event)
        else:
            for events in channel.values():
                if events[-1].is_press:
                    events.append(event)
    last_tick = max(track.last_tick for track in tracks)
    for (_, number), channel in keys.items():
        if number != DRUMS:
            for note, events in channel.items():
                yield from ((note, start, end) for start, end in _held(events, last_tick))


def _held(events: list[Event], last_tick: int) -> Iterator[tuple[int, int]]:
    """The spans for which one key is down: from a press to the next release, or else to the `last_tick`.

    Programs often write a repeated note's press just before the release of the note that it follows. That
    release ends only the earlier note, if another comes next to end the new one.
    """
    start: int | None = None
    struck_again: int | None = None
    for event, following in zip(events, [*events[1:], None], strict=True):
        if start is None:
            start = event.tick if event.is_press else None
        elif event.is_press:
            if event.tick > start:
                yield start, event.tick
                start = struck_again = event.tick
        elif event.tick != struck_again or following is None or following.is_press:
            yield start, event.tick
            start = None
    if start is not None:
        yield start, last_tick
