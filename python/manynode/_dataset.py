"""A user's data set, as the engine needs it."""

import numbers
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from ._turns import alone, seeded

# Reading all of a large set would take as long as an epoch.
CHECKED_EXAMPLES = 256


class Examples:
    def __init__(self, dataset: Any, keyword: str) -> None:
        _check(dataset, keyword)
        self._dataset = dataset
        self._count = len(dataset)
        if self._count == 0:
            raise ValueError(f"{keyword} has no examples")
        # A data set may keep a file open, and is not written for threads.
        self._reading = threading.Lock()
        self.clients = self._numbered(getattr(dataset, "clients", None))
        self.checksum = zlib.crc32(repr((self._count, self.clients)).encode())
        spread = numpy.linspace(0, self._count - 1, min(self._count, CHECKED_EXAMPLES), dtype=int).tolist()
        with alone(), seeded(0):
            for index in spread:
                for part in _contents(dataset[index]):
                    self.checksum = zlib.crc32(part, self.checksum)

    def __len__(self) -> int:
        return self._count

    def read(self, examples: Sequence[int]) -> Any:
        """As a `DataLoader` does."""
        with self._reading:
            if read_all := getattr(self._dataset, "__getitems__", None):
                return read_all(list(examples))
            return [self._dataset[index] for index in examples]

    def classes(self) -> list[int] | None:
        """From its `targets` if it has those, and else from each example's last field or `label`."""
        if known := self._numbered(getattr(self._dataset, "targets", None)):
            return known
        labels = []
        with alone(), seeded(0):
            for index in range(self._count):
                label = _label(self._dataset[index])
                if label is None:
                    return None
                labels.append(label)
        return self._numbered(labels)

    def _numbered(self, labels: Any) -> list[int] | None:
        """Each example's place among the labels in their order, if there is an integer or text for each."""
        if not hasattr(labels, "__len__") or len(labels) != self._count:
            return None
        labels = [_as_label(label) for label in (labels.tolist() if hasattr(labels, "tolist") else labels)]
        if None in labels:
            return None
        return [int(place) for place in numpy.unique(labels, return_inverse=True)[1]]


def _check(dataset: Any, keyword: str) -> None:
    of_torch = sys.modules.get("torch.utils.data")
    if of_torch is not None and isinstance(dataset, of_torch.DataLoader):
        raise TypeError(f"{keyword} must be a DataLoader's `dataset`, since each node draws its own batches")
    is_stream = of_torch is not None and isinstance(dataset, of_torch.IterableDataset)
    is_numbered = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_stream or not is_numbered or isinstance(dataset, str | bytes | dict):
        kind = type(dataset).__name__
        raise TypeError(f"{keyword} must have a length and examples by their number, which this {kind} has not")
    if isinstance(dataset, tuple) and len(dataset) == 2 and all(hasattr(part, "shape") for part in dataset):
        raise TypeError(f"{keyword} must be a sequence of examples; make one with list(zip(inputs, targets))")


def _label(example: object) -> int | str | None:
    if isinstance(example, Mapping):
        return _as_label(example.get("label", example.get("labels")))
    return _as_label(example[-1]) if isinstance(example, tuple | list) and example else None


def _as_label(value: Any) -> int | str | None:
    if getattr(value, "shape", None) in [(), (1,)]:
        value = value.item()
    return value if isinstance(value, int | str) else None


def _contents(example: Any) -> Iterator[bytes]:
    """The bytes of all in an example whose value can be seen."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(example, torch.Tensor):
        yield example.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(example, str | bytes | numbers.Number):
        yield str(example).encode()
    elif isinstance(example, Mapping):
        for item in example.items():
            yield from _contents(item)
    elif isinstance(example, Sequence):
        for item in example:
            yield from _contents(item)
    elif hasattr(example, "__array__") or hasattr(example, "__array_interface__"):
        array = numpy.asarray(example)
        yield from _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif hasattr(example, "__dataclass_fields__"):
        yield from _contents([getattr(example, field) for field in example.__dataclass_fields__])
