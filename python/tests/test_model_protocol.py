"""Models that give a loss and a gradient without `TorchModel`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import manynode
import numpy
import pytest
from numpy.testing import assert_allclose
from torch_cases import DILOCO, assert_same_bits, blobs, parts

DATA = [(inputs.numpy(), int(target)) for inputs, target in blobs()]
VALIDATION = [(inputs.numpy(), int(target)) for inputs, target in blobs(40, seed=1)]


def logits(weights: Any, inputs: Any) -> Any:
    return jnp.tanh(inputs @ weights["0.weight"].T + weights["0.bias"]) @ weights["2.weight"].T + weights["2.bias"]


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights: Any, batch: Any, noise: float, seed: Any) -> Any:
    inputs, targets = batch
    inputs += noise * jax.random.normal(jax.random.key(seed), inputs.shape)
    return -jax.nn.log_softmax(logits(weights, inputs))[jnp.arange(len(targets)), targets].mean()


@dataclasses.dataclass
class InJax(manynode.Model):
    noise: float = 0.0

    def initial_weights(self, seed: int) -> Any:
        return parts()["model"].initial_weights(seed)

    def loss_and_gradient(self, weights: Any, batch: Any, seed: int) -> Any:
        return loss_and_gradient(weights, batch, self.noise, numpy.uint32(seed))

    def correct(self, weights: Any, batch: Any) -> Any:
        return logits(weights, batch[0]).argmax(1) == batch[1]


@dataclasses.dataclass
class Changed(InJax):
    """Passes the weights and what comes of them through `change`."""

    change: Any = None

    def loss_and_gradient(self, weights: Any, batch: Any, seed: int) -> Any:
        return self.change(weights, *super().loss_and_gradient(weights, batch, seed))


def test_jax_trains_as_pytorch_does() -> None:
    settings = DILOCO | {"data.micro_batches": 2}
    in_jax = manynode.train(settings, model=InJax(), data=DATA, validation=VALIDATION)
    in_torch = manynode.train(settings, **parts(correct=lambda it, batch: it(batch[0]).argmax(1) == batch[1]))
    for name, values in in_torch.weights().items():
        assert_allclose(in_jax.weights()[name], values, rtol=0, atol=1e-5)
    for figure in ["val_loss", "val_accuracy", "bytes_sent"]:
        assert in_jax.summary[figure] == pytest.approx(in_torch.summary[figure], abs=1e-5)


def test_a_torch_model_keeps_the_protocol() -> None:
    model = parts()["model"]
    weights = {name: 2 * values for name, values in model.initial_weights(0).items()}
    loss, gradient = model.loss_and_gradient(weights, model.collate(DATA[:8]), 0)
    expected_loss, expected = InJax().loss_and_gradient(weights, InJax().collate(DATA[:8]), 0)
    assert loss == pytest.approx(float(expected_loss)) == model.loss(weights, model.collate(DATA[:8]))
    for name in weights:
        assert_allclose(gradient[name], expected[name], atol=1e-6)


def test_a_resume_has_the_same_seeds_and_compares_the_settings() -> None:
    given: dict[str, Any] = {"data": DATA, "validation": VALIDATION}
    half = manynode.train(DILOCO, model=InJax(1.0), stop_after=5, **given)
    with pytest.raises(manynode.SettingError, match="another model"):
        manynode.resume(half, model=InJax(2.0))
    assert_same_bits(manynode.resume(half), manynode.train(DILOCO, model=InJax(1.0), **given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights, loss, gradient: loss, "the loss and a dict"),
        (lambda weights, loss, gradient: (loss, {}), "the weights' names"),
        (lambda weights, loss, gradient: (loss, {name: it.T for name, it in gradient.items()}), "must have the shape"),
        (lambda weights, loss, gradient: (jnp.ones(2), gradient), "one number"),
        (lambda weights, loss, gradient: weights["0.bias"].fill(0), "read-only"),
    ],
)
def test_a_broken_protocol_is_named(change: Any, message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        manynode.train(DILOCO, model=Changed(change=change), data=DATA)
