"""A copy of a PyTorch module whose parameters are pointed at one node's weights after another."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from ._native import View
from ._passes import Role
from ._torch_module import copy_of, in_form_of, tensors_of


class Replica:
    def __init__(
        self,
        module: nn.Module,
        roles: Mapping[str, Role],
        constants: Mapping[str, Tensor],
        device: torch.device,
        *,
        training: bool,
    ) -> None:
        """All replicas share the `constants`, which are on `device`."""
        tensors = tensors_of(module)
        trained = {name: tensors[name] for name, role in roles.items() if role == "trained"}
        self._blanks = {name: it.new_zeros((), device=device).expand(it.shape) for name, it in trained.items()}
        stand_ins = {name: nn.Parameter(blank) for name, blank in self._blanks.items()}
        for name, stand_in in stand_ins.items():
            vars(stand_in).update(vars(trained[name]))
        self.module = copy_of(module, {**constants, **stand_ins}, training=training).to(device)

        # A module may replace a buffer, so each is looked up in its place.
        names = {id(tensor): name for name, tensor in tensors_of(self.module).items()}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for part in self.module.modules():
            for attribute, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                if id(tensor) in names:
                    self._places.setdefault(names[id(tensor)], (part, attribute))
        self.parameters = {name: self._tensor(name) for name in trained}
        self._statistics = [name for name, role in roles.items() if role == "statistic"]
        self._constants = {name: (self._tensor(name), self._tensor(name)._version) for name in constants}

    @contextlib.contextmanager
    def bound(self, weights: Mapping[str, View]) -> Iterator[None]:
        """Gives the module these weights, and copies of these statistics."""
        try:
            marks = {}
            for name, parameter in self.parameters.items():
                parameter.data = in_form_of(parameter, from_dlpack(weights[name]))
                marks[name] = (parameter._version, parameter.data_ptr())
            for name in self._statistics:
                statistic = self._tensor(name)
                statistic.data = in_form_of(statistic, from_dlpack(weights[name])).clone()
            yield
            self._check_unchanged(marks)
        finally:
            # A view that lived on would make the engine copy all nodes' weights before its next step.
            for name, parameter in self.parameters.items():
                parameter.grad = None
                parameter.data = self._blanks[name]

    def statistics(self) -> dict[str, Tensor]:
        for name in self._statistics:
            if self._tensor(name).grad_fn is not None:
                # It would tie this pass's graph to the next node's.
                setattr(*self._places[name], self._tensor(name).detach())
        return {name: self._tensor(name) for name in self._statistics}

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = getattr(*self._places[name])
        return tensor

    def _check_unchanged(self, marks: Mapping[str, tuple[int, int]]) -> None:
        for name, parameter in self.parameters.items():
            version, address = marks[name]
            # cuDNN moves an RNN's weights to other memory, which does no harm.
            if parameter._version != version and parameter.data_ptr() == address:
                raise RuntimeError(f"the module changed `{name}` in place, which only the optimizer may do")
        for name, (constant, version) in self._constants.items():
            if self._tensor(name) is not constant or constant._version != version:
                advice = f'give each node its own with TorchModel(..., statistics=["{name}"])'
                raise RuntimeError(f"the module changed `{name}`, which all nodes share; {advice}")
