"""The collectives: the only way in which values cross between nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack

from ._native import Aggregation, Call, Compression, Handle, Mask
from ._rows import Operand, Rows, as_rows


class Exchange(TypedDict, total=False):
    """The keywords of a collective. By default, all live nodes take a mean, at four bytes a value."""

    among: Iterable[int] | None
    """Only these nodes take part."""
    groups: Iterable[Iterable[int]] | None
    """Disjoint groups, each of which runs an all-reduce on its own."""
    op: Literal["mean", "sum", "mean-of-senders"]
    """The last is, at each position, the mean of the members that are not zero there."""
    weights: Iterable[float] | None
    """How many times each node counts in a mean."""
    aggregation: Aggregation | str | None
    """A robust mean, such as "median"."""
    route: Literal["all-reduce", "all-gather", "server"]
    """The way that a reduction's bytes take."""
    compression: Compression | str | None
    """The values lose that precision, and are charged at that size."""
    residual: str
    """Names what error feedback keeps, where a strategy has several such exchanges."""
    mask: Mask | None
    """Limits an all-reduce to some positions."""
    payload_bytes: float | None
    """What each member is charged for, if you have compressed the values yourself."""
    background: str | None
    """The members compute on, until `wait` for this name."""


class Network:
    """Moves rows between the live nodes, and charges bytes and simulated time. See `Exchange` for the keywords."""

    __slots__ = ("_call", "_native", "_residuals", "_was_used")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._native = call.network()
        self._residuals: set[str] = set()
        self._was_used = False

    def mean(self, rows: Operand, **exchange: Unpack[Exchange]) -> Rows:
        """An all-reduce that leaves `rows` alone, and gives the result as one row.

        With `among`, `groups` or `mask`, not all nodes learn all of it. It is then `all_reduce` of a copy, with a row
        for each node. Only `among` with `route="server"` still gives one row, which the server sends to all.
        """
        rows = as_rows(self._call, rows)
        is_delivered = exchange.get("among") is None or exchange.get("route") == "server"
        if not is_delivered or exchange.get("groups") is not None or exchange.get("mask") is not None:
            return self.all_reduce(Rows(self._call, rows._handle.expanded(*rows.shape)), **exchange)
        return self._common(self._native.reduced(rows._handle, self._terms(exchange)))

    def sum(self, rows: Operand, **exchange: Unpack[Exchange]) -> Rows:
        """As `mean`, for the sum."""
        exchange["op"] = "sum"
        return self.mean(rows, **exchange)

    def all_gather(self, rows: Operand, **exchange: Unpack[Exchange]) -> Rows:
        """Every node's row, or zeros if it is down. All nodes have them, so they have an `axis` 0."""
        rows = as_rows(self._call, rows)
        return self._common(self._native.all_gather(rows._handle, self._terms_for_all(exchange, has_server=False)))

    def all_reduce(self, rows: Rows, **exchange: Unpack[Exchange]) -> Rows:
        """Sets each member's row to the result of its group, in place, and gives `rows`."""
        self._native.all_reduce(_written(rows), self._terms(exchange))
        return rows

    def reduce_scatter(self, rows: Rows, **exchange: Unpack[Exchange]) -> Rows:
        """In place, gives member `i` of `n` the result in the `i`-th of `n` runs of columns, and nothing sure beside."""
        self._native.reduce_scatter(_written(rows), self._terms(exchange))
        return rows

    def broadcast(self, rows: Rows, root: int, **exchange: Unpack[Exchange]) -> Rows:
        """Copies the row of `root` to the other members, in place."""
        self._native.broadcast(_written(rows), self._node(root), self._terms(exchange))
        return rows

    def send(self, rows: Rows, source: int, target: int, **exchange: Unpack[Exchange]) -> Rows:
        """Copies the row of one node to another, in place, if both are live."""
        self._native.send(_written(rows), self._node(source), self._node(target), self._terms(exchange))
        return rows

    def gossip(self, rows: Rows, hears: Iterable[Iterable[int]], **exchange: Unpack[Exchange]) -> Rows:
        """Sets each node's row to the mean of its own and those of the nodes that it `hears`, in place.

        Each node keeps what compression takes from its own row, so the mean of all stays as it was.
        """
        self._native.gossip(_written(rows), [list(map(self._node, it)) for it in hears], self._terms(exchange))
        return rows

    def outer_step(
        self,
        rows: Rows,
        shared: str,
        *,
        lr: float,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        **exchange: Unpack[Exchange],
    ) -> Rows:
        """DiLoCo's round in one pass over memory.

        It takes a step of SGD on `fleet.state[shared]` with the gradient `shared - mean(rows)`, and copies the result
        into `rows`.
        """
        if exchange.get("compression") is not None:
            raise ValueError("`outer_step` sends whole weights; compress their differences with `mean`")
        sgd = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        self._native.outer_step(_written(rows), shared, sgd, self._terms_for_all(exchange))
        return rows

    def start_mean(self, name: str, rows: Operand, **exchange: Unpack[Exchange]) -> None:
        """Starts `mean` in the background. Until `finish_mean`, `name in fleet.state` holds."""
        if name in self._call.state_names():
            raise ValueError(f"the state has a buffer {name!r}; finish that mean first, or choose another name")
        rows = as_rows(self._call, rows)
        self._native.start_reduced(name, rows._handle, self._terms_for_all(exchange))

    def finish_mean(self, name: str) -> Rows:
        """Waits for the mean that was started under this name, and gives it."""
        if name not in self._call.state_names():
            raise ValueError(f"no mean named {name!r} is under way")
        return self._common(self._native.finish_reduced(name))

    def wait(self, name: str) -> None:
        """Waits for the exchange that has this `background`."""
        self._native.wait(name)

    def _common(self, handle: Handle) -> Rows:
        return Rows(self._call, handle, is_common=True)

    def _node(self, node: int) -> int:
        nodes = self._call.facts()["nodes"]
        if not 0 <= node < nodes:
            raise ValueError(f"the nodes are numbered from 0 to {nodes - 1}, so there is no node {node}")
        return node

    def _terms_for_all(self, exchange: Exchange, *, has_server: bool = True) -> dict[str, Any]:
        """For a collective whose result all nodes then have."""
        terms = self._terms(exchange)
        groups = terms["groups"]
        has_all = groups is None or (len(groups) == 1 and set(groups[0]) >= set(self._call.live_nodes()))
        is_served = has_server and terms["route"] == "server" and len(groups or []) <= 1
        if terms["mask"] is not None or not (has_all or is_served):
            other = ', or deliver it with `route="server"`' if has_server else ""
            raise ValueError(
                f"all nodes get this result, so those that take no part would get it for free; use `all_reduce`{other}"
            )
        return terms

    def _terms(self, exchange: Exchange) -> dict[str, Any]:
        self._was_used = True
        for name in exchange.keys() - Exchange.__optional_keys__:
            raise TypeError(f"a collective has no keyword {name!r}, only {', '.join(Exchange.__annotations__)}")
        among = exchange.get("among")
        groups = exchange.get("groups")
        if among is not None:
            if groups is not None:
                raise TypeError("a collective takes `among` or `groups`, not both")
            groups = [among]
        members = None if groups is None else [list(map(self._node, group)) for group in groups]
        if members is not None and not (members and all(members)):
            raise ValueError("`among` and each of `groups` must have at least one node")
        given = exchange.get("weights")
        weights = None if given is None else list(given)
        if weights is not None:
            nodes = self._call.facts()["nodes"]
            if len(weights) != nodes or not all(0 <= it < math.inf for it in weights) or not any(weights):
                raise ValueError(f"`weights` must be {nodes} finite numbers, 0 or more and not all 0, not {weights}")
        aggregation = exchange.get("aggregation")
        compression = exchange.get("compression")
        if isinstance(compression, str):
            compression = Compression(compression)
        payload = exchange.get("payload_bytes")
        if payload is not None and not 0 <= payload < 2**53:
            raise ValueError(f"`payload_bytes` must be a size, 0 or more, not {payload}")
        residual = exchange.get("residual", "values")
        if compression is not None and compression.settings.get("error_feedback"):
            if residual in self._residuals:
                raise ValueError('two exchanges with error feedback each need a name of their own: `residual="..."`')
            self._residuals.add(residual)
        return {
            "groups": members,
            "op": exchange.get("op", "mean"),
            "weights": weights,
            "aggregation": Aggregation(aggregation) if isinstance(aggregation, str) else aggregation,
            "route": exchange.get("route", "all-reduce"),
            "compression": compression,
            "residual": residual,
            "mask": exchange.get("mask"),
            "payload_bytes": None if payload is None else math.ceil(payload),
            "background": exchange.get("background"),
        }


def _written(rows: object) -> Handle:
    if not isinstance(rows, Rows):
        raise TypeError(f"this collective changes rows in place, not {type(rows).__name__}; see `fleet.rows`")
    rows._become_each_nodes_own()
    return rows._handle
