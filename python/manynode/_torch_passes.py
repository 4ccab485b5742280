"""The passes of one run through a PyTorch module."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from ._passes import Declared, Passes, Role, Scored, Trained, floats
from ._torch_module import moved, not_persistent, replacement_for, tensors_of, to_numpy
from ._torch_replica import Replica
from ._torch_threads import workers
from ._turns import alone, generator_states, one_of, seeded

if TYPE_CHECKING:
    from ._dataset import Examples
    from ._native import View
    from ._torch_model import TorchModel

T = TypeVar("T")
HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
DLPACK_CUDA = 2


class TorchPasses(Passes):
    def __init__(self, model: TorchModel, roles: Mapping[str, Role], threads: int) -> None:
        self._model = model
        self._roles = roles
        self._threads = threads
        self._tensors = tensors_of(model.module)
        own = not_persistent(model.module) | {name for name, role in roles.items() if role != "frozen"}
        self._constants = {name: tensor for name, tensor in self._tensors.items() if name not in own}
        self._idle: dict[bool, list[Replica]] = collections.defaultdict(list)
        self._copying = threading.Lock()
        self._draws: bool | None = None
        """Whether training draws from a global generator, as the first pass has shown."""
        self.tokens_per_example = model.tokens_per_example
        self.flops_per_example = model.flops_per_example
        self.takes_cuda = model._takes_cuda()

    def declare(self) -> list[Declared]:
        parts = self._model.module.modules()
        tables = {id(part.weight) for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag)}
        return [
            Declared(name, floats(to_numpy(self._tensors[name])), role, id(self._tensors[name]) in tables)
            for name, role in self._roles.items()
        ]

    def take_frozen(self, frozen: Mapping[str, View]) -> None:
        for name, view in frozen.items():
            old = self._constants[name]
            self._constants[name] = _like(old, replacement_for(old, from_dlpack(view)).clone())

    def train(
        self,
        *,
        data: Examples,
        examples: Sequence[int],
        weights: Mapping[str, View],
        gradients: Mapping[str, View],
        seed: int,
        scale: float,
        precision: str,
        peers: int,
    ) -> Trained:
        device = _device_of(weights)

        def compute() -> Trained:
            batch = moved(self._model.collate(data.read(examples)), device)
            with self._replica(weights, device, training=True) as replica, _products_in(precision):
                with (
                    torch.autocast(device.type, HALVES[precision]) if precision in HALVES else contextlib.nullcontext()
                ):
                    loss = _checked(self._model.loss_function(replica.module, batch))
                if loss.requires_grad:
                    (loss if scale == 1 else loss * scale).backward()  # type: ignore[no-untyped-call]
                found = {name: it.grad for name, it in replica.parameters.items() if it.grad is not None}
                if not found:
                    raise ValueError("the loss does not depend on the parameters of the module that `loss` is given")
                statistics = {name: floats(to_numpy(it)) for name, it in replica.statistics().items()}
                if not gradients:
                    return Trained(loss.item(), {name: floats(to_numpy(it)) for name, it in found.items()}, statistics)
                for name, gradient in found.items():
                    from_dlpack(gradients[name]).view(gradient.shape).copy_(gradient.to_dense())
                return Trained(loss.item(), {}, statistics)

        def first_pass() -> Trained:
            before = generator_states()
            trained = compute()
            self._draws = generator_states() != before
            return trained

        # A run's first pass is the same after a resume, and so then is the number of threads in each later one.
        if self._draws is None:
            return self._run(first_pass, seed, peers=1)
        return self._run(compute, seed, peers=1 if self._draws else peers)

    def score(self, data: Examples, examples: Sequence[int], weights: Mapping[str, View], peers: int) -> Scored:
        device = _device_of(weights)

        def compute() -> Scored:
            batch = moved(self._model.collate(data.read(examples)), device)
            with self._replica(weights, device, training=False) as replica, torch.no_grad():
                loss = _checked(self._model.loss_function(replica.module, batch)).item()
                if self._model.correct_function is None:
                    return Scored(loss)
                correct = self._model.correct_function(replica.module, batch)
                if not isinstance(correct, Tensor) or correct.dtype != torch.bool:
                    raise TypeError("correct must return a tensor of booleans, with one for each guess")
                return Scored(loss, int(correct.sum()), correct.numel())

        return self._run(compute, examples[0], peers)

    def _run(self, compute: Callable[[], T], seed: int, peers: int) -> T:
        """Runs a pass beside others. If any of them has drawn a random number, it is done again alone."""
        lanes = min(peers, self._threads) if self._model.parallel else 1

        def in_turn() -> T:
            if lanes > 1:
                with one_of(lanes):
                    before = generator_states()
                    result = compute()
                    if generator_states() == before:
                        return result
            with alone(), seeded(seed):
                return compute()

        return workers(lanes, self._threads).submit(in_turn).result()

    @contextlib.contextmanager
    def _replica(self, weights: Mapping[str, View], device: torch.device, *, training: bool) -> Iterator[Replica]:
        with self._copying:
            idle = self._idle[training]
            if not idle:
                self._constants = {name: _on(device, it) for name, it in self._constants.items()}
                idle.append(Replica(self._model.module, self._roles, self._constants, device, training=training))
            replica = idle.pop()
        try:
            with replica.bound(weights):
                yield replica
        finally:
            if device.type == "cuda":
                # The engine's kernels run on another stream.
                torch.cuda.synchronize(device)
        idle.append(replica)


def _device_of(weights: Mapping[str, View]) -> torch.device:
    kind, index = next(iter(weights.values())).__dlpack_device__()
    if kind != DLPACK_CUDA:
        return torch.device("cpu")
    # Only then are the card's generators there to be seeded.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.device("cuda", index)


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor if tensor.device == device else _like(tensor, tensor.to(device))


def _like(constant: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(constant, nn.Parameter) else values


@contextlib.contextmanager
def _products_in(precision: str) -> Iterator[None]:
    """Only CUDA has `tf32`, and there a pass runs alone."""
    if precision != "tf32":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must return a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(f"loss must return a scalar, not a tensor of shape {tuple(loss.shape)}")
    return loss
