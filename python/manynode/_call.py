"""Turns a function's arguments into those of its command."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from . import _native
from ._display import Callback, Display
from ._errors import Error, SettingError
from ._own_strategies import (
    add_strategy,
    disagreements,
    require_agreement,
    require_same,
    table_in,
    warn_of_skipped_exchanges,
)
from ._parts import Parts, add_model
from ._runner import Rehearsals
from ._settings import AnyPath, Settings, from_numpy, settings_in, to_assignments, to_document

# The flags that take no value.
SWITCHES = {"adapter", "chat", "ignore_end", "overwrite"}
# The flags that may be given more than once.
REPEATED = {"only", "range", "set", "strategies", "sweep"}


class Overrides(Parts, total=False):
    """What counts before the settings: `set` is `--set`, and the others are the flags of their names."""

    set: Mapping[str, Any] | None
    device: str | None
    nodes: int | None
    steps: int | None
    tokens: float | str | None
    seed: int | None


class Call:
    """One command, as it is being put together."""

    def __init__(self, command: str, *paths: AnyPath) -> None:
        self._command = command
        self._paths = [os.fspath(path) for path in paths]
        self._flags: list[str] = []
        self._settings: str | None = None
        self._kinds = _native.Kinds()
        self._rehearsals: dict[str, Rehearsals] = {}

    def flags(self, **flags: object) -> Self:
        """Adds those that are not `None`, and one for each item of a list."""
        for name, given in flags.items():
            flag = "--" + name.replace("_", "-")
            if name in SWITCHES:
                self._flags += [flag] if given else []
                continue
            values = given if name in REPEATED and isinstance(given, list) else [given]
            self._flags += [f"{flag}={_as_typed(value, name)}" for value in values if value is not None]
        return self

    def set(self, settings: Mapping[str, Any] | None) -> Self:
        if not isinstance(settings, Mapping | None):
            raise TypeError(f"set must be a dict, not {type(settings).__name__}")
        return self.flags(set=to_assignments(settings or {}))

    def settings(self, settings: Settings, overrides: Overrides) -> Self:
        """Adds what every command takes that starts from settings."""
        self._refuse_unknown(overrides, Overrides.__optional_keys__)
        if isinstance(settings, Mapping):
            self._settings = to_document(settings)
        elif isinstance(settings, str | os.PathLike):
            self._paths.append(os.fspath(settings))
        elif settings is not None:
            raise TypeError(f"settings must be a dict or the path of a TOML file, not {type(settings).__name__}")
        self.set(disagreements(overrides.get("strategy"), self._strategy_table()))
        self.set(self._add_model(overrides)).set(overrides.get("set"))
        self.flags(**{name: overrides.get(name) for name in ("device", "nodes", "steps", "tokens", "seed")})
        return self.flags(device=self._device_for_model(overrides), strategy=self._add_strategy(overrides))

    def strategies(self, strategies: object) -> Self:
        listed = as_list(strategies)
        for strategy in listed:
            require_agreement(strategy, self._strategy_table(), "the settings", "leave out one, or use `sweep`")
        return self.flags(strategies=[add_strategy(self._kinds, it, self._rehearsals) for it in listed])

    def same_strategy(self, strategy: object) -> Self:
        """Refuses one that is not that of the run in the folder."""
        require_same(strategy, self._strategy_table())
        return self

    def parts(self, parts: Parts) -> Self:
        """Makes known the kinds that a run's folder names."""
        self._refuse_unknown(parts, Parts.__optional_keys__)
        self._add_model(parts)
        self._add_strategy(parts)
        return self

    def run(self, progress: bool = True, callback: Callback | None = None) -> _native.Reply:
        _require_own_process()
        display = Display(progress=progress, callback=callback, names_runs=self._command == "compare")
        arguments = [self._command, *self._flags, "--", *self._paths]
        try:
            reply = _native.run(arguments, self._settings, self._kinds, display)
        except SettingError as error:
            if error.key == "strategy.kind":
                error.add_note("A strategy that is written in Python must be given as an object, in every call.")
            if error.key == "model.kind" and "not `python`" in str(error):
                error.add_note("A model that is written in Python must be given again, with its `data`.")
            raise
        finally:
            display.clear()
        has_budget = any(flag.startswith(("--time-budget", "--byte-budget")) for flag in self._flags)
        if self._command in ("plan", "advise") or has_budget:
            warn_of_skipped_exchanges(self._rehearsals)
        return reply

    def _add_model(self, parts: Parts) -> dict[str, Any]:
        return add_model(self._kinds, parts.get("model"), parts.get("data"), parts.get("validation"))

    def _device_for_model(self, overrides: Overrides) -> str | None:
        """A model that computes on the host would only have its weights copied from a GPU, pass after pass."""
        model = overrides.get("model")
        places: list[Mapping[str, Any]] = [
            overrides,
            overrides.get("set") or {},
            settings_in(self._settings, self._paths),
        ]
        is_chosen = any(place.get("device") for place in places)
        return None if model is None or is_chosen or model._takes_cuda() else "cpu"

    def _add_strategy(self, parts: Parts) -> str | None:
        strategy = parts.get("strategy")
        return (
            None if strategy is None else add_strategy(self._kinds, strategy, self._rehearsals, self._strategy_table())
        )

    def _strategy_table(self) -> Mapping[str, Any]:
        return table_in(self._settings, self._paths)

    def _refuse_unknown(self, keywords: Mapping[str, object], known: frozenset[str]) -> None:
        for name in keywords.keys() - known:
            raise TypeError(f"`{self._command}` has no keyword {name!r}; a setting goes into the settings, or `set`")


def _as_typed(value: object, name: str) -> str:
    value = from_numpy(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, int | float):
        return str(value)
    raise TypeError(f"{name} must be a number, str or path, not {type(value).__name__}")


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _require_own_process() -> None:
    """A fork leaves the engine's threads behind, and a call would wait for them forever."""
    if _first_process() != os.getpid():
        raise Error('this process was forked from one that had used manynode; use multiprocessing\'s "spawn" method')


def as_list(items: object) -> list[Any]:
    """One item may stand for a list of one."""
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | os.PathLike) else [items]


def with_unit(amount: float | str | None, unit: str) -> str | None:
    """A number without a unit has this one."""
    return amount if isinstance(amount, str | None) else f"{amount} {unit}"
