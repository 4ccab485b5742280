"""Makes what is written in Python known to the engine, for one call."""

from typing import Any, TypedDict

from . import _native
from ._model import Dataset, Model
from ._native import Kinds
from ._own_strategies import AnyStrategy


class Parts(TypedDict, total=False):
    """What a run may be given as objects. A command that opens its folder needs the same again."""

    model: Model | None
    data: Dataset | None
    validation: Dataset | None
    strategy: AnyStrategy | None


def add_model(kinds: Kinds, model: object, data: object, validation: object) -> dict[str, Any]:
    """Gives the settings that choose them."""
    if model is None:
        if data is not None or validation is not None:
            raise TypeError("data from Python needs a model from Python; a built-in model reads what the settings name")
        return {}
    if not isinstance(model, Model):
        advice = "such as TorchModel(module, loss); a built-in one is chosen in the settings"
        raise TypeError(f"model must be a manynode.Model, not {type(model).__name__}: {advice}")
    if data is None:
        raise TypeError("a model from Python needs `data`, with its training examples")
    from ._dataset import Examples

    train = Examples(data, "data")
    held_out = None if validation is None else Examples(validation, "validation")
    kind = _native.add_model(kinds, model._recipe(train), train, held_out)
    return {"model.kind": kind, "data.kind": kind}
