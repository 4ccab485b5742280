"""Names the strategies that are given as objects, and settles whose settings count."""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import _native
from ._errors import ResultWarning, SettingError
from ._fields import TABLES, settings_of
from ._runner import Rehearsals, Runner
from ._settings import settings_in
from ._strategy import Communication, Strategy

# A built-in one's name, or one's own.
AnyStrategy: TypeAlias = str | Communication | Strategy


def add_strategy(
    kinds: _native.Kinds, strategy: object, rehearsals: dict[str, Rehearsals], saved: Mapping[str, Any] | None = None
) -> str:
    """Gives the `strategy.kind` that chooses it. `saved` is the table `[strategy]` of a run that it has made."""
    if isinstance(strategy, str):
        return strategy
    if not isinstance(strategy, Communication | Strategy):
        got = f"the class {strategy.__name__} itself" if isinstance(strategy, type) else type(strategy).__name__
        raise TypeError(f"a strategy must be a name, or an object of a Communication or Strategy, not {got}")
    name = _name_of(strategy)
    numbered = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    kind = next(it for it in numbered if it not in _native.strategy_kinds(kinds))
    if saved and _has_made(strategy, saved) and saved["kind"] != name:
        kind = saved["kind"]
    _native.add_strategy(kinds, Runner(strategy, kind, rehearsals.setdefault(kind, Rehearsals())))
    return kind


def warn_of_skipped_exchanges(rehearsals: Mapping[str, Rehearsals]) -> None:
    for kind, seen in rehearsals.items():
        if seen.has_asked_for_values and not seen.has_exchanged:
            advice = "a plan has no values and no schedule, so call the collectives even without `fleet.has_values`"
            warnings.warn(f"{kind} was planned as sending nothing; {advice}", ResultWarning, stacklevel=4)


def _name_of(strategy: object) -> str:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])|[\W_]+", "-", type(strategy).__name__).strip("-").lower() or "own"
    return f"python-{name}" if name in _native.strategy_kinds(_native.Kinds()) else name


def _has_made(strategy: object, saved: Mapping[str, Any]) -> bool:
    pattern = re.escape(strategy.strip()) if isinstance(strategy, str) else rf"{_name_of(strategy)}(-\d+)?"
    return re.fullmatch(pattern, str(saved.get("kind")), re.IGNORECASE) is not None


def require_same(strategy: object, saved: Mapping[str, Any]) -> None:
    """Refuses another strategy, or other settings, than a run's `[strategy]` has."""
    advice = "a run goes on with its own settings"
    if strategy is not None and "kind" in saved and not _has_made(strategy, saved):
        given = strategy if isinstance(strategy, str) else _name_of(strategy)
        raise SettingError(f"`strategy` is {given}, but {saved['kind']} in the run; {advice}", "strategy")
    require_agreement(strategy, saved, "the run", advice)


def disagreements(strategy: object, table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that it was given and that `table`, a `[strategy]`, has other values for, by dotted key."""
    if not isinstance(strategy, Communication | Strategy) or not dataclasses.is_dataclass(strategy):
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(strategy)}
    found = {}
    for setting in settings_of(strategy):
        name = setting.name
        default = defaults[name]
        is_changed = default is not dataclasses.MISSING and getattr(strategy, name) != default
        if name in table and (name in strategy._given or is_changed):
            value = setting.value.settings if isinstance(setting.value, TABLES) else setting.value
            if table[name] != (list(value) if isinstance(value, tuple) else value):
                found[f"strategy.{name}"] = value
    return found


def require_agreement(strategy: object, table: Mapping[str, Any], holder: str, advice: str) -> None:
    for key, value in disagreements(strategy, table).items():
        other = table[key.removeprefix("strategy.")]
        raise SettingError(f"`{key}` is {value} in {type(strategy).__name__}, but {other} in {holder}; {advice}", key)


def table_in(document: str | None, paths: list[str]) -> Mapping[str, Any]:
    """The `[strategy]` of some settings, of a file or of a run's folder."""
    table = settings_in(document, paths).get("strategy")
    return table if isinstance(table, dict) else {}
