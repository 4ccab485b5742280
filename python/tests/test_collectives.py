"""Strategies in Python against the built-in ones that they copy, and collectives against NumPy."""

import dataclasses
import inspect
from typing import Any

import manynode
import numpy as np
import pytest
from manynode import Aggregation, Compression, Fleet, Network
from own_strategies import EXAMPLE, Diloco, assert_same, probe, train

FAILURE = {"cluster.failures": [{"node": 1, "step": 4, "rejoin": 8}]}
GPT = {"model.hidden": None, "model.kind": "gpt", "model.layers": 1, "model.width": 16, "model.context": 8}
CNN = {"model.kind": "cnn", "model.channels": [2]}


@pytest.mark.parametrize(
    "settings",
    [{}, {"steps": 11}, FAILURE, CNN, GPT | {"data.kind": "synthetic"}, {"data.batch_size": [2, 4, 4, 8]}],
    ids=["mlp", "unfinished round", "failure", "batch norm", "gpt", "unequal batches"],
)
def test_diloco_in_python_has_the_losses_and_bytes_of_the_built_in_one(settings: dict[str, Any]) -> None:
    settings = settings | {"strategy.sync_every": 3}
    run = train(Diloco(), settings)
    assert run.summary["strategy"] == "python-diloco"
    assert run.summary["bytes_sent"] > 0
    assert_same(run, train("diloco", settings), 1e-6)


def test_diloco_in_python_has_under_twenty_lines() -> None:
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    assert len(inspect.getblock(lines[lines.index("@dataclasses.dataclass\n") :])) < 20


@dataclasses.dataclass
class Ddp(manynode.Strategy):
    compression: Compression = Compression()  # noqa: RUF009
    aggregation: Aggregation = Aggregation()  # noqa: RUF009

    def step(self, fleet: Fleet, network: Network) -> None:
        fleet.step_with_mean(network, compression=self.compression, aggregation=self.aggregation)


class DdpByHand(Ddp):
    def step(self, fleet: Fleet, network: Network) -> None:
        fleet.gradients = network.mean(fleet.gradients, compression=self.compression, aggregation=self.aggregation)
        fleet.local_step()


@pytest.mark.parametrize("own", [Ddp, DdpByHand])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy.compression": {"kind": "int4", "error_feedback": True}},
        {"strategy.compression": {"kind": "top-k", "density": 0.1, "error_feedback": True}},
        {"strategy.aggregation.kind": "median"},
    ],
)
def test_compressors_and_robust_means_are_the_built_in_ones(own: type, settings: dict[str, Any]) -> None:
    run = train(own(), settings)
    built_in = train("ddp", settings)
    assert run.summary["val_loss"] == built_in.summary["val_loss"]
    assert run.summary["bytes_sent"] == built_in.summary["bytes_sent"]


class Fused(manynode.Communication):
    def start(self, fleet: Fleet) -> None:
        fleet.state.create("theta", "shared", fleet.initial_params())

    def communicate(self, fleet: Fleet, network: Network) -> None:
        network.outer_step(fleet.params, "theta", lr=0.7, momentum=0.9, nesterov=True)


class DesLoc(manynode.Communication):
    def communicate(self, fleet: Fleet, network: Network) -> None:
        network.all_reduce(fleet.params)
        if fleet.step % 3 == 0:
            network.all_reduce(fleet.moment("first"))
            network.all_reduce(fleet.moment("second"))


class Sparta(manynode.Communication):
    def communicate(self, fleet: Fleet, network: Network) -> None:
        mask = manynode.Mask.random(fleet.key("sparta").at(fleet.step - 1), 0.05)
        network.all_reduce(fleet.params, mask=mask)


class Ring(manynode.Communication):
    def communicate(self, fleet: Fleet, network: Network) -> None:
        hears = [[(node + 1) % fleet.nodes, (node - 1) % fleet.nodes] for node in range(fleet.nodes)]
        network.gossip(fleet.params, hears, compression="int8")


@pytest.mark.parametrize(
    ("own", "kind", "settings"),
    [
        (Fused(), "diloco", {"strategy.sync_every": 1}),
        (DesLoc(), "des-loc", {"strategy.sync_every": 1}),
        (Sparta(), "sparta", {}),
        (Ring(), "gossip", {"strategy.compression.kind": "int8"}),
    ],
)
def test_moments_masks_gossip_and_the_outer_step_are_the_built_in_ones(
    own: manynode.Communication, kind: str, settings: dict[str, Any]
) -> None:
    assert_same(train(own), train(kind, settings))


VALUES = np.arange(32, dtype=np.float32).reshape(4, 8) ** 2


def test_each_collective_moves_its_values() -> None:
    def work(fleet: Fleet, network: Network) -> None:
        def check(rows: manynode.Rows, expected: Any) -> None:
            np.testing.assert_allclose(rows.numpy(), np.atleast_2d(expected), rtol=1e-6)

        both = VALUES[1] + VALUES[3]
        check(network.sum(VALUES, among=[1, 3]), [VALUES[0], both, VALUES[2], both])
        check(network.sum(VALUES, among=[1, 3], route="server"), both)
        check(network.mean(VALUES, groups=[[0], [1, 3]]), [VALUES[0], both / 2, VALUES[2], both / 2])
        check(network.mean(VALUES, weights=[1, 0, 0, 3], route="server"), (VALUES[0] + 3 * VALUES[3]) / 4)
        check(network.all_gather(VALUES, among=range(4)), VALUES)
        pairs = network.all_reduce(fleet.rows(VALUES), groups=[[0, 1], [2, 3]])
        check(pairs, VALUES.reshape(2, 2, 8).mean(1).repeat(2, 0))
        check(network.all_gather(network.reduce_scatter(fleet.rows(VALUES)))[2, 4:6], VALUES.mean(0)[4:6])
        check(network.broadcast(fleet.rows(VALUES), 2), VALUES[[2, 2, 2, 2]])
        check(network.send(fleet.rows(VALUES), 3, 0), VALUES[[3, 1, 2, 3]])
        decoded = fleet.rows(VALUES).compressed(Compression("int2")).numpy()
        assert len(set(decoded[3])) == 4
        check(network.send(fleet.rows(VALUES), 3, 0, compression="int2"), [decoded[3], *VALUES[1:]])
        network.start_mean("later", VALUES)
        check(network.finish_mean("later"), VALUES.mean(0))

    probe(work)


def test_a_payload_is_charged_as_claimed() -> None:
    whole = probe(lambda _, network: network.mean(VALUES))
    halved = probe(lambda _, network: network.mean(VALUES, payload_bytes=16))
    assert [whole.summary["bytes_sent"], halved.summary["bytes_sent"]] == [2 * 3 * 32, 2 * 3 * 16]
