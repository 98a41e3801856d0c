"""Lets `explain` hear of the decisions of each call that it makes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Listener = Callable[..., None]  # takes a layer's directions and their decisions
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
current = _listener.get


@contextlib.contextmanager
def reporting_to(listener: Listener | None) -> Iterator[None]:
    """Meanwhile no call takes a compiled shortcut, since that would not decide again. None mutes."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
