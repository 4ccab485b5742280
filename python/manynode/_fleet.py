"""The nodes of a run, as a strategy's hooks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Literal, Unpack

from ._native import Call, Key
from ._rows import Operand, Rows, as_rows

if TYPE_CHECKING:
    from ._network import Exchange, Network


@dataclasses.dataclass(frozen=True)
class Span:
    """Where one tensor of the model lies in a row: `fleet.params[:, span.columns]`."""

    name: str
    shape: tuple[int, ...]
    columns: slice


class State(MutableMapping[str, Rows]):
    """The rows that a strategy keeps between calls, by name. They are checkpointed.

    An assignment copies values in. A new name that is assigned is per node if it has a row for each, and else shared.
    """

    def __init__(self, call: Call, *, is_starting: bool) -> None:
        self._call = call
        self._is_starting = is_starting

    def create(self, name: str, kind: Literal["per-node", "shared", "residual"], values: Operand = 0.0) -> Rows:
        """Makes a buffer in `start`. It is as wide as `values`, or as the weights if that is a number.

        A node that returns from a failure copies a live node's row of what is per node, is charged for all of what
        is shared, and starts from zero in a residual.
        """
        if not self._is_starting:
            raise ValueError("`state.create` belongs in `start`, which also runs before a resume")
        facts = self._call.facts()
        rows = as_rows(self._call, values)
        if kind == "shared" and not rows._is_common and rows.shape[0] > 1:
            raise ValueError("all nodes have the same of shared state; start it from `fleet.initial_params()`")
        height = rows.shape[0] if kind == "shared" else facts["rows"]
        width = facts["width"] if isinstance(values, int | float) else rows.shape[1]
        self.pop(name, None)
        self._call.create_state(name, kind, height, width)
        self[name] = rows
        return self[name]

    def __getitem__(self, name: str) -> Rows:
        if name not in self:
            raise KeyError(name)
        handle = self._call.state(name)
        rows = Rows(self._call, handle, is_common=handle.shape[0] == 1 or self._call.is_shared(name))
        # With one node, its own row is also that of all.
        rows._is_shared_state = rows._is_common and self._call.facts()["rows"] > 1
        return rows

    def __setitem__(self, name: str, values: Operand) -> None:
        rows = as_rows(self._call, values)
        if name not in self:
            self._call.create_state(name, None, *rows.shape)
        self[name]._assign(rows, replaces=True)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._call.remove_state(name)

    def __contains__(self, name: object) -> bool:
        return name in self._call.state_names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._call.state_names())

    def __len__(self) -> int:
        return len(self._call.state_names())


class Fleet:
    """The weights, gradients and state of the nodes. It serves only during the call that got it."""

    __slots__ = ("_call", "_is_starting", "_was_asked_for_values")

    def __init__(self, call: Call, *, is_starting: bool) -> None:
        self._call = call
        self._is_starting = is_starting
        self._was_asked_for_values = False

    @property
    def params(self) -> Rows:
        """Each node's trainable weights. An assignment copies values in, and one row goes to every node."""
        return Rows(self._call, self._call.params())

    @params.setter
    def params(self, values: Operand) -> None:
        self.params._assign(values, replaces=True)

    @property
    def gradients(self) -> Rows:
        """Each node's gradient from this step's batch, for `Strategy.step` and `before_local_step`."""
        return Rows(self._call, self._call.gradients())

    @gradients.setter
    def gradients(self, values: Operand) -> None:
        self.gradients._assign(values, replaces=True)

    @property
    def state(self) -> State:
        """What the strategy keeps between calls."""
        return State(self._call, is_starting=self._is_starting)

    @property
    def nodes(self) -> int:
        """Their number."""
        return self._call.facts()["nodes"]

    @property
    def local_nodes(self) -> range:
        """Those that have rows here: all, except that `before_local_step` may get a group at a time."""
        facts = self._call.facts()
        return range(facts["first_node"], facts["first_node"] + facts["rows"])

    @property
    def live_nodes(self) -> list[int]:
        """Those that are not down."""
        return self._call.live_nodes()

    @property
    def working_nodes(self) -> list[int]:
        """The live ones that take steps. An assignment counts from the next step on."""
        return self._call.working_nodes()

    @working_nodes.setter
    def working_nodes(self, nodes: Iterable[int]) -> None:
        self._call.set_working_nodes(list(nodes))

    @property
    def width(self) -> int:
        """The number of weights in a row."""
        return self._call.facts()["width"]

    @property
    def layout(self) -> list[Span]:
        """The model's tensors, in the order of their columns."""
        return [Span(it["name"], tuple(it["shape"]), slice(it["start"], it["end"])) for it in self._call.tensors()]

    @property
    def step(self) -> int:
        """The number of this step, counted from 1."""
        return self._call.step()

    @property
    def learning_rate(self) -> float:
        """That of the nodes' optimizer in this step, after the schedule. A plan has no schedule."""
        # It tells the step, so a plan must know that it was read.
        self._call.step()
        self._was_asked_for_values = True
        return self._call.facts()["learning_rate"]

    @property
    def shard_sizes(self) -> list[int]:
        """The number of examples that each node has."""
        return self._call.shard_sizes()

    @property
    def has_values(self) -> bool:
        """False in a plan and in a run's check of its memory, where rows have only a shape.

        Skip only the reading of values then. A plan charges for the collectives that are still called.
        """
        self._was_asked_for_values = True
        return self._call.facts()["has_values"]

    @property
    def is_step_skipped(self) -> bool:
        """Whether this step was not finite, and its gradients are zero. This may wait for the device."""
        return self._call.is_step_skipped()

    @property
    def losses(self) -> Rows:
        """Each node's loss in this step, as `[nodes, 1]`. This waits for the device."""
        losses = self.zeros(1)
        if self._call.facts()["has_values"]:
            losses[:] = [[loss] for loss in self._call.losses()]
        return losses

    def initial_params(self) -> Rows:
        """In `start`, a copy of the weights that all nodes begin with, as one row."""
        if not self._is_starting:
            raise ValueError("`initial_params` belongs in `start`; keep it in `fleet.state`")
        return Rows(self._call, self._call.params().row(0), is_common=True)

    def moment(self, name: Literal["first", "second", "velocity"]) -> Rows:
        """A moment of the nodes' optimizer, to be changed in place: Adam's first or second, or SGD's velocity."""
        return Rows(self._call, self._call.moment(name))

    def zeros(self, width: int | None = None) -> Rows:
        """A row of them for each node, by default as wide as the weights."""
        return Rows(self._call, self._call.zeros(len(self.local_nodes), self._checked(width)))

    def rows(self, values: Operand) -> Rows:
        """An array on the device. One of one dimension becomes one row."""
        return as_rows(self._call, values)

    def key(self, purpose: str) -> Key:
        """Randomness that follows from the run's seed. It is the same in every step, unlike `key.at(fleet.step)`."""
        return self._call.key(purpose)

    def noise(self, key: Key, width: int | None = None, *, per_node: bool = False) -> Rows:
        """Standard normal values, drawn on the device: one row that all nodes have, or another for each."""
        keys = [key.at(node) for node in self.local_nodes] if per_node else [key]
        return Rows(self._call, self._call.noise(keys, self._checked(width)), is_common=not per_node)

    def local_step(self) -> None:
        """Clips each working node's gradient, if the run clips, and takes a step of its optimizer."""
        self._call.local_step()

    def step_with_mean(self, network: Network, **exchange: Unpack[Exchange]) -> None:
        """DDP's step: averages the gradients and running statistics, and takes a local step with them."""
        network._native.step_with_mean(network._terms(exchange))

    def clip_gradients(self) -> None:
        """Clips each node's gradient, if the run clips, for a strategy that changes the weights itself."""
        self._call.clip_gradients()

    def average_statistics(self, network: Network, **exchange: Unpack[Exchange]) -> None:
        """Averages running statistics, such as BatchNorm's. A call that leaves all weights equal does so itself."""
        network._native.average_statistics(network._terms(exchange))

    def note_equal_weights(self) -> None:
        """Says that all live nodes now have the same weights, so that a plan charges nothing to collect them.

        An all-reduce of `params`, or an assignment of one row to them, says so itself.
        """
        self._call.note_equal_weights()

    def _checked(self, width: int | None) -> int:
        if width is not None and width < 1:
            raise ValueError(f"`width` must be 1 or more, not {width}")
        return width or self.width
