"""`TorchModel` under the strategies and commands."""

import dataclasses
import random
import traceback
from typing import Any

import manynode
import numpy
import pytest
import torch
from torch import nn
from torch_cases import DILOCO, SETTINGS, assert_same_bits, blobs, classifier, cross_entropy, parts

SLOW_CARDS = {"cluster.accelerator": "h100", "cluster.accelerator_tflops": 1e-6}


@dataclasses.dataclass
class Elastic(manynode.Communication):
    sync_every: int = 10
    pull: float = 0.5

    def is_due(self, step: int) -> bool:
        return step % self.sync_every == 0

    def communicate(self, fleet: manynode.Fleet, network: manynode.Network) -> None:
        mean = network.mean(fleet.params)
        fleet.params += self.pull * (mean - fleet.params)


def test_it_learns_under_a_strategy_in_python_with_the_default_settings() -> None:
    model = manynode.TorchModel(classifier(), cross_entropy)
    run = manynode.train({"nodes": 8}, strategy=Elastic(), model=model, data=blobs(), validation=blobs(40, seed=1))
    assert run.summary["val_loss"] < 0.3 and run.summary["bytes_sent"] > 0


def test_a_report_times_its_run_again_once_it_is_given_the_model() -> None:
    given = parts() | {"validation": None}
    run = manynode.train(DILOCO, **given)
    with pytest.raises(manynode.SettingError, match="must be given again"):
        manynode.report(run, params="1B")
    [row] = manynode.report(run, params="1B", model=given["model"], data=given["data"])
    assert row["bytes_sent"] > 1e6 * run.summary["bytes_sent"]


def test_it_learns_under_every_strategy() -> None:
    with pytest.raises(manynode.SettingError) as unknown:
        manynode.train(strategy="?")
    strategies = str(unknown.value).partition("one of ")[2].partition(", not")[0].split(", ")
    given = parts(classifier(nn.BatchNorm1d(16)))
    study = manynode.compare(SETTINGS | {"steps": 30}, strategies=strategies, progress=False, **given)
    before = cross_entropy(given["model"].module, given["validation"][:]).item()
    assert len(study) == len(strategies) >= 20
    assert [row["strategy"] for row in study if not row["val_loss"] < 0.8 * before] == []


def test_the_validation_figures_are_those_of_the_loaded_module() -> None:
    given = parts(classifier(nn.BatchNorm1d(16), nn.Dropout(0.5)), correct=lambda it, b: it(b[0]).argmax(1) == b[1])
    run = manynode.train(DILOCO | {"steps": 6, "data.batch_size": 16}, **given)
    module = given["model"].load(run).eval()
    inputs, targets = given["validation"][:]
    assert run.summary["val_loss"] == pytest.approx(cross_entropy(module, (inputs, targets)).item(), abs=1e-6)
    assert run.summary["val_accuracy"] == pytest.approx((module(inputs).argmax(1) == targets).double().mean().item())
    assert manynode.evaluate(run)["val_loss"] == pytest.approx(run.summary["val_loss"], abs=1e-6)


def test_a_plan_has_the_bytes_and_time_of_the_run() -> None:
    given = parts(classifier(nn.BatchNorm1d(16)))
    settings = DILOCO | SLOW_CARDS
    run = manynode.train(settings, **given)
    [row] = manynode.plan(settings, strategies="diloco", **given)
    assert row["bytes_sent"] == run.summary["bytes_sent"]
    assert row["sim_seconds"] == pytest.approx(run.summary["sim_seconds"])


