"""Which back end runs a loop on which platform.

A kernel is a module with three functions: `check(step)` raises `Unsupported` for a step that it cannot serve,
`is_faster(step, rows, steps)` says where it is the default, and `run` implements `Loop`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import cpu, xla
from seqjax.engine.backends.pallas import gpu, tpu
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.step import Inputs, Outputs, Step, Unsupported

KERNELS: dict[str, Any] = {"cpu": cpu, "cuda": gpu, "tpu": tpu}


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


def choose(step: Step, rows: int, steps: int, implementation: str | None) -> Choice:
    """The fastest way to run a step on the default device, as far as `implementation` allows."""
    if implementation == "xla":
        return Choice("xla", "as requested")
    platform = default_platform()
    fallback = "scan" if platform == "cpu" else "xla"  # on a CPU, hoisting products costs more than it saves
    if platform not in KERNELS:
        return Choice(fallback, f"there is no kernel for {platform}")
    try:
        KERNELS[platform].check(step)
    except Unsupported as why:
        return Choice(fallback, str(why))
    if implementation is None and not KERNELS[platform].is_faster(step, rows, steps):
        return Choice(
            fallback, f"the {platform} kernel has not been measured faster on this device at this size"
        )
    return Choice("fused", f"the {platform} kernel serves this step")


def for_lowering(ctx: Any, platform: str | None, loop: Loop) -> Callable[[Loop, Array, Inputs], Outputs]:
    """The back end for the platform and the sizes that a program is really compiled for.

    They differ from those that `choose` saw under `vmap`, or if the operands are not on the default device.
    """
    rows, steps, _ = ctx.avals_in[0].shape
    is_empty = not rows * steps * loop.tracks
    if platform is None or loop.kernel == "never" or internals.needs_portable_code(ctx) or is_empty:
        return xla.run
    kernel = KERNELS[platform]
    try:
        kernel.check(loop.step)
    except Unsupported:  # a derivative may use an operation, or take room, that its function did not
        return xla.run
    if loop.kernel == "always" or platform == "cpu":  # on a CPU, `choose` has weighed it against `lax.scan`
        return kernel.run
    pairs_of_tracks = -(-loop.tracks // 2)  # `is_faster` allows for two directions
    return kernel.run if kernel.is_faster(loop.step, rows * pairs_of_tracks, steps) else xla.run
