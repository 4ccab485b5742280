#!/usr/bin/env python3
"""Checks that DiLoCo in Python, from examples/diloco.py, has the built-in one's losses and bytes on `gpt-tiny`, at 90 %
of its speed or more. It needs the installed package.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import manynode

SYNC_EVERY = 10
# As `manynode bench` has it.
GPT_TINY = {
    "nodes": 4,
    "data": {"kind": "synthetic", "batch_size": 8, "validation": 0},
    "model": {"kind": "gpt", "layers": 2, "width": 64},
    "strategy": {"sync_every": SYNC_EVERY},
    "eval": {"every": 0},
    "log": {"every": SYNC_EVERY},
}
LEAST_SPEED = 0.9


def measure(strategy: Any, steps: int, device: str) -> tuple[float, list[float], int]:
    """Its steps in a second after the first round, its losses, and its bytes."""
    times = []
    losses = []

    def note(row: dict[str, Any]) -> None:
        if "train_loss" in row:
            times.append(time.perf_counter())
            losses.append(row["train_loss"])

    with tempfile.TemporaryDirectory() as out:
        run = manynode.train(
            GPT_TINY, strategy=strategy, steps=steps, device=device, out=out, callback=note, progress=False
        )
    return SYNC_EVERY * (len(times) - 1) / (times[-1] - times[0]), losses, run.summary["bytes_sent"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pairs", type=int, default=7, help="runs of each, which take turns")
    args = parser.parse_args()
    own = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "diloco.py"))["Diloco"]()

    ratios = []
    for _ in range(args.pairs):
        built_in_speed, built_in_losses, built_in_bytes = measure("diloco", args.steps, args.device)
        speed, losses, sent = measure(own, args.steps, args.device)
        gap = max(abs(a - b) for a, b in zip(losses, built_in_losses, strict=True))
        print(f"built in {built_in_speed:.1f} steps/s, in Python {speed:.1f}; the losses differ by {gap:.1e}")
        if gap > 1e-6 or sent != built_in_bytes:
            sys.exit(f"the results differ; it sent {sent} bytes, and the built-in one {built_in_bytes}")
        ratios.append(speed / built_in_speed)
    ratio = statistics.median(ratios)
    print(f"Python has {ratio:.1%} of the speed ({min(ratios):.1%} to {max(ratios):.1%})")
    if ratio < LEAST_SPEED:
        sys.exit(f"that is below {LEAST_SPEED:.0%}")


if __name__ == "__main__":
    main()
