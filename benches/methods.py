#!/usr/bin/env python3
"""Runs the two studies of docs/results.md that use methods.toml, and prints their tables.

The first tunes five methods with `manynode tune`, and confirms each on three other seeds. The second takes DiLoCo's
tuned settings, and lets one node of eight be faulty. It fails unless the plain mean then fails, and a robust mean
stays within 5 % of the clean loss. Repeating the command goes on with the runs that its folder holds.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

CONFIG = Path(__file__).with_suffix(".toml")
STRATEGIES = ["diloco", "streaming-diloco", "eager-diloco", "decoupled-diloco", "des-loc"]
SEARCH = [
    "--trials=16",
    "--range=optimizer.lr=0.003..0.06",
    # The longest delay that four fragments allow, and the same choice of `mix` that Decoupled DiLoCo has.
    "--set=strategy.delay=4",
    "--range=streaming-diloco:strategy.mix=0..0.8",
]
SECONDS = [30, 60]
AGGREGATIONS = ["mean", "median", "trimmed-mean", "clipped-mean"]
FAULTS = ["noise", "scaled"]
ALLOWED_RISE = 0.05


def run(manynode: str, *words: str) -> Any:
    """The JSON of a command, which it prints even if its runs have diverged."""
    done = subprocess.run([manynode, *words, "--json"], stdout=subprocess.PIPE, text=True, check=False)
    if not done.stdout:
        sys.exit(f"manynode {' '.join(words)} failed")
    return json.loads(done.stdout)


def loss_at(folder: Path, seconds: float) -> float:
    """The validation loss at a simulated time, on the line between the evaluations around it."""
    with (folder / "metrics.csv").open() as file:
        points = [
            (float(row["sim_seconds"]) + float(row["collection_seconds"]), float(row["val_loss"]))
            for row in csv.DictReader(file)
            if row["val_loss"]
        ]
    start, before = max(point for point in points if point[0] <= seconds)
    end, after = min(point for point in points if point[0] > seconds)
    return before + (after - before) * (seconds - start) / (end - start)


def spread(losses: list[float]) -> str:
    return f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"


def compare_methods(manynode: str, out: Path) -> None:
    rows = run(manynode, "tune", str(CONFIG), f"--strategies={','.join(STRATEGIES)}", *SEARCH, f"--out={out}")
    times = " | ".join(f"Loss at {seconds} s" for seconds in SECONDS)
    print(f"| Strategy | {times} | Final loss | Time | Utilisation | Bytes sent | Settings |")
    for row in rows:
        folders = sorted((out / row["strategy"]).glob("seed-*"))
        summaries = [json.loads((folder / "summary.json").read_text()) for folder in folders]
        cells = [
            f"`{row['strategy']}`",
            *(spread([loss_at(folder, seconds) for folder in folders]) for seconds in SECONDS),
            spread([summary["val_loss"] for summary in summaries]),
            f"{row['sim_seconds'] + row['collection_seconds']:.0f} s",
            f"{100 * statistics.mean(summary['utilisation'] for summary in summaries):.0f} %",
            f"{(row['bytes_sent'] + row['collection_bytes']) / 1e6:.0f} MB",
            ", ".join(f"{key} = {value}" for key, value in row["settings"].items()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def final_losses(manynode: str, config: Path, out: Path, *settings: str) -> list[float] | None:
    """On three seeds; None if any has diverged."""
    options = [f"--set={setting}" for setting in ["eval.every=0", *settings]]
    runs = run(manynode, "compare", str(config), "--strategies=diloco", "--seeds=3", *options, f"--out={out}")
    return [it["val_loss"] for it in runs] if all(it["status"] == "finished" for it in runs) else None


def test_faulty_node(manynode: str, config: Path, out: Path) -> None:
    clean = final_losses(manynode, config, out / "clean")
    if clean is None:
        sys.exit("the clean run has diverged")
    print(f"\nWithout a faulty node: {spread(clean)}\n\n| Aggregation | {' | '.join(FAULTS)} |")
    rises = {}
    for aggregation in AGGREGATIONS:
        cells = [f"`{aggregation}`"]
        for fault in FAULTS:
            faulty = ["cluster.faulty_nodes=3", f"cluster.faulty_sends={fault}"]
            robust = f"strategy.aggregation.kind={aggregation}"
            losses = final_losses(manynode, config, out / f"{aggregation}-{fault}", *faulty, robust)
            rise = statistics.mean(losses) / statistics.mean(clean) - 1 if losses else float("inf")
            rises[aggregation, fault] = rise
            cells.append(f"{spread(losses)} ({100 * rise:+.1f} %)" if losses else "diverges")
        print(f"| {' | '.join(cells)} |", flush=True)
    if any(rises["mean", fault] <= ALLOWED_RISE for fault in FAULTS):
        sys.exit("the plain mean has survived")
    if not any(all(rises[robust, fault] <= ALLOWED_RISE for fault in FAULTS) for robust in AGGREGATIONS[1:]):
        sys.exit("no robust mean has stayed near the clean loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manynode", default="target/release/manynode")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    args = parser.parse_args()

    compare_methods(args.manynode, args.out / "tuned")
    test_faulty_node(args.manynode, args.out / "tuned" / "diloco.toml", args.out / "faulty")


if __name__ == "__main__":
    main()
