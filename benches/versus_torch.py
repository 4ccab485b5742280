#!/usr/bin/env python3
"""Runs manynode and the PyTorch loop in benches/peers/ in turn, and prints their speeds side by side.

Run it with a Python that has PyTorch. Each ratio compares neighbouring measurements, and the median
over the repeats is shown. The peer's figure is that of its faster variant.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

PEER = Path(__file__).parent / "peers" / "torch_loop.py"
WORKLOADS = ["mlp", "swarm", "gpt-tiny", "gpt-small"]


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def peer_rate(ours: dict[str, Any], device: str) -> float:
    lines = output_of(sys.executable, PEER, ours["workload"], "--strategy", ours["strategy"], "--device", device)
    variants = [json.loads(line) for line in lines.splitlines()]
    if any((it["nodes"], it["params"]) != (ours["nodes"], ours["params"]) for it in variants):
        sys.exit(f"the two sides do not run the same {ours['workload']}")
    return max(float(it["node_steps_per_second"]) for it in variants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manynode", default="manynode", help="the binary")
    parser.add_argument("--device", default="cpu", help="manynode's device")
    parser.add_argument("--torch-device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print("| Workload | Strategy | manynode | PyTorch | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for workload in WORKLOADS:
        pairs: dict[str, list[tuple[float, float]]] = {}
        for _ in range(args.repeats):
            report = output_of(args.manynode, "bench", "--json", "--device", args.device, "--only", workload)
            for ours in json.loads(report)["workloads"]:
                pair = (ours["node_steps_per_second"]["median"], peer_rate(ours, args.torch_device))
                pairs.setdefault(ours["strategy"], []).append(pair)
        for strategy, rates in pairs.items():
            mine, theirs = (statistics.median(side) for side in zip(*rates))
            ratio = statistics.median(a / b for a, b in rates)
            print(f"| `{workload}` | {strategy} | {mine:,.1f} | {theirs:,.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
