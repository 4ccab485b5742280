"""What several files of tests need."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# The package's own command, and the Rust binary if there is one.
PACKAGED = [sys.executable, "-m", "manynode"]
COMMAND = [os.environ["MANYNODE_BINARY"]] if "MANYNODE_BINARY" in os.environ else PACKAGED

SMALL = {"device": "cpu", "nodes": 2, "steps": 20, "model.hidden": [8]}
SMALL_FLAGS = "--device cpu --nodes 2 --steps 20 --set model.hidden=[8]"
TINY_GPT = {
    "device": "cpu",
    "nodes": 2,
    "steps": 2,
    "model": {"kind": "llama", "layers": 1, "heads": 2, "width": 8, "context": 8},
    "data": {"path": ROOT / "examples/alice.txt", "batch_size": 2, "validation": 0.001},
}


def command(line: str, *paths: Path, program: list[str] = COMMAND) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*program, *line.split(), *paths], capture_output=True, text=True, check=False)


def printed(line: str, *paths: Path, program: list[str] = COMMAND) -> Any:
    """What a command prints with `--json`."""
    done = command(f"{line} --json", *paths, program=program)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def results_in(folder: str | os.PathLike[str]) -> dict[Path, bytes]:
    """The settings, metrics and models of all runs in a folder."""
    files = [file for name in ["config.toml", "metrics.csv", "model.safetensors"] for file in Path(folder).rglob(name)]
    assert files
    return {file.relative_to(folder): file.read_bytes() for file in files}
