"""Finds out what training does with each of a PyTorch module's tensors."""

from __future__ import annotations

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ._errors import ResultWarning
from ._model_code import name_with_code
from ._passes import Passes, Role, checksum
from ._torch_module import copy_of, moved, not_persistent, tensors_of
from ._torch_passes import TorchPasses
from ._turns import alone, seeded

if TYPE_CHECKING:
    from ._dataset import Examples
    from ._torch_model import TorchModel

# BatchNorm needs more than one.
TRIAL_EXAMPLES = 2


class TorchRecipe:
    def __init__(self, model: TorchModel, data: Examples) -> None:
        _check(model)
        self._model = copy.copy(model)
        self._model.module = copy_of(model.module, {}, training=True)
        self._threads = torch.get_num_threads()
        changed = {*model.statistics, *self._try_a_pass(data, given=model.module)}
        caches = not_persistent(self._model.module) - changed
        tensors = {name: it for name, it in tensors_of(self._model.module).items() if name not in caches}

        self._roles: dict[str, Role] = {}
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                self._roles[name] = "trained"
            elif name in changed:
                self._roles[name] = "statistic"
            elif tensor.is_floating_point():
                self._roles[name] = "frozen"

        moving = [name for name, role in self._roles.items() if role != "frozen"]
        layers = re.sub(r"0x[0-9a-f]+", "", repr(getattr(model.module, "_orig_mod", model.module)))
        shapes = [f"{name} {tuple(it.shape)} {self._roles.get(name)}" for name, it in tensors.items()]
        functions = [model.loss_function, model.collate_function, model.correct_function]
        self.name = name_with_code(model.module, [*self._model.module.modules(), *functions])
        self.structure = checksum([layers, *shapes, *_bytes(it for name, it in tensors.items() if name not in moving)])
        self.initial_weights = checksum(_bytes(tensors[name] for name in moving))

    def start(self, seed: int) -> Passes:
        return TorchPasses(self._model, self._roles, self._threads)

    def _try_a_pass(self, data: Examples, given: nn.Module) -> set[str]:
        """Counts its operations, and gives the names of the tensors that it changes."""
        model = self._model
        before = tensors_of(model.module)
        module = copy_of(model.module, {}, training=True)
        module = getattr(module, "_orig_mod", module)
        examples = [index % len(data) for index in range(TRIAL_EXAMPLES)]
        counter = _flop_counter()
        counts = model.flops_per_example is None
        strays = []
        counters = []
        # The model may need a batch of another size. If it is broken, the run's first pass will say so.
        with alone(), seeded(0), torch.enable_grad(), contextlib.suppress(Exception):
            batch = moved(model.collate(data.read(examples)), next(iter(before.values())).device)
            numbers = _numbers_on(module)
            with counter if counts else contextlib.nullcontext():
                loss = model.loss_function(module, batch)
                leaves = _leaves(loss)
                strays = [name for name, parameter in given.named_parameters() if id(parameter) in leaves]
                if counts and not strays:
                    loss.backward()  # type: ignore[no-untyped-call]
                    model.flops_per_example = counter.get_total_flops() / len(examples) or None
            # A cache changes too, but only in the first of two equal passes.
            if (later := _numbers_on(module)) != numbers and not strays:
                model.loss_function(module, batch)
                counters = [name for name, number in _numbers_on(module).items() if number != later.get(name)]
        if counters:
            problem = f"each pass changes the module's `{counters[0]}`, which no node, evaluation or checkpoint keeps"
            warnings.warn(f"{problem}; if the loss depends on it, make it a buffer", ResultWarning, stacklevel=1)
        if strays:
            advice = "`loss`, and any hook, must use the module that it is given, which has a node's weights"
            raise ValueError(f"the loss depends on `{strays[0]}` of the original module; {advice}")

        after = tensors_of(module)
        norms = [part for part in module.modules() if part.training and getattr(part, "track_running_stats", False)]
        of_norms = {id(buffer) for norm in norms for buffer in norm.buffers()}
        changed = {name for name, it in after.items() if id(it) in of_norms or not _are_equal(it, before.get(name))}
        resized = {name for name in changed if name not in before or before[name].shape != after[name].shape}
        return changed - (resized & not_persistent(module))


def _check(model: TorchModel) -> None:
    module = model.module
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise ValueError("the module has lazy parameters; run it on one batch first")
    tensors = tensors_of(module)
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"`{name}` is on the meta device, and has no values")
        if tensor.requires_grad and tensor.is_complex():
            raise TypeError(f"`{name}` is complex; keep it as real numbers, and use torch.view_as_complex")
    if not any(tensor.requires_grad for tensor in tensors.values()):
        raise ValueError("the module has no parameters that require a gradient")
    for name in model.statistics:
        if name not in tensors or tensors[name].requires_grad:
            raise ValueError(f"statistics names `{name}`, which is no buffer or frozen parameter")


def _numbers_on(module: nn.Module) -> dict[str, float]:
    """The plain attributes of all its parts that are numbers."""
    attributes = [(path, *attribute) for path, part in module.named_modules() for attribute in vars(part).items()]
    return {f"{path}.{name}".lstrip("."): it for path, name, it in attributes if isinstance(it, int | float)}


def _flop_counter() -> FlopCounterMode:
    """PyTorch has no formula for its fused attention on the CPU. These are given the operands' shapes."""

    def forward(query: torch.Size, key: torch.Size, *_: object, **__: object) -> int:
        return 4 * math.prod(query) * key[-2]

    def backward(gradient: torch.Size, query: torch.Size, key: torch.Size, *_: object, **__: object) -> int:
        return 2 * forward(query, key)

    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: forward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _leaves(loss: Tensor) -> set[int]:
    """The ids of the tensors that a backward pass would give a gradient."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _are_equal(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and torch.equal(first.to_dense(), second.to_dense())


def _bytes(tensors: Iterator[Tensor]) -> Iterator[NDArray[Any]]:
    for tensor in tensors:
        yield tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
