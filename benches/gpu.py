#!/usr/bin/env python3
"""Runs `manynode check`, `manynode bench` and the peers on one GPU, and prints a table to paste into an issue.

Run it with a Python that has PyTorch and JAX for that GPU. It ends within `--minutes`. A part that
fails or finds no time left is reported, and the rest go on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

PEERS = Path(__file__).parent / "peers"
LANGUAGE_MODELS = ["gpt-124m", "llama-135m", "llama-1b"]
# The fastest of them counts. The last takes minutes to compile.
TORCH_MODES = [[], ["--compile"], ["--compile", "--mode", "max-autotune-no-cudagraphs"]]


class Runner:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.problems: list[str] = []
        self.deadline = time.monotonic() + 60 * args.minutes

    def output_of(self, *words: object) -> str:
        command = [str(word) for word in words]
        print(" ".join(command), file=sys.stderr)
        timeout = max(self.deadline - time.monotonic(), 0)
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
        except subprocess.TimeoutExpired:
            self.problems.append(f"`{' '.join(command[1:])}` ran out of time; give it more `--minutes`.")
            return ""
        if done.returncode != 0:
            cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
            self.problems.append(f"`{' '.join(command[1:])}` failed: {cause}")
        return done.stdout

    def manynode(self, *arguments: object) -> Any:
        output = self.output_of(self.args.manynode, *arguments, "--json", "--device", self.args.device)
        return json.loads(output) if output else None

    def peer(self, script: str, *arguments: object) -> list[Any]:
        output = self.output_of(sys.executable, PEERS / script, *arguments)
        return [json.loads(line) for line in output.splitlines()]

    def check(self) -> list[str]:
        report = self.manynode("check")
        if report is None:
            return []
        device = report["device"]
        missed = [check["name"] for check in report["checks"] if not check["passed"]]
        return [
            f"manynode {report['version']} on {device['name']}: {device['model']}; {device['driver']}.",
            *(f"Products in {it['precision']}: {it['kernel']}." for it in report["products"]),
            f"Of {len(report['checks'])} checks, these missed: {'; '.join(missed) or 'none'}.",
        ]

    def language_model(self, workload: str) -> str:
        report = self.manynode("bench", "--only", workload, "--precision", self.args.precision)
        # The peer has one half type.
        flags = ["--precision", "f32" if self.args.precision == "f32" else "bf16", "--device", self.args.torch_device]
        variants = [result for mode in TORCH_MODES for result in self.peer("torch_lm.py", workload, *flags, *mode)]
        name = f"`{workload}`, {self.args.precision}, tokens/s"
        fastest = max(variants, key=lambda it: it["tokens_per_second"], default=None)
        if report is None or fastest is None:
            return row(name, report and report["workloads"][0]["tokens_per_second"]["median"], None, "")
        ours = report["workloads"][0]
        share = f"{ours['share_of_peak']:.0%} of the peak; " if ours["share_of_peak"] else ""
        memory = f"{ours['peak_bytes'] / 1e9:.1f} GB reserved against {fastest['reserved_bytes'] / 1e9:.1f} GB"
        remark = f"{share}{memory}; PyTorch {'compiled, ' + fastest['mode'] if fastest['compile'] else 'eager'}"
        return row(name, ours["tokens_per_second"]["median"], fastest["tokens_per_second"], remark)

    def many_nodes(self) -> str:
        report = self.manynode("bench", "--only", "gpt-tiny", "--nodes", 64)
        variants = self.peer("jax_loop.py", "gpt-tiny", "--nodes", 64)
        ours = report and report["workloads"][0]["node_steps_per_second"]["median"]
        theirs = max((it["node_steps_per_second"] for it in variants), default=None)
        return row("`gpt-tiny` on 64 nodes, f32, node-steps/s", ours, theirs, "JAX, without TF32")

    def averaging(self) -> list[str]:
        report = self.manynode("bench", "--only", "all-reduce,outer-step")
        return [
            row(
                f"`{it['kernel']}` on {it['nodes']} x {it['width']:,}, GB/s",
                it["gb_per_second"]["median"],
                it["in_place_gb_per_second"]["median"],
                "against an in-place pass",
            )
            for it in (report["kernels"] if report else [])
        ]


def row(name: str, ours: float | None, theirs: float | None, remark: str) -> str:
    rates = [f"{rate:,.1f}" if rate else "-" for rate in (ours, theirs)]
    ratio = f"{ours / theirs:.2f}" if ours and theirs else "-"
    return f"| {name} | {rates[0]} | {rates[1]} | {ratio} | {remark} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manynode", default="manynode", help="the binary")
    parser.add_argument("--device", default="auto", help="manynode's device")
    parser.add_argument("--torch-device", default="cuda", help="the peers' device")
    parser.add_argument("--precision", choices=["f32", "f16", "bf16"], default="bf16")
    parser.add_argument("--workloads", nargs="+", default=LANGUAGE_MODELS)
    parser.add_argument("--minutes", type=float, default=40, help="the limit for all parts together")
    runner = Runner(parser.parse_args())
    # JAX would otherwise round the factors of `f32`, which manynode does not.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ.setdefault("JAX_PLATFORMS", runner.args.torch_device.partition(":")[0])

    heading = runner.check()
    rows = [*map(runner.language_model, runner.args.workloads), runner.many_nodes(), *runner.averaging()]
    table = ["| Workload | manynode | Peer | Ratio | |", "| --- | ---: | ---: | ---: | --- |", *rows]
    print("\n\n".join("\n".join(lines) for lines in (heading, table, runner.problems) if lines))
    sys.exit(1 if runner.problems else 0)


if __name__ == "__main__":
    main()