class Attention(nn.Module):
    """It takes 16 values as four tokens."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = inputs.view(-1, 1, 4, 4)
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


def test_the_clock_takes_the_operations_that_pytorch_counts() -> None:
    def seconds(flops: int | None) -> float:
        given = parts(classifier(Attention()), flops_per_example=flops)
        return float(manynode.train(DILOCO | SLOW_CARDS, **given).summary["sim_seconds"])

    # The first layer's input needs no gradient.
    by_hand = 2 * (2 * 6 * 16 + 3 * 2 * 4 * 16 + 3 * 16 * 3)
    assert seconds(None) == seconds(by_hand) > seconds(by_hand - 1)


@pytest.mark.parametrize("strategy", ["ddp", "diloco", "demo"])
def test_nodes_that_take_turns_in_the_memory_give_the_same_bits(strategy: str) -> None:
    given = parts(classifier(nn.Linear(16, 2000), nn.Dropout(0.1), nn.Linear(2000, 16), nn.BatchNorm1d(16)))
    settings = SETTINGS | {"nodes": 32, "steps": 3, "strategy.kind": strategy}
    crowded = manynode.train(settings | {"memory": "16 MB"}, **given)
    assert "wait on the host" in str(manynode.inspect(crowded))
    assert_same_bits(crowded, manynode.train(settings, **given))


def test_tuning_finds_a_rate_that_learns() -> None:
    rates = {"optimizer.lr": [1e-7, 0.03]}
    study = manynode.tune(SETTINGS, strategies="ddp", trials=4, seeds=1, range=rates, progress=False, **parts())
    assert "0.03" in str(study)


class Noisy:
    """Its transform draws from one global generator, and only for some examples."""

    def __init__(self, draw: Any, examples: Any) -> None:
        self.data = blobs()
        self.draw = draw
        self.examples = examples

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        inputs, target = self.data[index]
        return inputs + (self.draw() if index in self.examples else 0), target


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, lambda: torch.rand(6)])
@pytest.mark.parametrize("examples", [range(256), range(100, 256, 9)], ids=["always", "now and then"])
def test_random_transforms_repeat_and_resume_with_the_same_bits(draw: Any, examples: range) -> None:
    settings = DILOCO | {"data.partition": "contiguous"}
    given = parts() | {"data": Noisy(draw, examples), "validation": Noisy(draw, examples)}
    whole = manynode.train(settings, **given)
    draw()
    assert_same_bits(manynode.resume(manynode.train(settings, stop_after=5, **given)), whole)
    assert manynode.train(settings, **given | {"data": blobs()}).summary["train_loss"] != whole.summary["train_loss"]


def test_a_resume_needs_no_initial_weights_but_the_same_model_and_data() -> None:
    def module(dropout: float = 0.5) -> nn.Module:
        return classifier(nn.BatchNorm1d(16), nn.Dropout(dropout))

    whole = manynode.train(DILOCO, **parts(module()))
    manynode.train(DILOCO, out="half", stop_after=5, **parts(module()))
    with pytest.raises(manynode.SettingError, match="another model"):
        manynode.resume("half", **parts(module(0.1)))
    with pytest.raises(manynode.Error, match="data"):
        manynode.resume("half", **parts(module()) | {"data": blobs(seed=2)})
    anew = parts(module())
    nn.init.normal_(anew["model"].module[0].weight)
    with pytest.raises(manynode.Error, match="half"):
        manynode.train(DILOCO, out="half", **anew)
    assert_same_bits(manynode.resume("half", **anew), whole)


def test_a_comparison_refuses_the_results_of_other_code() -> None:
    def compare(source: str, loss: Any = cross_entropy) -> manynode.Study:
        """As a notebook's cell that is edited and run again."""
        cell: dict[str, Any] = {"__name__": "cell", "torch": torch}
        exec(f"class Layer(torch.nn.Module):\n    def forward(self, x):\n        return {source}", cell)  # noqa: S102
        return manynode.compare(SETTINGS, strategies="ddp", out="study", **parts(classifier(cell["Layer"]()), loss))

    assert compare("x.relu()")[0]["val_loss"] == compare("x.relu()")[0]["val_loss"]
    with pytest.raises(manynode.Error, match="code"):
        compare("x.tanh()")
    with pytest.raises(manynode.Error, match="code"):
        compare("x.relu()", lambda module, batch: 2 * cross_entropy(module, batch))


def test_dropout_differs_by_node_step_and_seed_and_spares_the_users_generator() -> None:
    draws = set()

    def loss(module: nn.Module, batch: Any) -> torch.Tensor:
        if module.training and len(batch[0]) == 8:
            draws.add(torch.rand((), dtype=torch.float64).item())
        return cross_entropy(module, batch)

    given = parts(loss=loss)
    before = torch.get_rng_state(), torch.get_num_threads()
    for seed in (0, 1, 0):
        manynode.train(DILOCO, seed=seed, **given)
    assert len(draws) == 2 * 4 * 12
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


