"""Lets Ctrl-C and SIGTERM stop a run only where its state is whole.

A step overwrites the old state. An exception between the step and the assignment of its result would leave
neither the old state nor the new, and that is just where Python, back from XLA, handles a waiting signal.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

TERMINATING = "SIGTERM", "SIGHUP"
HELD = "SIGINT", "SIGALRM", "SIGUSR1", "SIGUSR2", *TERMINATING  # a handler of any of these may raise


class Terminated(SystemExit):
    """Unwinds a run that a signal would have ended at once."""


class Signals:
    """While this is entered, `held()` makes signals wait. Only the main thread gets any.

    With `unwind`, a signal that ends the process raises `Terminated` first, and ends it when this is left.
    """

    def __init__(self, *, unwind: bool) -> None:
        self._unwind, self._is_holding = unwind, False
        self._handlers: dict[int, Any] = {}  # those that were there before
        self._waiting: list[int] = []
        self._fatal: int | None = None

    def __enter__(self) -> "Signals":
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in signal.Signals:
            handler = signal.getsignal(number)
            is_fatal = number.name in TERMINATING and handler is signal.SIG_DFL
            if (number.name in HELD and callable(handler)) or (self._unwind and is_fatal):
                self._handlers[number] = handler
                signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:  # else the user's code has set its own meanwhile
                signal.signal(number, handler)
        if self._fatal is not None and not isinstance(error, Exception):  # a failed write must be seen
            signal.raise_signal(self._fatal)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Signals wait until the block ends. A second Ctrl-C does not, in case the block hangs."""
        was_holding, self._is_holding = self._is_holding, True
        try:
            yield
        finally:
            self._is_holding = was_holding
            while self._waiting and not was_holding:
                self._deliver(self._waiting.pop(0), None)
        if self._fatal is not None and not was_holding:  # the first was swallowed, say by a destructor
            raise Terminated(128 + self._fatal)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._is_holding or (number == signal.SIGINT and number in self._waiting):
            self._deliver(number, frame)
        else:
            self._waiting.append(number)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        if self._handlers[number] is signal.SIG_DFL:
            self._fatal = number
            raise Terminated(128 + number)
        self._handlers[number](number, frame)
