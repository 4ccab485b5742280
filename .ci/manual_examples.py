#!/usr/bin/env python3
"""Runs the examples in the manual, and compares what they print with what the pages show.

The examples of a page run in order, on the CPU, in a folder of their own. A block's first line says what it is:

  ```sh             Commands that must succeed. A `text` block that comes next shows what the last of them prints,
                    or the end of that if its first line is `...`.
  ```toml           Settings that `manynode inspect` must accept. With a name, as in `toml run.toml`, they are saved.
  ```sh slow        Runs with `--also slow`, and `sh mpi` with `--also mpi`.
  ```sh untested    Never runs, since it needs a GPU, a download or files of your own. `toml` may have it too.

tests/library/manual.rs compiles the `rust` blocks.
"""

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(?P<language>\w+) ?(?P<tag>.*)\n(?P<body>(?:.*\n)*?)```$", re.MULTILINE)
# The rows that the pages leave out: real times, and where the result is kept.
LEFT_OUT = re.compile(r"^(real time|saved in|communication)  .*\n", re.MULTILINE)
ELLIPSIS = "...\n"
ENVIRONMENT = {
    # Hides any GPU from the device `auto`, and rounds alike on all x86-64 processors.
    "CUDA_VISIBLE_DEVICES": "",
    "VK_ICD_FILENAMES": os.devnull,
    "MANYNODE_CPU": "avx2",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


class Failed(Exception):
    """A command of the manual did not succeed."""


@dataclass
class Sandbox:
    """A folder that looks like a checkout, in which `manynode` is the binary under test."""

    folder: Path

    def prepare(self, binary: Path) -> None:
        for name in ["examples", "tasks", "tests"]:
            (self.folder / name).symlink_to(ROOT / name)
        (self.folder / "bin").mkdir()
        (self.folder / "bin/manynode").symlink_to(binary)

    def run(self, command: str) -> str:
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, **ENVIRONMENT, "PATH": path, "MANYNODE_CACHE": str(self.folder / "cache")}
        done = subprocess.run(
            ["bash", "-c", command], cwd=self.folder, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise Failed(f"`{command}` ended with status {done.returncode}:\n{done.stderr}")
        return done.stdout

    def run_block(self, script: str) -> str:
        """Gives what the last command prints. The binary is already built, so cargo is never called."""
        commands = script.replace("\\\n", "").replace("cargo run --release -- ", "manynode ").splitlines()
        outputs = [self.run(command) for command in commands if command and not command.startswith("cargo ")]
        return LEFT_OUT.sub("", outputs[-1]).rstrip("\n") + "\n" if outputs else ""

    def check_settings(self, name: str, settings: str) -> None:
        (self.folder / name).write_text(settings)
        self.run(f"manynode inspect {name}")


def as_shown(printed: str, shown: str) -> str:
    """As much of what was printed as the page means to show."""
    if not shown.startswith(ELLIPSIS):
        return printed
    lines = shown.count("\n") - 1
    return ELLIPSIS + "".join(printed.splitlines(keepends=True)[-lines:])


def with_fresh_outputs(page: str, sandbox: Sandbox, tags: list[str]) -> str:
    printed: str | None = None

    def refresh(block: re.Match[str]) -> str:
        nonlocal printed
        output, printed = printed, None
        language, tag, body = block.group("language", "tag", "body")
        if language == "text" and output is not None:
            return f"```text\n{as_shown(output, body)}```"
        if language == "sh" and tag not in ["", "slow", "mpi", "untested"]:
            raise Failed(f"`sh {tag}` is no kind of block")
        if language == "sh" and tag in ["", *tags]:
            printed = sandbox.run_block(body)
        if language == "toml" and tag != "untested":
            sandbox.check_settings(tag or "settings.toml", body)
        return block.group()

    return BLOCK.sub(refresh, page)


def holds(path: Path, arguments: argparse.Namespace) -> bool:
    page = path.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder))
        sandbox.prepare(arguments.binary.resolve())
        try:
            fresh = with_fresh_outputs(page, sandbox, arguments.also)
        except Failed as failure:
            print(f"{path}: {failure}")
            return False
    difference = difflib.unified_diff(page.splitlines(True), fresh.splitlines(True), str(path), "printed", n=1)
    sys.stdout.writelines(difference)
    if arguments.rewrite:
        path.write_text(fresh, encoding="utf-8")
    return arguments.rewrite or fresh == page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="the manynode to run")
    parser.add_argument("pages", type=Path, nargs="*", help="by default, the README and all of docs/")
    parser.add_argument("--also", choices=["slow", "mpi"], action="append", default=[], help="run these blocks too")
    parser.add_argument("--rewrite", action="store_true", help="put what is printed into the pages")
    arguments = parser.parse_args()

    pages = arguments.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    wrong = [page.name for page in pages if not holds(page, arguments)]
    if wrong:
        sys.exit(f"The examples of {', '.join(wrong)} do not hold. `--rewrite` brings their outputs up to date.")


if __name__ == "__main__":
    main()
