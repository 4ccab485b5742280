"""Trains a long context and a real vocabulary on wgpu, and compares the losses with the CPU's."""

import json
import subprocess
import sys
import tempfile
from typing import Any

# The second step's loss depends on every gradient of the first.
COMMON = """nodes=1 steps=2 strategy.kind=ddp optimizer.kind=sgd optimizer.lr=0.5
    data.kind=synthetic data.validation=0 model.layers=1 model.width=64 model.heads=2"""
SHORT = "model.kind=gpt data.vocab=65 model.context=1024 data.batch_size=4"
LONG = "model.kind=gpt data.vocab=65 model.context=4096 data.batch_size=1"
CASES = {
    "context 4,096, GPT": LONG,
    "context 4,096, Llama": f"{LONG} model.kind=llama model.kv_heads=1",
    "vocabulary 50,257": "model.kind=gpt data.vocab=50257 model.context=256 data.batch_size=4",
}


def train(device: str, settings: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--set={setting}" for setting in f"{COMMON} {settings}".split()]
        command = [sys.argv[1], "train", "--json", "--device", device, "--out", folder, *flags]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    is_passing = True
    on_wgpu = {settings: train("wgpu", settings) for settings in [SHORT, *CASES.values()]}
    for name, settings in CASES.items():
        difference = abs(on_wgpu[settings]["train_loss"] - train("cpu", settings)["train_loss"])
        print(f"{name}: the loss differs from the CPU's by {difference:.1e}; 1e-4 is allowed")
        is_passing &= difference <= 1e-4
    short, long = (on_wgpu[settings]["peak_device_bytes"] for settings in (SHORT, LONG))
    print(f"peak memory: {short:,} bytes at context 1,024 and {long:,} at 4,096; 1.2 times is allowed")
    sys.exit(0 if is_passing and long <= 1.2 * short else 1)


if __name__ == "__main__":
    main()
