#!/usr/bin/env python3
"""Runs manynode and its peers from benches/peers/ in turn, and prints their speeds side by side.

Run it with a Python that has the peers' packages. Each ratio compares neighbouring measurements, and the
median over the repeats is shown. The peers' figure is that of the fastest variant of any of them.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

PEERS = Path(__file__).parent / "peers"
SMALL_MODELS = ["mlp", "swarm", "gpt-tiny", "gpt-small"]
LANGUAGE_MODELS = ["gpt-long", "gpt-vocab", "llama-small"]
SMOL = "hf:HuggingFaceTB/SmolLM2-135M"
MLP = ["nodes=8", "data.kind=synthetic", "data.batch_size=64", "data.features=784", "model.hidden=256"]

# Makes each side work as on a processor without AVX-512.
ONLY_AVX2 = {
    "MANYNODE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
# A peer below this share of the fastest one's speed in a workload's first pair is left out of the later ones.
OUTRUN = 0.5
KEEP_BUSY = "import time\nend = time.time() + 1\nwhile time.time() < end: pass"


@dataclass
class Pair:
    name: str
    ours: float
    theirs: float
    peer: str
    share_of_peak: float | None = None
    our_bytes: int | None = None
    their_bytes: int | None = None


def output_of(*command: object) -> str:
    # After an idle spell, the system may leave all threads on one core.
    busy = [subprocess.Popen([sys.executable, "-c", KEEP_BUSY]) for _ in range(os.cpu_count() or 1)]
    for process in busy:
        process.wait()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def peer(script: str, *arguments: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(sys.executable, PEERS / script, *arguments).splitlines()]


class Peers:
    """Runs the peers of each workload, and remembers which of them have no chance of being the fastest."""

    def __init__(self) -> None:
        self.contenders: dict[str, list[list[str]]] = {}

    def variants(self, commands: list[list[str]], figure: str) -> list[dict[str, Any]]:
        workload = repr(commands)
        results = [peer(*command) for command in self.contenders.get(workload, commands)]
        if workload not in self.contenders:
            rates = [max(variant[figure] for variant in variants) for variants in results]
            least = OUTRUN * max(rates)
            self.contenders[workload] = [it for it, rate in zip(commands, rates, strict=True) if rate >= least]
        return [variant for variants in results for variant in variants]


def bench(args: argparse.Namespace, workload: str) -> list[dict[str, Any]]:
    flags = ["--device", args.device, "--precision", args.precision, "--only", workload]
    rows: list[dict[str, Any]] = json.loads(output_of(args.manynode, "bench", "--json", *flags))["workloads"]
    return rows


def summary(args: argparse.Namespace, command: str, *settings: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--set={setting}" for setting in settings]
        text = output_of(args.manynode, command, "--json", "--device", args.device, "--out", folder, *flags)
    return dict(json.loads(text))


def chosen(args: argparse.Namespace, names: list[str]) -> list[str]:
    return [name for name in names if not args.only or name in args.only.split(",")]


def small_models(args: argparse.Namespace, with_jax: bool = True) -> Iterator[Pair]:
    for workload in chosen(args, SMALL_MODELS):
        for ours in bench(args, workload):
            flags = [workload, "--strategy", ours["strategy"]]
            commands = [["torch_loop.py", *flags, "--device", args.torch_device]]
            commands += [["jax_loop.py", *flags]] if with_jax else []
            variants = args.peers.variants(commands, "node_steps_per_second")
            if any((it["nodes"], it["params"]) != (ours["nodes"], ours["params"]) for it in variants):
                sys.exit(f"the two sides do not run the same {workload}")
            best = max(variants, key=lambda it: float(it["node_steps_per_second"]))
            yield Pair(
                name=f"`{workload}`, {ours['strategy']}",
                ours=ours["node_steps_per_second"]["median"],
                theirs=best["node_steps_per_second"],
                peer=f"{'JAX' if 'jax' in best else 'PyTorch'}, {best['variant']}",
                share_of_peak=ours["share_of_peak"],
            )


def torch(args: argparse.Namespace) -> Iterator[Pair]:
    return small_models(args, with_jax=False)


def language_models(args: argparse.Namespace) -> Iterator[Pair]:
    for workload in chosen(args, LANGUAGE_MODELS):
        [ours] = bench(args, workload)
        eager = ["torch_lm.py", workload, "--precision", args.precision, "--device", args.torch_device]
        variants = args.peers.variants([eager, [*eager, "--compile"]], "tokens_per_second")
        if any(it["params"] != ours["params"] for it in variants):
            sys.exit(f"the two sides do not run the same {workload}")
        best = max(variants, key=lambda it: float(it["tokens_per_second"]))
        yield Pair(
            name=f"`{workload}`, {args.precision}",
            ours=ours["tokens_per_second"]["median"],
            theirs=best["tokens_per_second"],
            peer="PyTorch, compiled" if best["compile"] else "PyTorch, eager",
            share_of_peak=ours["share_of_peak"],
            our_bytes=ours["peak_bytes"],
            their_bytes=min(it["peak_bytes"] for it in variants),
        )


def strategies(args: argparse.Namespace) -> Iterator[Pair]:
    """The peer is manynode's own DDP."""

    def rate(strategy: str) -> float:
        settings = [*MLP, "data.validation=0", "steps=120", "checkpoint.every=0", f"strategy.kind={strategy}"]
        return float(summary(args, "train", *settings)["node_steps_per_second"])

    for strategy in (args.only or "diloco,sparta,power-sgd,demo,muloco").split(","):
        yield Pair(f"`{strategy}` on `mlp`", rate(strategy), rate("ddp"), "`ddp`")


