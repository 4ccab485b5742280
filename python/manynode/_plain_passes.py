"""The passes of a `Model` that is known only by its protocol."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from ._errors import SettingError
from ._model_code import name_with_code
from ._passes import Declared, Floats, Passes, Scored, Trained, checksum, floats
from ._turns import alone, seeded

if TYPE_CHECKING:
    from ._dataset import Examples
    from ._model import Model
    from ._native import View


class PlainRecipe:
    def __init__(self, model: Model) -> None:
        self._model = model
        weights = _initial_weights(model, 0)
        settings = repr(model) if dataclasses.is_dataclass(model) else ""
        self.name = name_with_code(model, [model])
        self.structure = checksum([settings, *(f"{name} {values.shape}" for name, values in weights.items())])
        self.initial_weights = checksum(map(floats, weights.values()))

    def start(self, seed: int) -> Passes:
        return PlainPasses(self._model, seed)


class PlainPasses(Passes):
    takes_cuda = False

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._initial = _initial_weights(model, seed)
        self.tokens_per_example = model.tokens_per_example
        self.flops_per_example = model.flops_per_example

    def declare(self) -> list[Declared]:
        return [Declared(name, floats(values)) for name, values in self._initial.items()]

    def train(
        self,
        *,
        data: Examples,
        examples: Sequence[int],
        weights: Mapping[str, View],
        gradients: Mapping[str, View],
        seed: int,
        scale: float,
        precision: str,
        peers: int,
    ) -> Trained:
        if precision != "f32":
            raise SettingError(
                f"`precision` must be f32 for a model that casts by itself, not {precision}", "precision"
            )
        with alone(), seeded(seed):
            batch = self._model.collate(data.read(examples))
            result = self._model.loss_and_gradient(self._arrays(weights), batch, seed % 2**32)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                raise TypeError("loss_and_gradient must return the loss and a dict of gradients")
            loss, given = result
            if given.keys() != self._initial.keys():
                raise ValueError(f"the gradient must have the weights' names, {list(self._initial)}, not {list(given)}")
            # The product is a copy, so the model may use its arrays again for the next node.
            scaled = {name: self._checked(name, values) * numpy.float32(scale) for name, values in given.items()}
            return Trained(_scalar(loss), scaled, {})

    def score(self, data: Examples, examples: Sequence[int], weights: Mapping[str, View], peers: int) -> Scored:
        with alone(), seeded(examples[0]):
            batch = self._model.collate(data.read(examples))
            arrays = self._arrays(weights)
            loss = _scalar(self._model.loss(arrays, batch))
            correct = self._model.correct(arrays, batch)
            if correct is None:
                return Scored(loss)
            return Scored(loss, int(numpy.count_nonzero(correct)), numpy.size(correct))

    def _arrays(self, weights: Mapping[str, View]) -> dict[str, Floats]:
        arrays = {}
        for name, initial in self._initial.items():
            arrays[name] = floats(numpy.from_dlpack(weights[name])).reshape(initial.shape)
            arrays[name].flags.writeable = False
        return arrays

    def _checked(self, name: str, gradient: Any) -> Floats:
        shape = self._initial[name].shape
        if numpy.shape(gradient) != shape:
            raise ValueError(f"the gradient of `{name}` must have the shape {shape}, not {numpy.shape(gradient)}")
        return floats(gradient)


def _initial_weights(model: Model, seed: int) -> dict[str, Floats]:
    with alone(), seeded(seed):
        given = model.initial_weights(seed)
    if not isinstance(given, Mapping):
        raise TypeError(f"initial_weights must return a dict of arrays, not {type(given).__name__}")
    weights = {}
    for name, values in given.items():
        array = numpy.asarray(values)
        if not isinstance(name, str) or array.dtype.kind != "f" or array.size == 0:
            hint = "; give nested weights dotted names" if isinstance(values, Mapping) else ""
            raise TypeError(f"initial_weights must give an array of floats under each name, unlike {name!r}{hint}")
        weights[name] = array.astype(numpy.float32)
    return weights


def _scalar(loss: Any) -> float:
    if numpy.size(loss) != 1:
        raise ValueError(f"the loss must be one number, not of shape {numpy.shape(loss)}")
    return float(numpy.asarray(loss).item())
