#!/usr/bin/env python3
"""Holds `advise` and `forecast` against runs that they have not seen. The "real" model is small enough to
train here, and has over five times the parameters of the largest stand-in.

Each strategy's loss must lie in the interval that `forecast` gives from the ladder. It must be behind DDP after
the low end of the tokens that `advise` gives, and ahead after the high end. Each command's winner must win, or
have been too close to call. It takes about ten minutes on two cores.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

NODES, BATCH, CONTEXT, STEPS = 4, 4, 48, 2000
TOKENS = NODES * BATCH * CONTEXT * STEPS
# As the stand-ins hold out.
HELD_OUT = 65536
REAL = f"""
nodes = {NODES}
tokens = {TOKENS}
data.batch_size = {BATCH}
cluster = {{ step_time = "100 ms", bandwidth = "10 Mbit/s" }}

[model]
kind = "llama"
layers = 3
width = 64
context = {CONTEXT}
tie_embeddings = false
"""


def run(manynode: str, *words: str | Path) -> Any:
    done = subprocess.run([manynode, *map(str, words), "--json"], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def tokens_for(loss: float, losses: dict[float, float]) -> float:
    """From a strategy's loss after several numbers of tokens, by a line through the nearest two."""
    pieces = list(pairwise(sorted(losses.items())))
    (few, worse), (many, better) = next((piece for piece in pieces if piece[1][1] <= loss), pieces[-1])
    return float(few * math.pow(many / few, (worse - loss) / (worse - better)))


def names_winner(forecasts: list[Any], name: str, winner: str) -> bool:
    print(f"forecast to win: {forecasts[0][name]}; too close: {forecasts[0]['too_close_to']}; won: {winner}")
    return winner in [forecasts[0][name], *forecasts[0]["too_close_to"]]


def check(manynode: str, corpus: Path, folder: Path, seed: int) -> bool:
    real = folder / "real.toml"
    real.write_text(REAL)
    options = ["--strategies=diloco,sparse-loco,demo", "--budget=1h", f"--set=data.path={corpus}", f"--seed={seed}"]
    rows = run(manynode, "advise", real, *options, "--out", folder / "advice")
    held_out = min(0.1, HELD_OUT / len(corpus.read_text()))

    def train(row: Any, tokens: float) -> Any:
        out = folder / f"{Path(row['config']).stem}-{tokens:.0f}"
        if (out / "config.toml").exists():
            return run(manynode, "resume", out)
        settings = [f"--tokens={tokens}", "--set=eval.every=0", f"--set=data.validation={held_out}"]
        return run(manynode, "train", row["config"], *settings, f"--seed={seed + 100}", "--out", out)

    summaries = {row["label"]: train(row, TOKENS) for row in rows}
    losses = {label: summary["val_loss"] for label, summary in summaries.items()}
    params = summaries["ddp"]["params"]
    print(f"{params} parameters, {params / max(row['largest_params'] for row in rows):.1f} times the largest stand-in")

    holds = []
    forecasts = run(manynode, "forecast", folder / "advice" / "ladder.csv", f"--params={params}", "--baseline=ddp")
    forecasts = [it for it in forecasts if it["strategy"] in losses]
    for it in forecasts:
        loss = losses[it["strategy"]]
        gap = loss / losses["ddp"] - 1
        holds += [it["loss_low"] <= loss <= it["loss_high"], it["gap_low"] <= gap <= it["gap_high"]]
        print(f"{it['strategy']}: loss {loss:.4f}, forecast {it['loss']:.4f} ({it['loss_low']:.4f} to", end=" ")
        print(f"{it['loss_high']:.4f}); gap {gap:+.2%}, forecast {it['gap_low']:+.2%} to {it['gap_high']:+.2%}")
    holds.append(names_winner(forecasts, "strategy", min(losses, key=lambda label: losses[label])))

    days = {}
    for row in rows:
        needed = float(TOKENS)
        if row["label"] != "ddp":
            ends = {tokens: train(row, tokens)["val_loss"] for tokens in (row["tokens_low"], row["tokens_high"])}
            needed = tokens_for(losses["ddp"], ends | {TOKENS: losses[row["label"]]})
            holds.append(ends[row["tokens_low"]] >= losses["ddp"] >= ends[row["tokens_high"]])
            low, middle, high = (row[key] / TOKENS for key in ("tokens_low", "tokens", "tokens_high"))
            print(f"{row['label']}: {needed / TOKENS:.2f} times the tokens, advised {middle:.2f}", end=" ")
            print(f"({low:.2f} to {high:.2f})")
        days[row["label"]] = row["days"] * needed / row["tokens"]
    holds.append(names_winner(rows, "label", min(days, key=lambda label: days[label])))
    print(f"{sum(holds)} of {len(holds)} checks hold")
    return all(holds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a plain text of 1 MB or more, such as Tiny Shakespeare")
    parser.add_argument("--manynode", default="target/release/manynode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder to keep the runs in, and to go on from")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.out or Path(scratch)
        folder.mkdir(exist_ok=True)
        sys.exit(0 if check(args.manynode, args.corpus.resolve(), folder, args.seed) else 1)


if __name__ == "__main__":
    main()