def test_an_exception_has_its_traceback_and_leaves_a_checkpoint() -> None:
    calls = []

    def fragile_loss(module: nn.Module, batch: Any) -> torch.Tensor:
        calls.append(None)
        if len(calls) > 36:
            raise KeyError("no such column")
        return cross_entropy(module, batch)

    settings = DILOCO | {"checkpoint.every": 4}
    with pytest.raises(KeyError, match="no such column") as caught:
        manynode.train(settings, out="broken", **parts(loss=fragile_loss))
    assert traceback.extract_tb(caught.tb)[-1].name == "fragile_loss"
    steps: list[float] = []
    resumed = manynode.resume("broken", callback=lambda row: steps.append(row["step"]), **parts())
    assert steps[0] == 9
    assert_same_bits(resumed, manynode.train(settings, **parts()))


def test_an_exception_in_the_validation_comes_back() -> None:
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        manynode.train(DILOCO, **parts() | {"validation": [(torch.zeros(5), 0)]})


def test_classes_and_clients_deal_out_the_data() -> None:
    batches = []

    def loss(module: nn.Module, batch: Any) -> torch.Tensor:
        batches.append(batch[1].tolist())
        return cross_entropy(module, batch)

    given = parts(loss=loss) | {"validation": None}
    manynode.train(DILOCO | {"nodes": 2, "data.partition": "dirichlet", "data.alpha": 1e-3}, **given)
    assert numpy.mean([len(set(batch)) for batch in batches]) < 1.8

    batches.clear()
    given["data"].clients = [f"hospital {int(target)}" for target in given["data"].tensors[1]]
    run = manynode.train({"device": "cpu", "steps": 4, "data.partition": "clients", "data.batch_size": 8}, **given)
    assert run.summary["nodes"] == 3
    assert {len(set(batch)) for batch in batches[1:]} == {1}


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_half_precision_is_autocast(precision: str) -> None:
    types = set()

    def loss(module: nn.Module, batch: Any) -> torch.Tensor:
        types.add(module(batch[0]).dtype)
        return cross_entropy(module, batch)

    settings = DILOCO | {"optimizer.kind": "sgd"}
    half = manynode.train(settings | {"precision": precision}, **parts(loss=loss))
    assert types == {torch.float32, {"bf16": torch.bfloat16, "f16": torch.float16}[precision]}
    assert half.summary["val_loss"] == pytest.approx(manynode.train(settings, **parts()).summary["val_loss"], rel=0.03)


def test_a_gpu_without_cuda_gives_the_same_run() -> None:
    if not any(device["name"].startswith("wgpu") for device in manynode.devices()):
        pytest.skip("there is no adapter")
    given = parts(classifier(nn.BatchNorm1d(16, affine=False)))
    settings = DILOCO | {"optimizer.kind": "sgd", "steps": 5}
    assert manynode.train(settings | {"device": None}, **given).settings["device"] in ("cpu", "cuda")
    on_gpu = manynode.train(settings, device="wgpu", **given).weights()
    for name, on_cpu in manynode.train(settings, **given).weights().items():
        numpy.testing.assert_allclose(on_gpu[name], on_cpu, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": None}, TypeError, "needs `data`"),
        ({"model": None}, TypeError, "needs a model from Python"),
        ({"model": classifier()}, TypeError, r"TorchModel\(module, loss\)"),
        ({"data": torch.utils.data.DataLoader(blobs())}, TypeError, "DataLoader's `dataset`"),
        ({"data": iter(blobs())}, TypeError, "must have a length"),
        ({"data": blobs().tensors}, TypeError, "zip"),
        ({"validation": []}, ValueError, "validation has no examples"),
        (parts(loss=lambda module, batch: 1.0), TypeError, "must return a tensor"),
        (parts(loss=lambda module, batch: module(batch[0])), ValueError, "must return a scalar"),
        (parts(loss=lambda _, batch: cross_entropy(classifier(), batch)), ValueError, "does not depend"),
        (parts(loss=lambda it, batch: cross_entropy(it, batch) * torch.nan), manynode.DivergedError, "node 0"),
        (parts(nn.LazyLinear(3)), ValueError, "lazy"),
        (parts(classifier().requires_grad_(False)), ValueError, "no parameters"),
        (parts(statistics=["missing"]), ValueError, "`missing`"),
        (parts(correct=cross_entropy), TypeError, "booleans"),
    ],
)
def test_a_mistake_is_named(change: dict[str, Any], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        manynode.train(DILOCO, **parts() | change)
