"""A PyTorch module as a `Model`. PyTorch is imported only once one is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from ._model import Model
from ._results import weights_in

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike, NDArray

    from ._dataset import Examples
    from ._passes import Recipe


@final
class TorchModel(Model):
    """Any `torch.nn.Module`. A run starts from the weights that it has then, and works on copies of it.

    Args:
        module: What is trained. Parameters without `requires_grad` are frozen.
        loss: `loss(module, batch)` gives the mean loss, as a scalar. It must use the module that it is given.
        collate: Makes a batch from a list of examples; by default, as a `DataLoader` does.
        correct: `correct(module, batch)` says whether each guess is right, and adds accuracy to the evaluations.
        tokens_per_example: For a language model, the tokens that it predicts in each example.
        flops_per_example: The operations of one example, forward and backward; by default, as PyTorch counts them.
        statistics: The names of buffers that training changes, where its first pass does not show that.
        parallel: Whether nodes may run side by side on the CPU, each on a thread and with its own activations.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: Callable[[Any, Any], torch.Tensor],
        *,
        collate: Callable[[Any], Any] | None = None,
        correct: Callable[[Any, Any], torch.Tensor] | None = None,
        tokens_per_example: int | None = None,
        flops_per_example: float | None = None,
        statistics: Collection[str] = (),
        parallel: bool = True,
    ) -> None:
        import torch

        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not callable(loss) or isinstance(loss, torch.nn.modules.loss._Loss):
            example = "lambda module, batch: F.cross_entropy(module(batch[0]), batch[1])"
            raise TypeError(f"loss must be a function of the module and a batch, such as {example}")
        self.module = module
        self.loss_function = loss
        self.collate_function: Callable[[Any], Any] = collate or torch.utils.data.default_collate
        self.correct_function = correct
        self.tokens_per_example = tokens_per_example
        self.flops_per_example = flops_per_example
        self.statistics = statistics
        self.parallel = parallel

    def load(self, run: str | os.PathLike[str] | Mapping[str, ArrayLike]) -> torch.nn.Module:
        """Puts a run's weights, or those of a file or dict, into the module, and returns that."""
        from ._torch_module import load_into

        load_into(self.module, run if isinstance(run, Mapping) else weights_in(Path(run)))
        return self.module

    def initial_weights(self, seed: int) -> Mapping[str, ArrayLike]:
        """The module's trainable parameters, whatever the seed."""
        from ._torch_module import tensors_of, to_numpy

        return {name: to_numpy(it).copy() for name, it in tensors_of(self.module).items() if it.requires_grad}

    def loss_and_gradient(
        self, weights: Mapping[str, NDArray[Any]], batch: Any, seed: int
    ) -> tuple[float, Mapping[str, ArrayLike]]:
        """One pass outside a run, on a copy of the module."""
        from ._torch_module import tensors_of, to_numpy
        from ._turns import seeded

        module = self._with(weights, training=True)
        with seeded(seed):
            loss = self.loss_function(module, batch)
            loss.backward()  # type: ignore[no-untyped-call]
        trained = {name: it for name, it in tensors_of(module).items() if it.requires_grad}
        return loss.item(), {name: to_numpy(it * 0 if it.grad is None else it.grad) for name, it in trained.items()}

    def loss(self, weights: Mapping[str, NDArray[Any]], batch: Any) -> float:
        """The same in evaluation mode."""
        return self.loss_function(self._with(weights, training=False), batch).item()

    def correct(self, weights: Mapping[str, NDArray[Any]], batch: Any) -> ArrayLike | None:
        """As the argument `correct` says."""
        if self.correct_function is None:
            return None
        return self.correct_function(self._with(weights, training=False), batch).cpu().numpy()

    def collate(self, examples: Sequence[Any]) -> Any:
        """As the argument `collate` says."""
        return self.collate_function(examples)

    def _with(self, weights: Mapping[str, ArrayLike], *, training: bool) -> torch.nn.Module:
        from ._torch_module import copy_of, load_into

        module = copy_of(self.module, {}, training=training)
        load_into(module, weights)
        return module

    def _takes_cuda(self) -> bool:
        import torch

        return torch.cuda.is_available() and torch.version.cuda is not None

    def _recipe(self, data: Examples) -> Recipe:
        from ._torch_recipe import TorchRecipe

        return TorchRecipe(self, data)
