"""Which back end runs a loop on which platform."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import cpu, xla
from seqjax.engine.backends.pallas import gpu, tpu
from seqjax.engine.internals import Equation
from seqjax.engine.loop.contract import Loop, Run
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Inputs, Outputs


class Kernel(Protocol):
    """A module with these functions."""

    def serves(self, eqn: Equation) -> bool:
        """Whether the equation may stay in the loop. If not, it is moved out where that is possible."""

    def check(self, loop: Loop, rows: int, steps: int) -> None:
        """Raises `Unsupported` for a loop that it cannot run."""

    def is_faster(self, loop: Loop, rows: int, steps: int) -> bool:
        """Whether it should be the default."""

    def listing(self, loop: Loop, rows: int, steps: int) -> list[str]:
        """What it would run, for `explain`."""

    def run(self, loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]: ...


KERNELS: dict[str, Kernel] = {"cpu": cpu, "cuda": gpu, "tpu": tpu}


class Choice(NamedTuple):
    """The implementation that runs, and why."""

    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"


def default_platform() -> str:
    """The default device's platform, by the name that programs are lowered for."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_nvidia else device.platform


def choose(loop: Loop, rows: int, steps: int, platform: str) -> Choice:
    """The fastest way to run a loop, as far as `loop.kernel` allows."""
    reason = "as requested" if loop.kernel == "never" else _why_not_the_kernel(loop, rows, steps, platform)
    if reason is None:
        return Choice("fused", f"the {platform} kernel serves this step")
    if platform == "cpu" and loop.kernel != "never":  # there, hoisting products costs more than it saves
        return Choice("scan", reason)
    try:
        xla.check(loop.step)
    except Unsupported as why:
        return Choice("scan", str(why))
    return Choice("xla", reason)


def _why_not_the_kernel(loop: Loop, rows: int, steps: int, platform: str) -> str | None:
    if platform not in KERNELS:
        return f"there is no kernel for {platform}"
    try:
        KERNELS[platform].check(loop, rows, steps)
    except Unsupported as why:
        return str(why)
    if loop.kernel == "if faster" and not KERNELS[platform].is_faster(loop, rows, steps):
        how = (
            "is estimated to be slower"
            if platform == "cpu"
            else "has not been measured faster on this device"
        )
        return f"the {platform} kernel {how} at this size"
    return None


def for_lowering(ctx: Any, platform: str | None, loop: Loop) -> Run:
    """The back end for the platform and the sizes that a program is really compiled for.

    They differ from those that `choose` saw under `vmap`, or if the operands are not on the default device.
    A derivative may also use an operation, or take room, that its function did not.
    """
    rows, steps, _ = ctx.avals_in[0].shape
    if platform is None or internals.needs_portable_code(ctx):
        return xla.run
    return KERNELS[platform].run if runs_kernel(loop, rows, steps, platform) else xla.run


def runs_kernel(loop: Loop, rows: int, steps: int, platform: str) -> bool:
    """On a CPU, `choose` has weighed the kernel against `lax.scan`, which the portable loop trails."""
    if loop.kernel == "never" or not rows * steps * loop.tracks:
        return False
    asked = dataclasses.replace(loop, kernel="always") if platform == "cpu" else loop
    return _why_not_the_kernel(asked, rows, steps, platform) is None
