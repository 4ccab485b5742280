"""Shares out what all passes of a process have in common: the cores, and the global random generators.

A pass that draws from a generator repeats only if it has seeded it, and no other pass runs meanwhile.
"""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy


class _Cores:
    def __init__(self) -> None:
        self.free = Fraction(1)
        self.changed = threading.Condition()
        self.queue = threading.Lock()
        """Held by whoever is next, so that small shares do not overtake a large one forever."""


_cores = _Cores()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cores.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def one_of(lanes: int) -> Iterator[None]:
    """Waits for the share of the cores that each of so many passes has."""
    share = Fraction(1, lanes)
    with _cores.queue, _cores.changed:
        _cores.changed.wait_for(lambda: _cores.free >= share)
        _cores.free -= share
    try:
        yield
    finally:
        with _cores.changed:
            _cores.free += share
            _cores.changed.notify()


def alone() -> contextlib.AbstractContextManager[None]:
    """Waits until no other pass runs."""
    return one_of(1)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators of Python, NumPy and PyTorch, and afterwards leaves them as they were."""
    generators = _torch_generators()
    of_python = random.getstate()
    of_numpy = numpy.random.get_state()
    of_torch = [generator.get_state() for generator in generators]
    # All three are the Mersenne Twister, and must not give each other's numbers.
    random.seed(f"python {seed}")
    numpy.random.seed(divmod(seed, 2**32))
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
        for generator, state in zip(generators, of_torch, strict=True):
            generator.set_state(state)


def generator_states() -> object:
    """A value that changes whenever something draws from one of them."""
    _, words, *position = numpy.random.get_state()
    of_torch = [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
    return random.getstate(), numpy.asarray(words).tobytes(), position, of_torch


def _torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [] if torch is None else [torch.default_generator, *torch.cuda.default_generators]
