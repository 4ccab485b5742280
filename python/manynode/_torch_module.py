"""Copying a PyTorch module, and finding its tensors."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, without empty ones. A tied tensor is there once, under its first name."""
    named: list[tuple[str, Tensor]] = [*module.named_parameters(), *module.named_buffers()]
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named if tensor.numel() > 0}


def not_persistent(module: nn.Module) -> set[str]:
    """The names of the buffers that its `state_dict` leaves out, which are mostly caches."""
    saved = {id(tensor) for tensor in [*module.parameters(), *module.state_dict(keep_vars=True).values()]}
    return {name for name, tensor in tensors_of(module).items() if id(tensor) not in saved}


def copy_of(module: nn.Module, replacements: Mapping[str, Tensor], *, training: bool) -> nn.Module:
    """A deep copy, which has the `replacements` in place of the tensors of those names."""
    tensors = tensors_of(module)
    memo: dict[int, Any] = {id(tensors[name]): tensor for name, tensor in replacements.items()}
    # PyTorch refuses to copy the result of a pass, such as the weight that `weight_norm` has left.
    for part in module.modules():
        kept = [*vars(part).values(), *part.buffers(recurse=False)]
        results = [it for it in kept if isinstance(it, Tensor) and not it.is_leaf and id(it) not in memo]
        memo.update({id(result): result.detach().clone() for result in results})
    try:
        with torch.no_grad():
            twin = copy.deepcopy(module, memo)
    except TypeError as error:
        error.add_note("A run works on copies of the module, so copy.deepcopy must take it.")
        raise
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        _mend_script(twin, module, memo)
    # A copy of a parameter has lost the hooks on its gradient, such as a mask for pruning.
    for name, parameter in tensors_of(twin).items():
        for hook in (tensors[name]._backward_hooks or {}).values():
            parameter.register_hook(hook)  # type: ignore[no-untyped-call]
    # A module that is being trained may have parts in evaluation mode on purpose, such as a frozen BatchNorm.
    return twin if training and twin.training else twin.train(training)


def _mend_script(twin: nn.Module, module: nn.Module, memo: dict[int, Any]) -> None:
    """TorchScript copies by itself, and knows neither the replacements nor what requires a gradient."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        *path, attribute = name.split(".")
        owner = functools.reduce(getattr, path, twin)
        if id(tensor) not in memo:
            memo[id(tensor)] = getattr(owner, attribute).detach().requires_grad_(tensor.requires_grad)
        setattr(owner, attribute, memo[id(tensor)])


def load_into(module: nn.Module, weights: Mapping[str, ArrayLike]) -> None:
    """Changes nothing unless all of the weights fit, and every trainable parameter has one."""
    tensors = tensors_of(module)
    arrays = {name: numpy.array(values, ndmin=1) for name, values in weights.items()}
    problems = [f"`{name}` is missing" for name, it in tensors.items() if it.requires_grad and name not in arrays]
    for name, array in arrays.items():
        if name not in tensors:
            problems.append(f"`{name}` is not in the module")
        elif array.shape != (needed := tuple(tensors[name].shape) or (1,)):
            problems.append(f"`{name}` has the shape {array.shape}, and the module needs {needed}")
    if problems:
        raise ValueError("\n  ".join(["the weights do not fit the module:", *problems]))
    with torch.no_grad():
        for name, array in arrays.items():
            tensors[name].copy_(replacement_for(tensors[name], torch.from_numpy(array)))


def replacement_for(tensor: Tensor, values: Tensor) -> Tensor:
    """The tensor itself if the values only round it, as a run's file does with a frozen one in `float64`."""
    is_rounding = torch.equal(tensor.detach().to(values).flatten(), values.flatten())
    return tensor if is_rounding and values.is_floating_point() else in_form_of(tensor, values)


def in_form_of(like: Tensor, values: Tensor) -> Tensor:
    """The values in that tensor's shape and type, without a copy if they have the type."""
    if values.is_floating_point() and not like.is_floating_point():
        values = values.round()
    return values.view(like.shape).to(like.dtype)


def to_numpy(tensor: Tensor) -> NDArray[numpy.float32]:
    """Without a copy, if it is dense, on the CPU and in `float32`."""
    return tensor.detach().to_dense().to("cpu", torch.float32).contiguous().numpy()


def moved(batch: Any, device: torch.device) -> Any:
    """The batch with all on `device` that can go there."""
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)
