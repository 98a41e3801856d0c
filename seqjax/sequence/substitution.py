"""Lets an exporter run each layer in a way of its own."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from seqjax.sequence import dispatch
from seqjax.sequence.records import Batch, Direction, Options, Results

Runner = Callable[[Sequence[Direction], Batch, Options], Results]
_substitute: contextvars.ContextVar[Runner | None] = contextvars.ContextVar("substitute", default=None)


def run(directions: Sequence[Direction], batch: Batch, options: Options) -> Results:
    """`dispatch.run`, or what stands in for it."""
    return (_substitute.get() or dispatch.run)(directions, batch, options)


@contextlib.contextmanager
def running_with(substitute: Runner) -> Iterator[None]:
    token = _substitute.set(substitute)
    try:
        yield
    finally:
        _substitute.reset(token)
