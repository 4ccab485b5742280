"""Replays the runs in `tests/reference` through `TorchModel`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import manynode
import numpy
import pytest
import torch
from numpy.testing import assert_allclose

REFERENCE = Path(__file__).parents[2] / "tests" / "reference"
TOLERANCE = 1e-5
NAMES = sorted(file.stem for file in REFERENCE.glob("*.json"))
TENSORS = ["w1", "b1", "w2", "b2"]


class Recorded(torch.nn.Module):
    def __init__(self, recording: dict[str, Any]) -> None:
        super().__init__()
        values = torch.tensor(recording["initial_params"])
        for tensor in recording["model"]["tensors"]:
            own = values[tensor["offset"] :][: numpy.prod(tensor["shape"])]
            self.register_parameter(tensor["name"], torch.nn.Parameter(own.reshape(tensor["shape"]).clone()))


def examples(recording: dict[str, Any]) -> list[dict[str, Any]]:
    """All of node 0's batches, then node 1's, and so on."""
    return [
        {"x": torch.tensor(x), "y": torch.tensor(y), "node": node, "step": step}
        for node in range(recording["nodes"])
        for step, batches in enumerate(recording["batches"])
        for x, y in zip(batches[node]["x"], batches[node]["y"], strict=True)
    ]


def optimizer(recorded: dict[str, Any]) -> dict[str, Any]:
    settings = dict(recorded)
    if settings["kind"] == "adamw":
        settings["betas"] = [settings.pop("beta1"), settings.pop("beta2")]
    return settings


def settings(recording: dict[str, Any]) -> dict[str, Any]:
    schedule = recording["schedule"]
    is_constant = schedule["kind"] == "constant"
    cosine = {"kind": "cosine", "warmup_steps": schedule.get("warmup_steps"), "min_factor": schedule.get("min_factor")}
    inner = recording["optimizer"]
    return {
        "device": "cpu",
        "nodes": recording["nodes"],
        "steps": recording["steps"],
        "log.every": 1,
        "data": {"partition": "contiguous", "shuffle": False},
        "data.batch_size": recording["batch_size"],
        "data.micro_batches": recording["micro_batches"],
        "optimizer": optimizer(inner | {"kind": "sgd"} if inner["kind"] == "sign_sgd" else inner),
        "optimizer.clip_norm": recording["clip_max_norm"],
        "schedule": schedule if is_constant else cosine,
    }


def built_in(recording: dict[str, Any]) -> dict[str, Any]:
    strategy = dict(recording["strategy"])
    strategy["sync_every"] = strategy.pop("H", None)
    if "outer_optimizer" in strategy:
        strategy["outer"] = optimizer(strategy.pop("outer_optimizer"))
    return strategy


def recorded_choices(recording: dict[str, Any]) -> manynode.Communication:
    """The built-in strategies draw their masks and islands, and the recording has its own."""
    offsets = {tensor["name"]: tensor["offset"] for tensor in recording["model"]["tensors"]}
    strategy = recording["strategy"]

    @dataclasses.dataclass
    class AsRecorded(manynode.Communication):
        def start(self, fleet: manynode.Fleet) -> None:
            fleet.state.create("theta", "shared", fleet.initial_params())

        def communicate(self, fleet: manynode.Fleet, network: manynode.Network) -> None:
            if recording["masks"]:
                places = [offsets[it.name] + at for it in fleet.layout for at in range(numpy.prod(it.shape))]
                columns = numpy.flatnonzero(numpy.isin(places, recording["masks"][fleet.step - 1]))
                network.all_reduce(fleet.params, mask=manynode.Mask.listed(columns.tolist()))
            elif islands := recording["islands"][fleet.step - 1]:
                network.all_reduce(fleet.params, groups=islands)
            if "outer_optimizer" in strategy and fleet.step % strategy["H"] == 0:
                sgd = {key: value for key, value in strategy["outer_optimizer"].items() if key != "kind"}
                network.outer_step(fleet.params, "theta", **sgd)

    return AsRecorded()


def test_there_are_recordings() -> None:
    assert len(NAMES) >= 14


@pytest.mark.parametrize("name", NAMES)
def test_every_node_has_the_recorded_weights_at_every_step(name: str) -> None:
    recording = json.loads((REFERENCE / f"{name}.json").read_text())
    seen: dict[tuple[int, int], Any] = {}

    def loss(module: Any, batch: dict[str, Any]) -> torch.Tensor:
        weights = torch.cat([getattr(module, name).detach().flatten() for name in TENSORS])
        seen[int(batch["step"][0]), int(batch["node"][0])] = weights.numpy()
        prediction = torch.tanh(batch["x"] @ module.w1 + module.b1) @ module.w2 + module.b2
        return torch.nn.functional.mse_loss(prediction, batch["y"])

    model = manynode.TorchModel(Recorded(recording), loss)
    given: dict[str, Any] = {"model": model, "data": examples(recording)}
    if recording["masks"] or recording["islands"]:
        run = manynode.train(settings(recording), strategy=recorded_choices(recording), **given)
    else:
        run = manynode.train(settings(recording) | {"strategy": built_in(recording)}, **given)

    later_steps = range(1, recording["steps"])
    weights = [[seen[step, node] for node in range(recording["nodes"])] for step in later_steps]
    assert_allclose(weights, recording["params"][:-1], rtol=0, atol=TOLERANCE)
    assert_allclose(run.metrics["train_loss"], numpy.mean(recording["loss"], axis=1), rtol=0, atol=TOLERANCE)
    mean = numpy.concatenate([run.weights()[name].flatten() for name in TENSORS])
    assert_allclose(mean, recording["final_mean_params"], rtol=0, atol=TOLERANCE)
