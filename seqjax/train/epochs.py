"""Which batches make up each epoch: a pass over the data, or a stretch of a budget in steps."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import Any, NamedTuple

from seqjax.cells.base import is_size

Read = Callable[[int], Iterable[Any]]  # from the number of a pass to its batches
Feed = Callable[[Callable[[], Iterable[Any]]], Iterable[Any]]  # takes them to the devices


@dataclasses.dataclass(frozen=True)
class Steps:
    """A budget of `total` optimiser steps, to give `fit` as its `epochs`.

    An epoch is then `per_epoch` steps, by default a tenth of them all, and the last may be shorter. The
    batches run on from one epoch to the next, and start again when they end.

    >>> Steps(1000, per_epoch=300).epochs
    4
    """

    total: int
    per_epoch: int | None = None

    def __post_init__(self) -> None:
        if not is_size(self.total) or not (self.per_epoch is None or is_size(self.per_epoch)):
            raise ValueError(f"Steps are counted in positive integers, got {self}.")

    @property
    def epoch_length(self) -> int:
        return self.per_epoch or math.ceil(self.total / 10)

    @property
    def epochs(self) -> int:
        return math.ceil(self.total / self.epoch_length)


class Batch(NamedTuple):
    arrays: Any
    begins_pass: bool


class Place(NamedTuple):
    """How far a run has come."""

    epoch: int
    steps: int  # in all
    steps_in_epoch: int


class Epoch(NamedTuple):
    """After a resume, the batches that were `trained` on must be read before those that `remain`."""

    trained: Iterator[Batch] | None
    remain: Iterator[Batch]


class Passes:
    """Each of `count` epochs is one pass over the batches."""

    keeps_carry = False  # from one epoch to the next

    def __init__(self, read: Read, feed: Feed, count: int) -> None:
        self._read, self._feed, self.count = read, feed, count
        self.epoch_length = 0  # until it is known

    def is_over(self, place: Place) -> bool:
        return place.epoch >= self.count

    def rest_of_epoch(self, place: Place) -> Epoch:
        def read() -> Iterable[Any]:
            batches = self._read(place.epoch)
            self.epoch_length = length_hint(batches)
            return batches

        batches = _one_pass(self._feed(read))
        return Epoch(_next(batches, place.steps_in_epoch), batches)


class Stretches:
    """Each epoch is the next stretch of pass after pass over the batches."""

    keeps_carry = True

    def __init__(self, read: Read, feed: Feed, budget: Steps) -> None:
        self._read, self._feed, self._total = read, feed, budget.total
        self.count, self.epoch_length = budget.epochs, budget.epoch_length
        self._batches, self._position = self._pass_after_pass(), 0

    def is_over(self, place: Place) -> bool:
        return place.steps >= self._total and not place.steps_in_epoch

    def rest_of_epoch(self, place: Place) -> Epoch:
        began = place.steps - place.steps_in_epoch
        next_multiple = (began // self.epoch_length + 1) * self.epoch_length
        end = max(place.steps, min(next_multiple, self._total))
        trained = _next(self._batches, place.steps - self._position)
        self._position = end
        return Epoch(trained, itertools.islice(self._batches, end - place.steps))

    def _pass_after_pass(self) -> Iterator[Batch]:
        given = 0
        for number in itertools.count():
            before = given
            for batch in _one_pass(self._feed(functools.partial(self._read, number))):
                given += 1
                yield batch
            if given == before:
                raise ValueError(
                    f"batches must last {self._total} steps, but ended after {given} and did not start "
                    "again. Pass a list, a loader, or a function from the number of the pass to its batches."
                )


def _one_pass(batches: Iterable[Any]) -> Iterator[Batch]:
    return (Batch(arrays, begins_pass=index == 0) for index, arrays in enumerate(batches))


def _next(batches: Iterator[Batch], count: int) -> Iterator[Batch] | None:
    return itertools.islice(batches, count) if count else None
