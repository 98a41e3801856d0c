"""How the times of a series advance: by a fixed amount, by months, or by some days of each week."""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np

DAY = np.timedelta64(1, "D")
WEEK, YEAR = 7 * DAY, np.timedelta64(8766, "h")
UNITS = {"week": "W", "day": "D", "hour": "h", "minute": "m", "second": "s", "microsecond": "us"}
WEEKDAYS = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
ROUND_STEPS = np.array(
    [
        *(np.timedelta64(count, unit) for unit in ("s", "m") for count in (1, 2, 5, 10, 15, 30)),
        *(np.timedelta64(hours, "h") for hours in (1, 2, 3, 4, 6, 12, 24, 168)),
    ]
)
JITTER = 0.1  # of a step: a time that is nearer than this to a step is on it


class Clock(abc.ABC):
    """Converts between times and whole steps. Its `str` is the length of a step."""

    @abc.abstractmethod
    def steps(self, origin: np.generic, times: np.ndarray) -> np.ndarray:
        """How many steps after `origin` each time is, as floats."""

    @abc.abstractmethod
    def times(self, origin: np.generic, steps: np.ndarray) -> np.ndarray:
        """The times that are these whole `steps` after `origin`."""

    @property
    @abc.abstractmethod
    def season(self) -> int | None:
        """The steps in a day, a week or a year, whichever is the shortest cycle. None if there is none."""


@dataclasses.dataclass(frozen=True)
class Even(Clock):
    """Steps of one length, between dates or between numbers."""

    step: np.ndarray

    def steps(self, origin: np.generic, times: np.ndarray) -> np.ndarray:
        return (times - origin) / self.step

    def times(self, origin: np.generic, steps: np.ndarray) -> np.ndarray:
        return origin + steps * self.step

    @property
    def season(self) -> int | None:
        if self.step.dtype.kind != "m":
            return None
        for cycle in DAY, WEEK, YEAR:
            count = float(cycle / self.step)
            if count >= 2 and abs(count - round(count)) < 0.01 * count:
                return round(count)
        return None

    def __str__(self) -> str:
        if self.step.dtype.kind != "m":
            return f"{self.step:g}"
        counts = {name: float(self.step / np.timedelta64(1, code)) for name, code in UNITS.items()}  # type: ignore[call-overload]
        unit = next(name for name, count in counts.items() if count.is_integer())
        return _counted(int(counts[unit]), unit)


@dataclasses.dataclass(frozen=True)
class Months(Clock):
    """Steps of `count` months, on the origin's day of the month or else at each month's end."""

    count: int
    at_end: bool

    def steps(self, origin: np.generic, times: np.ndarray) -> np.ndarray:
        return (_month(times) - _month(origin)).astype(int) / self.count

    def times(self, origin: np.generic, steps: np.ndarray) -> np.ndarray:
        months = _month(origin) + steps * self.count
        days = _day(months + 1) - 1
        if not self.at_end:
            days = np.minimum(days, _day(months) + (_day(origin) - _day(_month(origin))))
        return days + (origin - _day(origin))

    @property
    def season(self) -> int | None:
        return 12 // self.count if self.count in (1, 2, 3, 4, 6) else None

    def __str__(self) -> str:
        return _counted(self.count, "month") if self.count % 12 else _counted(self.count // 12, "year")


@dataclasses.dataclass(frozen=True)
class Weekdays(Clock):
    """A step on each of some days of the week, such as "Mon Tue Wed Thu Fri"."""

    days: str

    def steps(self, origin: np.generic, times: np.ndarray) -> np.ndarray:
        return np.busday_count(_day(origin), _day(times), self.days).astype(float)

    def times(self, origin: np.generic, steps: np.ndarray) -> np.ndarray:
        return np.busday_offset(_day(origin), steps, weekmask=self.days) + (origin - _day(origin))

    @property
    def season(self) -> int:
        return len(self.days.split())

    def __str__(self) -> str:
        return f"1 day of {self.days}"


def find_clock(series: Sequence[np.ndarray]) -> Clock:
    """The clock that fits the times of these series, each sorted and distinct. One has at least two."""
    times, gaps = np.concatenate(series), np.concatenate([np.diff(each) for each in series])
    step = _usual_step(gaps)
    if times.dtype.kind != "M":
        return Even(step)
    if step >= 26 * DAY and (months := _months(series)):
        return months
    if step == DAY and np.ptp(times) >= 3 * WEEK:
        weekdays = np.unique((_day(times).astype(int) + 3) % 7)  # day 0 was a Thursday
        if len(weekdays) < 7:
            return Weekdays(" ".join(WEEKDAYS[day] for day in weekdays))
    return Even(step)


def _usual_step(gaps: np.ndarray) -> np.ndarray:
    """A short gap, if nearly all are multiples of it. Otherwise the times are irregular: about the median."""
    gaps = np.sort(gaps)
    multiples = gaps / gaps[len(gaps) // 10]
    if np.mean(abs(multiples - multiples.round()) <= 2 * JITTER) < 0.9:
        return _rounded(gaps[len(gaps) // 2])
    single = gaps[multiples.round() == 1]
    if gaps.dtype.kind == "f":  # such as twelfths of a year, each rounded
        return single.mean()
    return single[len(single) // 2]


def _rounded(gap: np.ndarray) -> np.ndarray:
    """Between dates, the next longer step that fits a day or a week, if there is one."""
    if gap.dtype.kind != "m" or not ROUND_STEPS[0] < gap < ROUND_STEPS[-1]:
        return gap
    return ROUND_STEPS[np.searchsorted(ROUND_STEPS, gap)]


def _months(series: Sequence[np.ndarray]) -> Months | None:
    """Dates are monthly if each series keeps to about one day of the month, which weekends may move."""
    counts = np.concatenate([np.diff(_month(times)).astype(int) for times in series])
    passed = [(_day(times) - _day(_month(times))).astype(int) for times in series]
    left = np.concatenate([(_day(_month(times) + 1) - _day(times)).astype(int) for times in series])
    at_end = bool(left.min() == 1 and left.max() <= 4 and np.mean(left == 1) > 0.5)
    if counts.min() > 0 and (at_end or max(map(np.ptp, passed)) <= 6):
        return Months(int(_usual_step(counts)), at_end)
    return None


def _month(times: np.ndarray | np.generic) -> np.ndarray:
    return np.asarray(times, "datetime64[M]")


def _day(times: np.ndarray | np.generic) -> np.ndarray:
    return np.asarray(times, "datetime64[D]")


def _counted(count: int, unit: str) -> str:
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
