"""Makes what is written in Python known to the engine, for one call."""

from typing import Any, TypedDict

from ._native import Kinds


class Parts(TypedDict, total=False):
    """What a run may be given as objects. A command that opens its folder needs the same again."""

    strategy: str | None
    model: Any
    data: Any
    validation: Any


def add_strategy(kinds: Kinds, strategy: object) -> str:
    """Gives the `strategy.kind` that chooses it."""
    if not isinstance(strategy, str):
        raise TypeError(f"a strategy must be a name, not {type(strategy).__name__}")
    return strategy


def add_model(kinds: Kinds, model: object, data: object, validation: object) -> dict[str, Any]:
    """Gives the settings that choose them."""
    if any(part is not None for part in (model, data, validation)):
        raise TypeError("the model and the data must be chosen in the settings")
    return {}
