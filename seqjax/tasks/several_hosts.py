"""Runs a task as one of several processes."""

import atexit
import contextlib
import io
import os
from collections.abc import Callable

import jax

from seqjax.tasks.options import RunOptions
from seqjax.train import HostError, Hosts, join_hosts


def run_on_hosts(run: Callable[[RunOptions], None], options: RunOptions) -> None:
    """Only process 0 prints. A failure ends this process without waiting for the others, and so ends them."""
    join_hosts(
        options.coordinator, None if options.processes == "auto" else options.processes, options.process
    )
    hosts = Hosts.all()
    try:
        with contextlib.ExitStack() as stack:
            if hosts.index:
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            run(options)
        hosts.wait()
    except BaseException as error:
        atexit.register(os._exit, 130 if isinstance(error, KeyboardInterrupt) else 1)
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise HostError(
                f"Another process has ended, or a device has failed ({str(error)[:200]}). "
                "To continue, start all again with --resume and --out."
            ) from error
        raise
