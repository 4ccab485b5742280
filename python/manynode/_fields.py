"""A dataclass's fields as settings, and the ranges that `tune` searches."""

import dataclasses
import math
import sys
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

from ._native import Aggregation, Compression

T = TypeVar("T")

RANGE = "manynode.range"
PLAIN = (bool, int, float, str)
TABLES = (Compression, Aggregation)


@dataclasses.dataclass(frozen=True)
class Range:
    """The two bounds on a scale, or else the values of "one_of"."""

    scale: str
    values: Sequence[Any]
    sets_traffic: bool


@dataclasses.dataclass(frozen=True)
class Setting:
    """A field, as `src/strategy/settings.rs` reads it."""

    name: str
    form: str
    is_list: bool
    choices: Sequence[str]
    value: Any
    range: Range | None


def tuned(
    default: T,
    *,
    linear: tuple[float, float] | None = None,
    log: tuple[float, float] | None = None,
    near_one: tuple[float, float] | None = None,
    one_of: Iterable[T] | None = None,
    sets_traffic: bool = False,
) -> T:
    """A field with the range that `tune` searches, as in `pull: float = tuned(0.5, linear=(0.1, 1))`.

    Args:
        default: Its value unless another is given.
        linear: Two bounds, between which numbers are spread evenly.
        log: The same for their logarithms, as suits a learning rate.
        near_one: The same for the logarithms of their distances from 1, as suits a decay.
        one_of: These values and no others.
        sets_traffic: Whether it trades loss against bytes. It is then searched only for a target or a budget.
    """
    scales = {"linear": linear, "log": log, "near_one": near_one, "one_of": one_of}
    given = [Range(scale, tuple(values), sets_traffic) for scale, values in scales.items() if values is not None]
    if len(given) != 1:
        raise TypeError("`tuned` takes exactly one of `linear`, `log`, `near_one` and `one_of`")
    _check(given[0])
    return dataclasses.field(default=default, metadata={RANGE: given[0]})


def _check(search: Range) -> None:
    if search.scale == "one_of":
        if not search.values or not all(isinstance(value, PLAIN) for value in search.values):
            raise ValueError(f"`one_of` takes some numbers, bools or texts, not {search.values}")
        return
    least, most = {"linear": (-math.inf, math.inf), "log": (0, math.inf), "near_one": (-math.inf, 1)}[search.scale]
    if len(search.values) != 2 or not least < search.values[0] < search.values[1] < most:
        raise ValueError(f"`{search.scale}` takes two rising bounds between {least} and {most}, not {search.values}")


def settings_of(strategy: object) -> list[Setting]:
    """The fields that its constructor takes."""
    for name in dir(type(strategy)):
        if isinstance(getattr(type(strategy), name, None), dataclasses.Field):
            raise TypeError(f"{type(strategy).__name__}.{name} is a field, so its class needs `@dataclasses.dataclass`")
    fields = dataclasses.fields(strategy) if dataclasses.is_dataclass(strategy) else ()
    return [_setting(strategy, field) for field in fields if field.init]


def _setting(strategy: object, field: dataclasses.Field[Any]) -> Setting:
    name = f"{type(strategy).__name__}.{field.name}"
    if field.name == "kind":
        raise TypeError(f"{name} cannot be a setting, since `strategy.kind` names the strategy")
    value = getattr(strategy, field.name)
    # NumPy's scalars and arrays become Python's own.
    value = value.tolist() if hasattr(value, "tolist") else value
    form = _without_none(_annotation(type(strategy), field))
    is_list = isinstance(value, list | tuple) or typing.get_origin(form) in (list, tuple, Sequence)
    if is_list:
        form = next(iter(typing.get_args(form)), None)
    choices = [it for it in typing.get_args(form) if isinstance(it, str)] if typing.get_origin(form) is Literal else []
    items = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if form in TABLES and not is_list and isinstance(value, str | None):
        value = form() if value is None else form(value)
        items = [value]
    elif form not in PLAIN + TABLES and items:
        form = float if any(isinstance(it, float) for it in items) else type(items[0])
    if form not in (PLAIN if is_list else PLAIN + TABLES):
        allowed = "a bool, int, float or str, a list of such, a Compression or an Aggregation"
        raise TypeError(f"{name} is a setting, so it must be {allowed}; a `ClassVar` may be anything")
    if not all(isinstance(it, (int, float) if form is float else form) for it in items):
        raise TypeError(f"{name} must be of type {form.__name__}, not {value!r}")
    choices = choices if isinstance(value, str) else []
    return Setting(field.name, form.__name__, is_list, choices, value, field.metadata.get(RANGE))


def _annotation(owner: type, field: dataclasses.Field[Any]) -> Any:
    """`None` if it is text that names something out of reach. The field's value then decides."""
    if not isinstance(field.type, str):
        return field.type
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(holder, getattr(sys.modules.get(owner.__module__), "__dict__", {}))[field.name]
    except (NameError, AttributeError, TypeError):
        return None


def _without_none(form: Any) -> Any:
    if typing.get_origin(form) not in (typing.Union, types.UnionType):
        return form
    others = [it for it in typing.get_args(form) if it is not types.NoneType]
    return float if float in others else others[0]
