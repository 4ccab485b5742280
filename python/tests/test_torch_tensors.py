"""What becomes of each of a module's tensors."""

import copy
import gc
from typing import Any

import manynode
import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import DILOCO, SETTINGS, assert_same_bits, blobs, classifier, cross_entropy, parts

IN_ORDER = {"data.partition": "contiguous", "data.shuffle": False, "optimizer.kind": "sgd"}


class Assorted(nn.Module):
    """It has a tied matrix, a frozen layer, a scalar, an unused parameter, a mask, and a running mean."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(3, 6, sparse=True)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.head = nn.Linear(6, 3, bias=False)
        self.head.weight = self.table.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Parameter(torch.ones(2))
        self.mask = nn.Buffer(torch.tensor([0.0, 0.0, -torch.inf]))
        self.level = nn.Buffer(torch.zeros(6))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.level = 0.9 * self.level + 0.1 * inputs.mean(0)
        hidden = self.norm(self.frozen(inputs - self.level)) + self.table(inputs[:, :3].argmax(1))
        logits: torch.Tensor = self.head(hidden) * self.temperature
        return logits + (logits + self.mask).softmax(1)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(2, 4, batch_first=True)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))

    def forward(self, inputs: torch.Tensor) -> Any:
        return checkpoint(torch.tanh, self.head(self.lstm(inputs.view(-1, 3, 2))[0][:, -1]), use_reentrant=True)


class InDouble(nn.Linear):
    def __init__(self) -> None:
        super().__init__(6, 3, dtype=torch.float64)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(inputs.double())


def train_by_hand(module: nn.Module, examples: range) -> dict[str, torch.Tensor]:
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD([it for it in module.parameters() if it.requires_grad], lr=0.02)
    for start in examples[::8]:
        optimizer.zero_grad()
        cross_entropy(module, blobs()[start : start + 8]).backward()
        optimizer.step()
    return module.state_dict()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", [Assorted, Recurrent, InDouble])
def test_a_round_of_fedavg_is_the_mean_of_plain_loops(kind: type[nn.Module]) -> None:
    module = kind()
    loops = [train_by_hand(module, range(start, start + 40)) for start in (0, 128)]
    given = parts(module)
    settings = SETTINGS | IN_ORDER | {"nodes": 2, "steps": 5, "strategy": {"kind": "fedavg", "sync_every": 5}}
    run = manynode.train(settings, **given)
    for name, trained in given["model"].load(run).state_dict().items():
        torch.testing.assert_close(
            trained, ((loops[0][name] + loops[1][name]) / 2).to(trained.dtype), atol=1e-6, rtol=0
        )


def test_a_tied_tensor_counts_once_and_a_frozen_one_is_never_sent() -> None:
    run = manynode.train(DILOCO, **parts(Assorted()))
    assert run.summary["params"] == 3 * 6 + 2 * 6 + 1 + 2
    assert run.weights().keys() == Assorted().state_dict().keys() - {"head.weight"}
    wider = Assorted()
    wider.spare = nn.Linear(50, 50).requires_grad_(False)
    wider.table_of_sines = nn.Buffer(torch.arange(99.0).sin())
    assert manynode.train(DILOCO, **parts(wider)).summary["bytes_sent"] == run.summary["bytes_sent"]


def test_the_module_is_left_as_it_was_given() -> None:
    module = Assorted().eval()
    before = copy.deepcopy(module.state_dict())
    addresses = [it.data_ptr() for it in module.parameters()]
    run = manynode.train(DILOCO, **parts(module))
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert [it.data_ptr() for it in module.parameters()] == addresses
    assert not module.training and all(it.grad is None for it in module.parameters())
    assert run.weights()["norm.num_batches_tracked"] == 12


def test_a_loss_may_not_reach_for_the_original_module() -> None:
    module = classifier()
    with pytest.raises(ValueError, match="depends on `2.weight` of the original module"):
        manynode.train(DILOCO, **parts(module, lambda it, batch: cross_entropy(it, batch) + module[2].weight.norm()))
    assert module[2].weight.grad is None


def test_a_hook_on_a_gradient_is_kept() -> None:
    module = classifier()
    module[0].weight.register_hook(torch.zeros_like)
    weights = manynode.train(DILOCO | IN_ORDER, **parts(module)).weights()
    assert numpy.array_equal(weights["0.weight"], module[0].weight.detach())
    assert not numpy.array_equal(weights["2.weight"], module[2].weight.detach())


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda module: torch.compile(module, backend="eager")])
def test_a_compiled_module_trains_as_the_plain_one(wrap: Any) -> None:
    plain = manynode.train(DILOCO | IN_ORDER, **parts(classifier(nn.BatchNorm1d(16))))
    compiled = manynode.train(DILOCO | IN_ORDER, **parts(wrap(classifier(nn.BatchNorm1d(16)))))
    torch.testing.assert_close(compiled.weights(), plain.weights())


class Centring(nn.Module):
    """Neither of its buffers is in its `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(16), persistent=False)
        self.cache = nn.Buffer(torch.ones(1, 1), persistent=False)
        self.cached_rows = 1

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.mean.lerp_(inputs.detach().mean(0), 0.5)
        if len(inputs) > self.cached_rows:
            self.cached_rows = len(inputs)
            self.cache = torch.ones(len(inputs), 1)
        return (inputs - self.mean) * self.cache[: len(inputs)]


@pytest.mark.filterwarnings("error::manynode.ResultWarning")
def test_each_node_keeps_a_changing_buffer_that_is_not_persistent_but_no_cache() -> None:
    given = parts(classifier(Centring()))
    whole = manynode.train(DILOCO, **given)
    assert_same_bits(manynode.resume(manynode.train(DILOCO, stop_after=5, **given)), whole)
    assert "1.cache" not in whole.weights()
    assert given["model"].load(whole)[1].mean.any()


def test_a_counter_that_is_no_buffer_is_warned_of() -> None:
    def counting(module: Any, batch: Any) -> torch.Tensor:
        module[0].calls = getattr(module[0], "calls", 0) + 1
        return cross_entropy(module, batch)

    with pytest.warns(manynode.ResultWarning, match="`0.calls`.*make it a buffer"):
        manynode.train(DILOCO, **parts(loss=counting))


def test_loading_does_not_round_a_frozen_tensor() -> None:
    module = InDouble()
    module.bias.requires_grad_(False).fill_(0.1)
    given = parts(module)
    given["model"].load(manynode.train(DILOCO, **given))
    assert module.bias.tolist() == [0.1] * 3


def test_a_layer_that_was_put_in_evaluation_mode_stays_there() -> None:
    run = manynode.train(DILOCO, **parts(classifier(nn.BatchNorm1d(16).eval())))
    assert not run.weights()["1.running_mean"].any()


def test_initial_weights_from_a_file_replace_the_frozen_ones_too() -> None:
    first = manynode.train(DILOCO, **parts(Assorted()))
    other = Assorted()
    nn.init.zeros_(other.frozen.weight)
    second = manynode.train(DILOCO | {"model.init": first.folder}, **parts(other))
    assert second.metrics["val_loss"].iloc[0] == pytest.approx(first.summary["val_loss"], abs=1e-6)


def test_weights_that_do_not_fit_change_nothing() -> None:
    model = parts()["model"]
    with pytest.raises(ValueError, match=r"`2.bias` is missing(.|\n)*`0.bias` has the shape \(2,\)"):
        model.load({"0.weight": numpy.zeros((16, 6)), "0.bias": numpy.zeros(2)})
    assert model.module[0].weight.any()


def test_the_parameters_are_the_nodes_rows_themselves() -> None:
    starts = set()

    def loss(module: Any, batch: Any) -> torch.Tensor:
        if len(batch[0]) == 8:
            assert module[2].weight.data_ptr() - module[0].weight.data_ptr() == 4 * 6 * 16
            starts.add(module[0].weight.data_ptr())
        return cross_entropy(module, batch)

    manynode.train(SETTINGS | {"strategy.sync_every": 100}, **parts(loss=loss) | {"validation": None})
    # In all steps they were in the same four places, one after another in one buffer.
    assert len(starts) == 4
    [stride] = set(numpy.diff(sorted(starts)))
    assert stride < 4 * 200


def test_a_view_that_is_kept_goes_on_showing_its_values() -> None:
    kept = []

    def loss(module: Any, batch: Any) -> torch.Tensor:
        kept.append((module[0].weight.detach(), module[0].weight.detach().clone()))
        return cross_entropy(module, batch)

    keeping = manynode.train(DILOCO, **parts(loss=loss))
    gc.collect()
    numpy.testing.assert_equal(keeping.weights(), manynode.train(DILOCO, **parts()).weights())
    assert len(kept) > 48 and all(torch.equal(view, copied) for view, copied in kept)


def test_a_module_may_not_change_what_it_does_not_own() -> None:
    def clamping(module: Any, batch: Any) -> torch.Tensor:
        with torch.no_grad():
            module[0].weight.clamp_(-0.1, 0.1)
        return cross_entropy(module, batch)

    with pytest.raises(RuntimeError, match="changed `0.weight` in place"):
        manynode.train(DILOCO, **parts(loss=clamping))

    def counting(module: Any, batch: Any) -> torch.Tensor:
        if module.training and len(batch[0]) == 8:
            module.count += 1
        return cross_entropy(module, batch)

    module = classifier()
    module.count = nn.Buffer(torch.zeros(()))
    with pytest.raises(RuntimeError, match=r'statistics=\["count"\]'):
        manynode.train(DILOCO, **parts(module, counting))
    assert manynode.train(DILOCO, **parts(module, counting, statistics=["count"])).weights()["count"] == 12
    assert module.count == 0
