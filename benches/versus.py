#!/usr/bin/env python3
"""Runs manynode and a peer from benches/peers/ in turn, and prints their speeds side by side.

Run it with a Python that has the peer's packages. Each ratio compares neighbouring measurements, and the
median over the repeats is shown. The peer's figure is that of its fastest variant.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PEERS = Path(__file__).parent / "peers"
WORKLOADS = ["mlp", "swarm", "gpt-tiny", "gpt-small"]

# What was measured, our rate, and the peer's.
Pair = tuple[str, float, float]


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def peer(script: str, *arguments: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(sys.executable, PEERS / script, *arguments).splitlines()]


def env_steps_per_second(args: argparse.Namespace, command: str, *settings: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--set={setting}" for setting in settings]
        summary = output_of(args.manynode, command, "--json", "--device", args.device, "--out", folder, *flags)
    return float(json.loads(summary)["env_steps_per_second"])


def torch(args: argparse.Namespace) -> Iterator[Pair]:
    for workload in WORKLOADS:
        report = output_of(args.manynode, "bench", "--json", "--device", args.device, "--only", workload)
        for ours in json.loads(report)["workloads"]:
            variants = peer("torch_loop.py", workload, "--strategy", ours["strategy"], "--device", args.torch_device)
            if any((it["nodes"], it["params"]) != (ours["nodes"], ours["params"]) for it in variants):
                sys.exit(f"the two sides do not run the same {workload}")
            theirs = max(it["node_steps_per_second"] for it in variants)
            yield f"`{workload}`, {ours['strategy']}", ours["node_steps_per_second"]["median"], theirs


def evosax(args: argparse.Namespace) -> Iterator[Pair]:
    ours = env_steps_per_second(args, "evolve", "generations=300")
    variants = peer("evosax_loop.py", "--stepping", "raw")[1:]
    yield "OpenES on CartPole", ours, max(it["live_steps_per_s"]["median"] for it in variants)


def sb3(args: argparse.Namespace) -> Iterator[Pair]:
    ours = env_steps_per_second(args, "rl", "env_steps=40960")
    theirs = max(peer("sb3_ppo.py", "--threads", threads)[0]["env_steps_per_second"] for threads in (1, 2))
    yield "PPO on CartPole", ours, theirs


def main() -> None:
    peers = {measure.__name__: measure for measure in (torch, evosax, sb3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--manynode", default="manynode", help="the binary")
    parser.add_argument("--device", default="cpu", help="manynode's device")
    parser.add_argument("--torch-device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    pairs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(args.repeats):
        for name, ours, theirs in peers[args.peer](args):
            pairs.setdefault(name, []).append((ours, theirs))
    print(f"| Workload | manynode | {args.peer} | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, rates in pairs.items():
        ours, theirs = (statistics.median(side) for side in zip(*rates))
        print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {statistics.median(a / b for a, b in rates):.2f} |")


if __name__ == "__main__":
    main()
