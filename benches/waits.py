#!/usr/bin/env python3
"""Times whole jobs that a user waits for, through the command, the library and Python, beside their peers.

Run it with a Python that has the peers' packages, and manynode's own for its column. Each time is the least of
some repeats. That of the command counts its start, and no peer's counts its imports. The ratio is the peer's time
over that of manynode's slowest interface.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from wait_jobs import GROUPS, Job

WITHOUT_OUT = {"sample", "plan", "resume"}
IN_LIBRARY = {"train", "evolve", "rl", "sample", "export", "report"}


def run(*command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        self.new_paths = (folder / f"path-{number}" for number in count())
        self.cache = folder / "cache"
        os.environ["MANYNODE_CACHE"] = str(self.cache)

    def configuration(self, settings: dict[str, Any]) -> Path:
        file = next(self.new_paths).with_suffix(".toml")
        file.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
        return file

    def train(self, settings: dict[str, Any]) -> Path:
        out = next(self.new_paths)
        run(self.args.manynode, settings.get("command", "train"), self.configuration(settings), "--out", out)
        return out

    def seconds(self, job: Job, work: Callable[[Path], float | None]) -> float:
        def once() -> float:
            job.prepare()
            shutil.rmtree(self.cache, ignore_errors=True)
            out = next(self.new_paths)
            start = time.perf_counter()
            seconds = work(out) or time.perf_counter() - start
            shutil.rmtree(out, ignore_errors=True)
            return seconds

        return min(once() for _ in range(self.args.repeats))

    def interfaces(self, job: Job) -> list[Callable[[Path], None] | None]:
        inputs = [self.configuration(job.inputs)] if isinstance(job.inputs, dict) else job.inputs

        def flags(out: Path) -> dict[str, Any]:
            return job.flags if job.command in WITHOUT_OUT else job.flags | {"out": out}

        def command(out: Path) -> None:
            given = flags(out)
            settings = [f"--set={key}={value}" for key, value in given.get("set", {}).items()]
            others = [f"--{name}={value}" for name, value in given.items() if name != "set"]
            run(self.args.manynode, job.command, *inputs, *settings, *others)

        def library(out: Path) -> None:
            run(self.args.library, job.command, out, *inputs)

        def python(out: Path) -> None:
            function = getattr(importlib.import_module("manynode"), job.command)
            function(inputs if job.command == "report" else inputs[0], progress=False, **flags(out))

        has_library = self.args.library and job.command in IN_LIBRARY
        return [command, library if has_library else None, python if importlib.util.find_spec("manynode") else None]

    def cells(self, job: Job) -> str:
        ours = [self.seconds(job, work) if work else None for work in self.interfaces(job)]
        times = ", ".join(f"{seconds:.2f}" if seconds else "–" for seconds in ours)
        if not job.peer:
            return f"{times} | |"
        theirs = self.seconds(job, job.peer)
        return f"{times} | {theirs:.2f} | {theirs / max(filter(None, ours)):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--manynode", default="manynode", help="the binary")
    parser.add_argument("--library", help="the program that `cargo bench --no-run --bench waits` names")
    parser.add_argument("--only", default="", help="the jobs whose names contain this")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    rows: dict[str, list[str]] = {}
    for group in args.groups or GROUPS:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(args, Path(folder))
            for job in GROUPS[group](Path(folder), bench.train):
                if args.only in job.name:
                    rows.setdefault(job.name, [job.name, job.peer_name]).append(bench.cells(job))
                    print(job.name, job.size, rows[job.name][-1], file=sys.stderr)
    print("| Job | Peer | Small: seconds of the command, library, Python | Peer's | Ratio | Large | Peer's | Ratio |")
    print("| --- | --- | --- | ---: | ---: | --- | ---: | ---: |")
    for cells in rows.values():
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
