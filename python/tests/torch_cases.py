"""A small classifier and its data, for the tests of `TorchModel`."""

from typing import Any

import manynode
import numpy
import torch
from torch import nn
from torch.utils.data import TensorDataset

SETTINGS = {"device": "cpu", "nodes": 4, "steps": 12, "data.batch_size": 8, "optimizer.lr": 0.02, "log.every": 1}
DILOCO = SETTINGS | {"strategy.sync_every": 4}


def blobs(count: int = 256, seed: int = 0) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(3, (count,), generator=generator)
    return TensorDataset(3 * torch.eye(3, 6)[classes] + torch.randn(count, 6, generator=generator), classes)


def classifier(*middle: nn.Module) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def cross_entropy(module: nn.Module, batch: Any) -> torch.Tensor:
    inputs, targets = batch
    return nn.functional.cross_entropy(module(inputs), targets)


def parts(module: nn.Module | None = None, loss: Any = cross_entropy, **options: Any) -> dict[str, Any]:
    model = manynode.TorchModel(classifier() if module is None else module, loss, **options)
    return {"model": model, "data": blobs(), "validation": blobs(40, seed=1)}


def assert_same_bits(first: manynode.Run, second: manynode.Run) -> None:
    numpy.testing.assert_equal(first.weights(), second.weights())
    for column in ["train_loss", "val_loss"]:
        numpy.testing.assert_array_equal(first.metrics[column].iloc[-1], second.metrics[column].iloc[-1])
