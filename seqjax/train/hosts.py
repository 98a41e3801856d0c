"""Several processes as one run: joining them, and keeping their Python code in step."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from seqjax.data import bucket_length
from seqjax.train.arrays import from_arrays, to_arrays

Result = TypeVar("Result")


class HostError(ConnectionError):
    """Another process of the run has failed."""


def join_hosts(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    *,
    timeout: int = 30,
) -> None:
    """Join the other processes of a run. Call it in each, before anything uses a device.

    Args:
        coordinator: `address:port` of process 0, which listens on that address alone.
        processes: How many there are.
        process: This one's number, from 0. Without all three, JAX asks the TPU slice, Slurm or Open MPI.
        timeout: If a process dies or leaves early, the others end after about this many seconds at most.
    """
    given = [value is not None for value in (coordinator, processes, process)]
    if any(given) and not (all(given) and ":" in str(coordinator) and process in range(processes or 0)):
        raise ValueError(
            "Joining needs a coordinator as address:port, the number of processes, and this one's number "
            f"from 0; got {coordinator}, {processes} and {process}. On a TPU slice or under Slurm, give none."
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would make the process ignore SIGTERM
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate" if coordinator else None,
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
    )
    Hosts.all().wait()  # the first exchange has a time limit of its own, so it must not follow long work


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The processes of a run. All must make the same calls, in the same order."""

    count: int = 1
    index: int = 0

    @classmethod
    def all(cls) -> "Hosts":
        """Those that have joined, or else this process alone."""
        return cls(jax.process_count(), jax.process_index())

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result of `work`, a JSON value. If it fails in one, it fails in all."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except BaseException as error:
            _exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        messages = _exchange({"result": result})
        for index, message in enumerate(messages):
            if "error" in message:
                raise HostError(f"Process {index} stopped with {message['error']}")
        return [message["result"] for message in messages]

    def first(self, work: Callable[[], Result]) -> Result:
        """Like `each`, but only process 0 does the work."""
        return self.each(lambda: None if self.index else work())[0]  # type: ignore[return-value]

    def wait(self) -> None:
        """Returns once every process has come this far."""
        self.each(lambda: None)

    def check_same(self, values: dict[str, Any]) -> None:
        first, *others = self.each(lambda: {name: str(value) for name, value in values.items()})
        for index, other in enumerate(others, 1):
            for name, value in first.items():
                if other.get(name) != value:
                    raise ValueError(
                        f"Every process must have the same {name}, but process 0 has {value} and process "
                        f"{index} has {other.get(name)}. Run one program, with the same options, in all."
                    )

    def from_first(self, tree: Any) -> Any:
        """Process 0's version of a pytree of arrays."""
        if self.count == 1:
            return tree
        arrays = to_arrays(tree)
        self.check_same({"model and optimiser": f"{len(arrays)} arrays"})
        self.check_same({f"type of {name}": f"{a.dtype}{list(a.shape)}" for name, a in arrays.items()})
        return from_arrays(multihost_utils.broadcast_one_to_all(arrays), like=tree)


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    text = json.dumps(message).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(bucket_length(longest, shortest=4096)), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
