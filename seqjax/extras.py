"""Libraries that only one reader or exporter needs."""

import importlib
from types import ModuleType

__all__ = ["require"]


def require(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` that names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}, which is missing. Install seqjax with its extra [{extra}], "
            f"or run: pip install {module.partition('.')[0]}"
        ) from error
