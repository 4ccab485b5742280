#!/usr/bin/env python3
"""Sets `manynode.TorchModel` beside the plain loop of `torch_loop.py`, with the same PyTorch and the same loss.

It needs the Python package and torch. Both sides take turns, each time in a new process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SYNC_EVERY = 10


def through_manynode(args):
    import manynode
    import torch
    import torch_loop

    spec = torch_loop.WORKLOADS[args.workload]
    initial, loss, x, y = (torch_loop.mlp if "sizes" in spec else torch_loop.gpt)(spec, "cpu")
    model = manynode.TorchModel(
        torch.nn.ParameterList(initial), lambda module, batch: loss(list(module), *batch), parallel=not args.serial
    )
    settings = {
        "device": args.device,
        "nodes": spec["nodes"],
        "steps": (1 + args.rounds) * SYNC_EVERY,
        "data.batch_size": spec["batch"],
        "strategy": {"kind": args.strategy, "sync_every": SYNC_EVERY if args.strategy == "diloco" else None},
    }
    with tempfile.TemporaryDirectory() as out:
        run = manynode.train(settings, model=model, data=torch.utils.data.TensorDataset(x, y), out=out, progress=False)
    print(json.dumps({"node_steps_per_second": run.summary["node_steps_per_second"]}))


def rate(script, *arguments):
    """The first line is that of the plain loop."""
    output = subprocess.run([sys.executable, script, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[0])["node_steps_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt-small")
    parser.add_argument("--strategy", choices=["ddp", "diloco"], default="diloco")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds in each process")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--serial", action="store_true", help="one node after another, as a model with dropout runs")
    parser.add_argument("--ours", action="store_true", help="measure only our side, once")
    args = parser.parse_args()
    if args.ours:
        return through_manynode(args)

    shared = [args.workload, f"--strategy={args.strategy}", f"--device={args.device}", f"--rounds={args.rounds}"]
    rates = {"plain loop": [], "TorchModel": []}
    for _ in range(args.repeats):
        rates["plain loop"].append(rate(Path(__file__).with_name("torch_loop.py"), *shared))
        rates["TorchModel"].append(rate(__file__, *shared, "--ours", *["--serial"] * args.serial))
    for side, values in rates.items():
        print(f"{side}: {statistics.median(values):.1f} node-steps/s ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
