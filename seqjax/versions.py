"""Versions that the requirements admit one by one, and that do not work together."""

import importlib.metadata
import re

# From this jax on, no flax before that one imports. Those releases set no upper bound on jax, and a
# requirement of ours cannot depend on another package's version. Newest first.
OLDEST_FLAX_BY_JAX = {"0.11.2": "0.12.10", "0.11.1": "0.12.9"}


def check_versions() -> None:
    """Raises an `ImportError` if the installed flax cannot import on the installed jax. Imports neither."""
    try:
        jax, flax = importlib.metadata.version("jax"), importlib.metadata.version("flax")
    except importlib.metadata.PackageNotFoundError:  # as in a source tree or a frozen program
        return
    for since, oldest in OLDEST_FLAX_BY_JAX.items():
        if _release(jax) >= _release(since) and _release(flax) < _release(oldest):
            raise ImportError(
                f"jax {jax} needs flax {oldest} or later, but flax {flax} is installed. "
                f'Run: pip install "flax>={oldest}" "jax=={jax}"'
            )


def _release(version: str) -> list[int]:
    """[0, 11, 2] for "0.11.2" and for "0.11.2.dev20260101"."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
