"""Python's values as the TOML that the engine reads."""

import json
import numbers
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ._errors import SettingError

AnyPath: TypeAlias = str | os.PathLike[str]
Settings: TypeAlias = Mapping[str, Any] | AnyPath | None

# No setting is nested so deeply, so this only catches a dict or list that holds itself.
DEEPEST = 32


def to_document(settings: Mapping[str, Any]) -> str:
    """The text of a file with these settings."""
    return "".join(f"{pair}\n" for pair in _pairs(settings, "", 0))


def settings_in(document: str | None, paths: list[str]) -> Mapping[str, Any]:
    """Those of a text, or else of a file or a run's folder. The engine reports any that are unreadable."""
    try:
        if document is None and len(paths) == 1:
            path = Path(paths[0])
            document = (path / "config.toml" if path.is_dir() else path).read_text(encoding="utf-8-sig")
        return tomllib.loads(document or "")
    except (OSError, ValueError):
        return {}


def to_assignments(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as `--set` takes it."""
    return [f"{key}={to_value(value, key)}" for key, value in _flatten(settings, "", 0).items()]


def to_value(value: object, key: str, depth: int = 0) -> str:
    """One value, which an error calls `key`."""
    _check_depth(key, depth)
    value = from_numpy(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise SettingError(f"`{key}` must fit in 64 bits, which {value} does not", key)
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fsdecode(value), key)
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(value, f"{key}.", depth + 1)) + "}"
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return "[" + ",".join(to_value(item, key, depth + 1) for item in value) + "]"
    allowed = "a number, bool, str, path, list or dict"
    raise SettingError(f"`{key}` must be {allowed}, not {type(value).__name__}", key)


def to_word(value: object, key: str) -> str:
    """Labels and folders show a value as it is typed, so text has quotes only where it needs them."""
    quoted = to_value(value, key)
    text = from_numpy(value)
    is_plain = isinstance(text, str) and re.fullmatch(r"\w[\w ./-]*\w", text) and not _is_toml(text)
    return str(text) if is_plain else quoted


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError:
        return False
    return True


def from_numpy(value: object) -> object:
    """NumPy's scalars, and its arrays and those of other libraries, as Python's own."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not hasattr(value, "__array__"):
        return value
    array = numpy.asarray(value)
    if array.ndim > 0:
        return list(array)
    # A `float32` of 0.001 means 0.001, and not 0.0010000000474974513.
    return float(str(array[()])) if array.dtype.kind == "f" else array.item()


def _pairs(settings: Mapping[str, Any], prefix: str, depth: int) -> Iterator[str]:
    for key, value in _flatten(settings, prefix, depth).items():
        name = ".".join(_quoted(part, key) for part in key.removeprefix(prefix).split("."))
        yield f"{name} = {to_value(value, key, depth)}"


def _flatten(settings: Mapping[str, Any], prefix: str, depth: int) -> dict[str, object]:
    """The values by their dotted keys. `None` leaves a key at its default."""
    _check_depth(prefix.partition(".")[0], depth)
    flat: dict[str, object] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if value is None:
            continue
        inner = _flatten(value, f"{key}.", depth + 1) if isinstance(value, Mapping) else {}
        for own, leaf in (inner or {key: value}).items():
            if any(f"{own}.".startswith(f"{other}.") or other.startswith(f"{own}.") for other in flat):
                raise SettingError(f"`{own}` is given twice", own)
            flat[own] = leaf
    return flat


def _check_depth(key: str, depth: int) -> None:
    if depth > DEEPEST:
        raise SettingError(f"`{key}` is nested more than {DEEPEST} levels deep, which no setting is", key)


def _quoted(text: str, key: str) -> str:
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise SettingError(f"`{key}` must be valid Unicode, not {text!r}", key)
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
