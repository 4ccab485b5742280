"""A strategy as the engine holds it. `src/strategy/hooks.rs` is the other side."""

import copy
import dataclasses
import functools
from typing import Any, Self

from ._fields import settings_of
from ._fingerprints import code_checksum, snapshot
from ._fleet import Fleet
from ._native import Call
from ._network import Network
from ._strategy import Algorithm, Communication, Strategy

WITHOUT_NETWORK = ("start", "before_local_step")
HOOKS = (*WITHOUT_NETWORK, "is_due", "communicate", "exchanges_after", "step", "finish")


@dataclasses.dataclass
class Rehearsals:
    """What the hooks of one kind of strategy have done on rows without values."""

    has_asked_for_values: bool = False
    has_exchanged: bool = False


class Runner:
    """One strategy with one choice of settings, under the `strategy.kind` that names it."""

    def __init__(self, strategy: Algorithm, kind: str, rehearsals: Rehearsals, checksum: str | None = None) -> None:
        self._strategy = strategy
        self.kind = kind
        self.settings = settings_of(strategy)
        self.code_checksum = checksum or code_checksum(strategy, {setting.name for setting in self.settings})
        self._rehearsals = rehearsals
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
        return type(self)(strategy, self.kind, self._rehearsals, self.code_checksum)

    def run(self, hook: str, call: Call) -> None:
        fleet = Fleet(call, is_starting=hook == "start")
        before = self._attributes()
        if hook in WITHOUT_NETWORK:
            result = getattr(self._strategy, hook)(fleet)
        else:
            network = Network(call)
            result = getattr(self._strategy, hook)(fleet, network)
            if not call.facts()["has_values"]:
                self._rehearsals.has_asked_for_values |= fleet._was_asked_for_values
                self._rehearsals.has_exchanged |= network._was_used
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
        values = {it.name: getattr(self._strategy, it.name) for it in self.settings} | vars(self._strategy)
        return {name: snapshot(value) for name, value in values.items()}

    def _require_unchanged(self, before: dict[str, object], hook: str) -> None:
        for name, value in self._attributes().items():
            is_cached = isinstance(getattr(type(self._strategy), name, None), functools.cached_property)
            if not is_cached and (name not in before or before[name] != value):
                raise AttributeError(
                    f"{hook} has changed `self.{name}`, which a checkpoint would lose and a plan would spoil; "
                    "keep it in `fleet.state`, or derive it from `fleet.step`"
                )
