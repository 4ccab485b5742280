"""Rows against NumPy."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import manynode
import numpy as np
import pytest
from manynode import Fleet, Network
from own_strategies import probe, probing, train

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.uniform(0.5, 2, (4, 70)).astype(np.float32)
OPERANDS = [1.5, 2, np.float64(0.75), MATRIX[::-1], MATRIX[0], MATRIX[:, :1], MATRIX[:1, :1]]
BINARY: list[Any] = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, np.maximum, np.minimum),
]


def check(rows: object, expected: Any) -> None:
    assert isinstance(rows, manynode.Rows)
    np.testing.assert_allclose(rows.numpy(), np.float32(expected), rtol=1e-5, atol=1e-6, strict=True)


def test_operators_broadcast_as_numpy_does() -> None:
    def work(fleet: Fleet, _: Network) -> None:
        rows = fleet.rows(MATRIX)
        for operation in BINARY:
            for other in OPERANDS:
                for operand in (other, fleet.rows(other)):
                    check(operation(rows, operand), operation(MATRIX, other))
                    check(operation(operand, rows), operation(other, MATRIX))
        check(fleet.rows(MATRIX[0]) - fleet.rows(MATRIX[:, :1]), MATRIX[0] - MATRIX[:, :1])
        check(rows, MATRIX)

    probe(work)


def test_functions_and_reductions_are_those_of_numpy() -> None:
    def work(fleet: Fleet, _: Network) -> None:
        signed = MATRIX - 1
        rows = fleet.rows(signed)
        for function in (abs, operator.neg, np.sign, np.exp, np.tanh, np.floor, np.rint):
            check(function(rows), function(signed))
        check(abs(rows).sqrt().log(), np.log(np.sqrt(abs(signed))))
        check(rows.clip(-0.1, 0.2), signed.clip(-0.1, 0.2))
        check(np.where((rows > 0) & ~(rows > 0.5), rows, -1), np.where((signed > 0) & (signed <= 0.5), signed, -1))
        check((rows < 0) | (rows > 0.5), (signed < 0) | (signed > 0.5))
        for name in ("sum", "mean", "max", "min", "std"):
            check(getattr(rows, name)(), getattr(signed, name)(1, keepdims=True))
            check(getattr(rows, name)(axis=0), getattr(signed, name)(0, keepdims=True))
        check(rows.norm(), np.linalg.norm(signed, axis=1, keepdims=True))
        check(rows.dot(MATRIX[0]), (signed @ MATRIX[0])[:, None])
        np.testing.assert_array_equal(np.sort(rows), np.sort(signed))
        assert float(rows[2].max()) == signed[2].max()

    probe(work)


def test_a_name_follows_changes_in_place_but_not_an_assignment() -> None:
    def work(fleet: Fleet, _: Network) -> None:
        weights = fleet.params
        before = weights.numpy()
        fleet.params += fleet.params
        check(weights, 2 * before)
        fleet.params = 1.0
        check(weights, 2 * before)
        check(fleet.params, np.ones_like(before))
        fleet.state["kept"] = weights
        weights *= 0
        check(fleet.state.pop("kept"), 2 * before)
        assert not fleet.state

    probe(work)


def test_slices_are_views_and_nodes_can_be_written_alone() -> None:
    def work(fleet: Fleet, _: Network) -> None:
        expected = fleet.params.numpy()
        span = fleet.layout[1]
        part = fleet.params[:, span.columns]
        assert part.shape == (4, np.prod(span.shape))
        part *= 3
        part[:, 2:5] += part[:, 3:6]
        fleet.params[[0, 2]] = -fleet.params
        fleet.params[1, -2:] = 7
        view = expected[:, span.columns]
        view *= 3
        view[:, 2:5] += view[:, 3:6]
        expected[[0, 2]] *= -1
        expected[1, -2:] = 7
        check(fleet.params, expected)

    probe(work)


def test_draws_follow_from_the_seed_and_the_key() -> None:
    draws = []

    def work(fleet: Fleet, _: Network) -> None:
        key = fleet.key("test").at(fleet.step)
        noise = fleet.noise(key, 5000, per_node=True).numpy()
        assert abs(noise.mean()) < 0.03 and abs(noise.std() - 1) < 0.03 and abs(noise[0] @ noise[1]) < 300
        assert sorted(key.permutation(9)) == list(range(9))
        draws.append((noise[0, 0], key.uniform(), key.at(1).normal(), key.generator().random()))

    for seed in (0, 0, 1):
        probe(work, seed=seed)
    assert draws[0] == draws[1]
    assert all(first != other for first, other in zip(draws[0], draws[2], strict=True))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda fleet, _: fleet.params.mean(axis=0), "for free"),
        (lambda fleet, _: np.median(fleet.params, axis=0), "for free"),
        (lambda fleet, _: fleet.params[0], "for free"),
        (lambda fleet, network: (network.all_gather(fleet.params) - fleet.params).sum(axis=0), "for free"),
        (lambda fleet, _: fleet.params + np.ones(3), "do not broadcast"),
        (lambda fleet, _: fleet.params + "1", "not str"),
        (lambda fleet, _: fleet.params[:, 5:5], "no columns"),
        (lambda fleet, _: bool(fleet.params > 0), "one number"),
        (lambda fleet, network: operator.iadd(network.mean(fleet.params), fleet.params), "do not fit"),
        (lambda fleet, _: fleet.state.create("late", "shared"), "belongs in `start`"),
        (lambda fleet, _: fleet.moment("velocity"), "must keep the moment"),
        (lambda fleet, network: network.mean(fleet.params, amongst=[0]), "no keyword 'amongst'"),
        (lambda fleet, network: network.mean(fleet.params, among=[0, 9]), "no node 9"),
        (lambda fleet, network: network.mean(fleet.params, weights=[1]), "weight"),
        (lambda fleet, network: network.mean(fleet.params, compression="int3"), "did you mean"),
        (lambda fleet, network: network.broadcast(fleet.params, 9), "no node 9"),
        (lambda fleet, network: network.send(fleet.params, 0, 99), "no node 99"),
        (lambda fleet, network: network.mean(fleet.params, among=[]), "at least one node"),
        (lambda fleet, network: network.mean(fleet.params, weights=[0] * 4), "`weights` must be 4"),
        (lambda fleet, network: network.mean(fleet.params, among=[0])[0], "for free"),
        (lambda fleet, network: network.all_gather(fleet.params, among=[0, 1]), "for free"),
        (lambda fleet, network: network.start_mean("it", fleet.params, among=[0]), "for free"),
        (lambda fleet, network: network.outer_step(fleet.params, "it", lr=1, among=[0]), "for free"),
        (lambda fleet, _: np.mean(fleet.params, 0), "for free"),
        (lambda fleet, _: np.max(fleet.params), "for free"),
        (lambda fleet, _: np.add.reduce(fleet.params), "for free"),
        (lambda fleet, network: network.gossip(fleet.params, [[1]]), "for each node"),
        (lambda _, network: network.finish_mean("none"), "under way"),
    ],
)
def test_a_mistake_is_named(work: Callable[[Fleet, Network], object], message: str) -> None:
    with pytest.raises((manynode.Error, ValueError, TypeError, IndexError), match=message):
        probe(work)


def test_what_is_kept_past_its_call_raises() -> None:
    uses: list[Callable[[], object]] = []

    def keep(fleet: Fleet, network: Network) -> None:
        weights = fleet.params
        own = weights * 2
        part = own[:, 1:3]
        state = fleet.state
        uses.extend([weights.numpy, own.norm, part.copy, lambda: own + 1, lambda: fleet.params, lambda: len(state)])
        uses.extend([lambda: network.mean(own), lambda: network.wait("it")])
        kept.append(own)

    def use(fleet: Fleet | None = None, network: Network | None = None) -> None:
        mixed = [lambda: fleet.params + kept[0], lambda: network.mean(kept[0])] if fleet and network else []
        for attempt in [*uses, *mixed]:
            with pytest.raises(manynode.ExpiredError, match="only in the call"):
                attempt()

    kept: list[manynode.Rows] = []
    train(probing(lambda fleet, network: (use if kept else keep)(fleet, network)), {"steps": 3})
    assert uses
    use()


def test_another_thread_cannot_use_the_rows() -> None:
    raised = []

    def read(rows: manynode.Rows) -> None:
        with pytest.raises(manynode.ExpiredError) as error:
            rows.numpy()
        raised.append(error)

    def work(fleet: Fleet, _: Network) -> None:
        thread = threading.Thread(target=read, args=[fleet.params])
        thread.start()
        thread.join()

    probe(work)
    assert raised
