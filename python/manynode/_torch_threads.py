"""The threads on which PyTorch computes.

Each thread that calls PyTorch gets a team of helpers, which spin while they wait. So the engine's many threads
hand their passes to a few of these, whose teams together are as large as the user has set.
"""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def workers(lanes: int, threads: int) -> ThreadPoolExecutor:
    """`lanes` workers, which share so many of PyTorch's threads."""
    return ThreadPoolExecutor(lanes, "manynode-torch", _size_team, (threads // lanes, threads))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.cache_clear)


def _size_team(own: int, usual: int) -> None:
    if torch.get_num_threads() != own:
        torch.set_num_threads(own)
        # That has also set the size for all threads to come.
        reset = threading.Thread(target=torch.set_num_threads, args=(usual,))
        reset.start()
        reset.join()
