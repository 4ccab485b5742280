"""A strategy as the engine holds it. `src/strategy/hooks.rs` is the other side."""

import copy
import dataclasses
import functools
import re
import types
import zlib
from collections.abc import Iterator
from typing import Any, Self

from ._fields import settings_of
from ._fleet import Fleet
from ._native import Call
from ._network import Network
from ._strategy import Algorithm, Communication, Strategy

WITHOUT_NETWORK = ("start", "before_local_step")
HOOKS = (*WITHOUT_NETWORK, "is_due", "communicate", "exchanges_after", "step", "finish")


class Runner:
    """One strategy with one choice of settings, under the `strategy.kind` that names it."""

    def __init__(self, strategy: Algorithm, kind: str, code_checksum: str | None = None) -> None:
        self._strategy = strategy
        self.kind = kind
        self.settings = settings_of(strategy)
        self.code_checksum = code_checksum or _checksum(strategy)
        self.is_communication = isinstance(strategy, Communication)
        base = Communication if self.is_communication else Strategy
        own = type(strategy)
        self.defined = [hook for hook in HOOKS if getattr(base, hook, None) not in (None, getattr(own, hook, None))]

    def with_settings(self, values: dict[str, Any]) -> Self:
        """Another object, so that runs share nothing."""
        strategy = self._strategy
        for name, value in values.items():
            if isinstance(getattr(strategy, name), tuple):
                values[name] = tuple(value)
        is_dataclass = dataclasses.is_dataclass(strategy)
        strategy = dataclasses.replace(strategy, **values) if is_dataclass else copy.copy(strategy)  # type: ignore[type-var]
        return type(self)(strategy, self.kind, self.code_checksum)

    def run(self, hook: str, call: Call) -> None:
        fleet = Fleet(call, is_starting=hook == "start")
        before = self._attributes()
        if hook in WITHOUT_NETWORK:
            result = getattr(self._strategy, hook)(fleet)
        else:
            result = getattr(self._strategy, hook)(fleet, Network(call))
        name = f"{type(self._strategy).__name__}.{hook}"
        if result is not None:
            raise TypeError(f"{name} must return nothing; it changes the fleet, as in `fleet.params = ...`")
        self._require_unchanged(before, name)

    def first_exchange(self, start: int, end: int) -> int | None:
        hook = "is_due" if self.is_communication else "exchanges_after"
        before = self._attributes()
        step = next(filter(getattr(self._strategy, hook), range(start, end)), None)
        self._require_unchanged(before, f"{type(self._strategy).__name__}.{hook}")
        return step

    def _attributes(self) -> dict[str, object]:
        return {it.name: getattr(self._strategy, it.name) for it in self.settings} | vars(self._strategy)

    def _require_unchanged(self, before: dict[str, object], hook: str) -> None:
        for name, value in self._attributes().items():
            is_cached = isinstance(getattr(type(self._strategy), name, None), functools.cached_property)
            if not is_cached and (name not in before or before[name] is not value):
                raise AttributeError(
                    f"{hook} has set `self.{name}`, which a checkpoint would lose and a plan would spoil; "
                    "keep it in `fleet.state`, or derive it from `fleet.step`"
                )


def _checksum(strategy: Algorithm) -> str:
    """Of its classes, so that a folder does not pass off the results of an earlier version as this one's."""
    fields = {setting.name for setting in settings_of(strategy)}
    owners = [it for it in type(strategy).__mro__ if it not in (Communication, *Strategy.__mro__)]
    members = [item for owner in [*owners, strategy] for item in sorted(vars(owner).items())]
    is_own = re.compile("__post_init__|(?!__)").match
    counted = [value for name, value in members if name not in fields and is_own(name)]
    return f"{zlib.crc32(repr([list(_essence(it)) for it in counted]).encode()):08x}"


def _essence(value: object) -> Iterator[object]:
    """Code without its place in a file, and constants."""
    if isinstance(value, staticmethod | classmethod):
        yield from _essence(value.__func__)
    elif isinstance(value, property):
        yield from _essence(value.fget)
    elif isinstance(value, types.FunctionType):
        yield from _essence(value.__code__)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names)
        yield from _essence(value.co_consts)
    elif isinstance(value, tuple):
        for item in value:
            yield from _essence(item)
    elif isinstance(value, int | float | str):
        yield value
