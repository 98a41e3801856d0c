"""A saved model's settings as JSON, in such a way that they load as they were saved.

JSON turns tuples into lists and keys into strings. In a setting that holds either, each container is tagged
with its type: `{0: (1, 2)}` becomes `{"dict": [[0, {"tuple": [1, 2]}]]}`.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqjax.data import Vocabulary

SCALARS = type(None), bool, int, float, str


def encode_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The header's fields `settings`, `tagged` and `vocabularies`."""
    fields: dict[str, Any] = {"settings": {}, "tagged": [], "vocabularies": {}}
    for name, value in settings.items():
        if not isinstance(name, str):
            raise TypeError(f"settings are keyword arguments, so their names must be strings, got {name!r}.")
        if type(value) is Vocabulary:
            tokens, unknown = _builtin((value.tokens, value.unknown), name)
            fields["vocabularies"][name] = {"tokens": tokens, "unknown": unknown}
            continue
        value = _builtin(value, name)
        if repr(json.loads(json.dumps(value, skipkeys=True))) != repr(value):
            value = _tagged(value)
            fields["tagged"].append(name)
        fields["settings"][name] = value
    return fields


def decode_settings(header: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `encode_settings`."""
    settings = dict(header["settings"])
    for name in header.get("tagged", ()):
        settings[name] = _untagged(settings[name])
    for name, saved in dict(header["vocabularies"]).items():
        settings[name] = Vocabulary(_hashable(saved["tokens"]), unknown=_hashable(saved["unknown"]))
    return settings


def _builtin(value: Any, name: str) -> Any:
    """With Python's scalars for NumPy's. A subclass, such as an enum, would load as its base: an error."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if type(value) in SCALARS:
        return value
    if type(value) in (list, tuple):
        return type(value)(_builtin(item, name) for item in value)
    if type(value) is dict:
        return dict(_builtin(item, name) for item in value.items())
    raise TypeError(
        "settings must be vocabularies, or be made of None, booleans, numbers, strings, lists, tuples and "
        f"dicts, got a {type(value).__name__} in {name!r}. Leave rngs out, and give types by name."
    )


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_tagged(item) for item in value]}
    return value


def _untagged(value: Any) -> Any:
    match value:
        case {"dict": pairs}:
            return {_untagged(key): _untagged(item) for key, item in pairs}
        case {"tuple": items}:
            return tuple(map(_untagged, items))
        case {"list": items}:
            return list(map(_untagged, items))
    return value


def _hashable(token: Any) -> Any:
    """A token cannot have been a list, so it needs no tag to say that it was a tuple."""
    return tuple(map(_hashable, token)) if isinstance(token, list) else token
