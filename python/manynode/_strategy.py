"""What a strategy in Python derives from."""

import abc
import dataclasses
from typing import Any, Self

from ._fleet import Fleet
from ._network import Network


class Algorithm(abc.ABC):
    """What `Communication` and `Strategy` share.

    The fields of a dataclass are its settings. It has no other state of its own: what it must remember goes into
    `fleet.state`, and what it draws comes from `fleet.key`. Then it is checkpointed, repeatable and planned.
    """

    _given: frozenset[str]

    def __new__(cls, *values: Any, **named: Any) -> Self:
        algorithm = super().__new__(cls)
        # A value that was spelt out counts before a file's, even if it is the default.
        fields: tuple[dataclasses.Field[Any], ...] = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        in_order = [field.name for field in fields if field.init and not field.kw_only]
        object.__setattr__(algorithm, "_given", frozenset([*in_order[: len(values)], *named]))
        return algorithm

    def start(self, fleet: Fleet) -> None:
        """Creates state, while all nodes still have the same weights. It also runs before a resume."""

    def finish(self, fleet: Fleet, network: Network) -> None:
        """After the last step, applies an exchange that is still under way."""


class Communication(Algorithm):
    """An exchange that follows the nodes' local step of their optimizer."""

    def before_local_step(self, fleet: Fleet) -> None:
        """May change the gradients before each local step."""

    def is_due(self, step: int) -> bool:
        """Whether it runs after this step, counted from 1. It may be asked about any step, in any order."""
        return True

    @abc.abstractmethod
    def communicate(self, fleet: Fleet, network: Network) -> None:
        """Does the exchange."""


class Strategy(Algorithm):
    """All that happens between one step's gradients and the next's."""

    @abc.abstractmethod
    def step(self, fleet: Fleet, network: Network) -> None:
        """Takes one step, given each node's own gradient in `fleet.gradients`."""

    def exchanges_after(self, step: int) -> bool:
        """Whether nodes may exchange anything in this step. One that fails loses its work since the last such."""
        return True
