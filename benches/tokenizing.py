#!/usr/bin/env python3
"""Measures how the time and the memory of tokenizing grow when a corpus is ten times as large.

It runs `manynode inspect`, which loads the data and trains nothing, on made-up prose: once with an empty cache,
and once more with the tokens in it. Times are CPU seconds of all threads. The first is less that of a tiny corpus.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

TINY_MODEL = ["model.layers=1", "model.width=8", "model.heads=2", "model.context=128"]


@dataclass
class Usage:
    cpu_seconds: float
    peak_megabytes: float


def write_corpus(path: Path, megabytes: float) -> None:
    """Words of random syllables, with the frequencies of Zipf's law. As in real text, new ones keep coming."""
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfghklmnprst" for vowel in "aeioué"]
    words = ["".join(chance.choices(syllables, k=chance.randint(1, 4))) for _ in range(500_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            document = ".\n".join(" ".join(chance.choices(words, cum_weights=weights, k=600)).split(" ", 3))
            file.write((json.dumps({"text": document}) if path.suffix == ".jsonl" else document) + "\n")


def load(args: argparse.Namespace, corpus: Path) -> Usage:
    config = corpus.with_name("run.toml")
    data = {"kind": "text", "path": str(corpus), "tokenizer": args.tokenizer}
    config.write_text("\n".join([*TINY_MODEL, *(f"data.{key}={json.dumps(value)}" for key, value in data.items())]))
    command = [args.manynode, "inspect", str(config)]
    environment = {**os.environ, "MANYNODE_CACHE": str(corpus.with_name("cache"))}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manynode", default="target/release/manynode")
    parser.add_argument("--tokenizer", default="hf:HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=float, default=5, help="of the smaller corpus")
    args = parser.parse_args()

    print("| Corpus | CPU seconds | Peak memory | The whole call from the cache |\n| --- | --- | --- | --- |")
    for suffix in [".txt", ".jsonl"]:
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder) / f"corpus{suffix}"
            write_corpus(corpus, 0.02)
            start_up = min(load(args, corpus).cpu_seconds for _ in range(3))
            for megabytes in [args.megabytes, 10 * args.megabytes]:
                write_corpus(corpus, megabytes)
                first = load(args, corpus)
                again = load(args, corpus)
                print(
                    f"| {megabytes:g} MB of `{suffix}` | {first.cpu_seconds - start_up:.2f} "
                    f"| {first.peak_megabytes:.0f} MB | {again.cpu_seconds:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
