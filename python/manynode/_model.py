"""The protocol of a model that is written in Python."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from ._dataset import Examples
    from ._passes import Recipe


class Dataset(Protocol):
    """Numbered examples, such as a list or a `torch.utils.data.Dataset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Model(abc.ABC):
    """A function from weights and a batch to a loss and a gradient, in JAX, NumPy or anything else.

    It computes one node at a time, and keeps nothing between calls. The fields of a dataclass are its settings,
    which a resume compares.
    """

    tokens_per_example: int | None = None
    """For a language model, the tokens that it predicts in each example."""
    flops_per_example: float | None = None
    """The operations of one example, forward and backward. With them, accelerators give the time of a step."""

    @abc.abstractmethod
    def initial_weights(self, seed: int) -> Mapping[str, ArrayLike]:
        """The tensors that are trained, by name and from the first layer to the last. `seed` is the run's."""

    @abc.abstractmethod
    def loss_and_gradient(
        self, weights: Mapping[str, NDArray[Any]], batch: Any, seed: int
    ) -> tuple[SupportsFloat, Mapping[str, ArrayLike]]:
        """The mean loss over `batch`, and its gradient for each of the weights.

        Args:
            weights: Read-only views of one node's weights, in `float32`.
            batch: What `collate` has made.
            seed: Below 2**32, and another for each node, step and micro-batch.
        """

    def loss(self, weights: Mapping[str, NDArray[Any]], batch: Any) -> SupportsFloat:
        """The mean loss over a validation batch. Override it to turn off dropout, or to spare the gradient."""
        return self.loss_and_gradient(weights, batch, 0)[0]

    def correct(self, weights: Mapping[str, NDArray[Any]], batch: Any) -> ArrayLike | None:
        """For a classifier, whether each of its guesses on a validation batch is right."""
        return None

    def collate(self, examples: Sequence[Any]) -> Any:
        """Makes a batch. By default, arrays and numbers are stacked by NumPy, also inside tuples and dicts."""
        import numpy

        first = examples[0]
        if isinstance(first, Mapping):
            return {key: Model.collate(self, [example[key] for example in examples]) for key in first}
        if isinstance(first, tuple):
            return tuple(Model.collate(self, field) for field in zip(*examples, strict=True))
        return numpy.stack(examples)

    def _takes_cuda(self) -> bool:
        return False

    def _recipe(self, data: Examples) -> Recipe:
        from ._plain_passes import PlainRecipe

        return PlainRecipe(self)
