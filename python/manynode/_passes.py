"""What the engine asks of a model. `python/src/model` is the other side."""

from __future__ import annotations

import abc
import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ._dataset import Examples
    from ._native import View

Floats = NDArray[numpy.float32]
Role = Literal["trained", "frozen", "statistic"]


@dataclasses.dataclass
class Declared:
    """One of a model's tensors. The engine's have at least one dimension."""

    name: str
    values: Floats
    role: Role = "trained"
    is_embedding: bool = False


@dataclasses.dataclass
class Trained:
    loss: float
    gradients: dict[str, Floats]
    statistics: dict[str, Floats]


@dataclasses.dataclass
class Scored:
    loss: float
    hits: int = 0
    guesses: int = 0


class Passes(abc.ABC):
    """Computes the passes of one run, which several threads may ask for at once."""

    tokens_per_example: int | None
    flops_per_example: float | None
    takes_cuda: bool

    @abc.abstractmethod
    def declare(self) -> list[Declared]:
        """The tensors, with their initial values."""

    @abc.abstractmethod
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
        """One node's loss, and `scale` times its gradient, which goes into `gradients` if there are any."""

    @abc.abstractmethod
    def score(self, data: Examples, examples: Sequence[int], weights: Mapping[str, View], peers: int) -> Scored:
        """The loss over a validation batch."""

    def take_frozen(self, frozen: Mapping[str, View]) -> None:
        """Replaces the values of the tensors that were declared as frozen."""


class Recipe(Protocol):
    """A model as it was when a command was called, from which that starts its runs."""

    name: str
    structure: str
    """A checksum of all that a checkpoint does not hold."""
    initial_weights: str
    """A checksum of the rest."""

    def start(self, seed: int) -> Passes: ...


def floats(values: Any) -> Floats:
    """The values as the engine reads them, and without a copy if they are so already."""
    return numpy.require(numpy.atleast_1d(values), numpy.float32, ["C", "A"])


def checksum(parts: Iterable[str | NDArray[Any]]) -> str:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part.encode() if isinstance(part, str) else part.data, crc)
    return f"{crc:08x}"
