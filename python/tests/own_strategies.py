"""What the tests of strategies share."""

import dataclasses
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import manynode
from manynode import Fleet, Network

EXAMPLE = Path(__file__).parents[2] / "examples" / "diloco.py"
Diloco = runpy.run_path(str(EXAMPLE))["Diloco"]
SMALL = {"nodes": 4, "steps": 12, "device": "cpu", "log.every": 2, "model.hidden": 8, "data.batch_size": 4}


@dataclasses.dataclass
class Elastic(manynode.Communication):
    sync_every: int = 3
    pull: float = manynode.tuned(0.5, linear=(0.1, 1.0))

    def is_due(self, step: int) -> bool:
        return step % self.sync_every == 0

    def communicate(self, fleet: Fleet, network: Network) -> None:
        mean = network.mean(fleet.params)
        fleet.params += self.pull * (mean - fleet.params)


def train(strategy: Any, settings: dict[str, Any] | None = None, **keywords: Any) -> manynode.Run:
    return manynode.train(SMALL | (settings or {}), strategy=strategy, progress=False, **keywords)


def probing(work: Callable[[Fleet, Network], object]) -> manynode.Communication:
    """A strategy that calls `work` after each step of training."""

    class Probe(manynode.Communication):
        def communicate(self, fleet: Fleet, network: Network) -> None:
            if fleet.has_values:
                work(fleet, network)

    return Probe()


def probe(work: Callable[[Fleet, Network], object], **settings: Any) -> manynode.Run:
    """Calls `work` once."""
    calls = []
    run = train(probing(lambda fleet, network: calls.append(work(fleet, network))), {"steps": 1} | settings)
    assert len(calls) == 1
    return run


def assert_same(run: manynode.Run, other: manynode.Run, tolerance: float = 0.0) -> None:
    for loss in ("train_loss", "val_loss"):
        assert (run.metrics[loss] - other.metrics[loss]).abs().max() <= tolerance
    for figure in ("bytes_sent", "sim_seconds", "collection_bytes"):
        assert run.summary[figure] == other.summary[figure]