def tasks(args: argparse.Namespace) -> Iterator[Pair]:
    """Loading is not timed, so a command's rate is that of the work which a longer call adds."""

    def seconds(*command: object) -> float:
        start = time.perf_counter()
        subprocess.run([str(it) for it in (args.manynode, *command)], capture_output=True, check=True)
        return time.perf_counter() - start

    def added_seconds(short: list[object], long: list[object]) -> float:
        return min(seconds(*long) for _ in range(2)) - min(seconds(*short) for _ in range(3))

    def sample() -> float:
        command = ["sample", SMOL, "--device", args.device, "--temperature=0", "--ignore-end", "--tokens"]
        return 192 / added_seconds([*command, 1], [*command, 193])

    def score() -> float:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder) / f"{windows}.npy" for windows in (2, 18)]
            for file in files:
                numpy.save(file, numpy.random.randint(49_152, size=256 * int(file.stem) + 1, dtype=numpy.uint16))
            short, long = (["eval", SMOL, "--device", args.device, f"--set=data.validation={it}"] for it in files)
            return 16 * 256 / added_seconds([*short], [*long])

    def lora() -> float:
        model = [f"model.init={SMOL}", "model.lora.rank=8", "model.context=128", "data.batch_size=2"]
        run = summary(args, "train", *model, "data.kind=synthetic", "data.validation=0", "nodes=1", "steps=10")
        return float(run["tokens_per_second"])

    def cnn() -> float:
        return float(min(it["node_steps_per_second"]["median"] for it in bench(args, "cnn")))

    measures = {measure.__name__: measure for measure in (cnn, sample, score, lora)}
    for task in chosen(args, list(measures)):
        ours = measures[task]()
        yield Pair(f"`{task}`", ours, peer("torch_tasks.py", task)[0]["rate"], "PyTorch")
        if task == "sample" and shutil.which("llama-bench"):
            best = max(peer("llama_cpp.py"), key=lambda it: float(it["rate"]))
            yield Pair("`sample`, beside llama.cpp", ours, best["rate"], f"llama.cpp, {best['weights']}")


def evosax(args: argparse.Namespace) -> Iterator[Pair]:
    ours = summary(args, "evolve", "generations=300")["env_steps_per_second"]
    variants = peer("evosax_loop.py", "--stepping", "raw")[1:]
    yield Pair("OpenES on CartPole", ours, max(it["live_steps_per_s"]["median"] for it in variants), "evosax")


def sb3(args: argparse.Namespace) -> Iterator[Pair]:
    ours = summary(args, "rl", "env_steps=40960")["env_steps_per_second"]
    theirs = max(peer("sb3_ppo.py", "--threads", threads)[0]["env_steps_per_second"] for threads in (1, 2))
    yield Pair("PPO on CartPole", ours, theirs, "Stable-Baselines3")


def row(pairs: list[Pair]) -> str:
    last = pairs[-1]
    shares = [it.share_of_peak for it in pairs if it.share_of_peak]
    cells = [
        last.name,
        f"{statistics.median(it.ours for it in pairs):,.1f}",
        f"{statistics.median(it.theirs for it in pairs):,.1f}",
        statistics.mode(it.peer for it in pairs),
        f"{statistics.median(it.ours / it.theirs for it in pairs):.2f}",
        f"{100 * statistics.median(shares):.0f} %" if shares else "",
        f"{last.our_bytes / 1e9:.2f}, {last.their_bytes / 1e9:.2f}" if last.our_bytes and last.their_bytes else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    measures = (small_models, language_models, tasks, strategies, torch, evosax, sb3)
    groups = {measure.__name__.replace("_", "-"): measure for measure in measures}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=groups, help="`torch` is `small-models` without JAX")
    parser.add_argument("--manynode", default="manynode", help="the binary")
    parser.add_argument("--device", default="cpu", help="manynode's device")
    parser.add_argument("--torch-device", default="cpu")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="of the language models")
    parser.add_argument("--avx2", action="store_true", help="keep both sides from using AVX-512")
    parser.add_argument("--only", help="some workloads or strategies, with commas between them")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(namespace=argparse.Namespace(peers=Peers()))
    if args.precision != "f32" and args.group != "language-models":
        parser.error("only the peer of `language-models` has another precision")
    if args.avx2:
        os.environ.update(ONLY_AVX2)

    by_name: dict[str, list[Pair]] = {}
    for _ in range(args.repeats):
        for pair in groups[args.group](args):
            print(row([pair]), file=sys.stderr)
            by_name.setdefault(pair.name, []).append(pair)
    print("| Workload | manynode | Fastest peer | Which | Ratio | Of the peak | GB of manynode, and of the peer |")
    print("| --- | ---: | ---: | --- | ---: | ---: | --- |")
    for pairs in by_name.values():
        print(row(pairs))


if __name__ == "__main__":
    main()
