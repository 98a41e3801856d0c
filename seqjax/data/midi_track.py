"""The presses and releases in one track of a MIDI file."""

from typing import NamedTuple

RELEASE, PRESS, CONTROL, PROGRAM, PRESSURE, SYSTEM = 0x8, 0x9, 0xB, 0xC, 0xD, 0xF  # a status's upper half
SYSTEM_EXCLUSIVE, META = (0xF0, 0xF7), 0xFF
SYSTEM_SIZES = {0xF1: 1, 0xF2: 2, 0xF3: 1}  # the data bytes of what a recorder may copy from the cable
PORT, END_OF_TRACK = 0x21, 0x2F  # kinds of meta event
END_OF_TRACK_EVENT = bytes([META, END_OF_TRACK, 0])
ALL_NOTES_OFF = {120, 123, 124, 125, 126, 127}  # the controllers that silence a channel


class Event(NamedTuple):
    """A press or a release. Without a `note`, it releases every key of the channel."""

    tick: int
    port: int
    channel: int
    note: int | None
    is_press: bool


class Track(NamedTuple):
    events: list[Event]
    last_tick: int
    end: int  # the place in the file after its last event


class _Cursor:
    """Reads from `position` up to `end`, and names the place of a fault."""

    def __init__(self, content: bytes, position: int, end: int) -> None:
        self.content, self.position, self.end = content, position, end

    def fault(self, cause: str) -> ValueError:
        return ValueError(f"byte {self.position}: not a complete MIDI file ({cause})")

    def take(self, count: int) -> bytes:
        if self.position + count > self.end:
            raise self.fault("a track ends within an event")
        self.position += count
        return self.content[self.position - count : self.position]

    def byte(self) -> int:
        return self.take(1)[0]

    def number(self) -> int:
        """Seven bits a byte, in up to four bytes. The eighth bit says that another follows."""
        number = 0
        for _ in range(4):
            more, bits = divmod(self.byte(), 0x80)
            number = number << 7 | bits
            if not more:
                return number
        raise self.fault("a number has over four bytes")


def read_track(content: bytes, start: int, end: int, *, may_be_cut: bool) -> Track:
    """Read up to the end-of-track event, or else to `end`. A track that `may_be_cut` must have that event."""
    cursor = _Cursor(content, start, end)
    events: list[Event] = []
    tick, port, status = 0, 0, 0
    while cursor.position < end:
        tick += cursor.number()
        rest = content[cursor.position : min(cursor.position + len(END_OF_TRACK_EVENT), end)]
        if rest == END_OF_TRACK_EVENT[: len(rest)] and rest != END_OF_TRACK_EVENT:  # only that event is cut
            break
        first = cursor.byte()
        if first == META:
            kind = cursor.byte()
            data = cursor.take(cursor.number())
            if kind == END_OF_TRACK:
                return Track(events, tick, cursor.position)
            if kind == PORT and data:
                port = data[0]
        elif first in SYSTEM_EXCLUSIVE:
            cursor.take(cursor.number())
        elif first >> 4 == SYSTEM:
            cursor.take(SYSTEM_SIZES.get(first, 0))
        else:
            if first >= 0x80:  # otherwise the last status still runs
                status, first = first, cursor.byte()
            if not status:
                raise cursor.fault("an event has no status")
            kind, channel = divmod(status, 16)
            second = 0 if kind in (PROGRAM, PRESSURE) else cursor.byte()
            if kind in (PRESS, RELEASE):
                events.append(Event(tick, port, channel, first, is_press=kind == PRESS and second > 0))
            elif kind == CONTROL and first in ALL_NOTES_OFF:
                events.append(Event(tick, port, channel, None, is_press=False))
    if may_be_cut:
        raise cursor.fault("its last track is cut short")
    return Track(events, tick, end)
