"""Runs the binary with the driver of `tests/proofs/emulator` in place of NVIDIA's."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Card:
    manynode: Path
    emulator: Path
    # The only place where the binary finds NVRTC and its headers.
    packages: Path
    capability: int
    # For runs and compiled kernels.
    folder: Path
    variables: dict[str, str] = field(default_factory=dict)

    def run(self, *words: str, **variables: str) -> subprocess.CompletedProcess[str]:
        environment = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": str(self.emulator),
            "PYTHONPATH": str(self.packages),
            "MANYNODE_CACHE": str(self.folder),
            "VK_ICD_FILENAMES": "none",
            "EMULATED_CARD": str(self.capability),
            **self.variables,
            **variables,
        }
        command = [str(self.manynode), *words]
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, check=False)

    def json(self, *words: str, **variables: str) -> Any:
        done = self.run(*words, "--json", "--device=cuda", **variables)
        if not done.stdout:
            raise RuntimeError(f"`{' '.join(words)}` failed on sm_{self.capability}:\n{done.stderr}")
        return json.loads(done.stdout)

    def train(self, settings: str, **variables: str) -> Any:
        return self.json("train", *flags(settings), **variables)


def flags(settings: str) -> list[str]:
    return [f"--set={setting}" for setting in settings.split()]
