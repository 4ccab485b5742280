"""Exports tiny models of each family, and compares their loss in `transformers` and PEFT with that of their runs.

Usage: families.py MANYNODE

It needs torch, transformers and peft.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

MANYNODE = Path(sys.argv[1]).resolve()
RECORDED = Path(__file__).resolve().parent.parent / "tests/reference/families"
CONTEXT = 12
TEXT = (
    "the cat sat on the mat, and the dog lay by the door. we know. " * 4
)  # 20 characters, as the recordings have tokens
COMMON = f"nodes=2 steps=4 strategy.kind=ddp optimizer.lr=0.02 data.batch_size=2 model.context={CONTEXT} device=cpu"
DATA = "data.path=text.txt data.validation=same.txt data.tokenizer=characters"
# For each recording, what a model of its family is given when it trains from scratch.
FROM_SCRATCH = {
    "qwen3": "kind=qwen3 head_dim=8 sliding_window=4 sliding_layers=[1] yarn.original_context=8",
    "mistral": "kind=mistral kv_heads=2",
    "gemma3_text": "kind=gemma3 layers=6 sliding_window=4",
    "phi3": "kind=phi3 rotary_share=0.5",
    "olmo2": "kind=olmo2 kv_heads=2",
    "smollm3": "kind=smollm3 layers=4",
    "qwen3_moe": "kind=qwen3-moe experts=4 balance_loss=0.01",
    "mixtral": "kind=mixtral experts=4",
}


def manynode(*arguments: str) -> Any:
    return json.loads(subprocess.run([MANYNODE, *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def compare(name: str, model_settings: str, flags: str = "", tolerance: float = 1e-5) -> None:
    settings = f"{COMMON} {DATA}".split() + [f"model.{it}" for it in model_settings.split()]
    ours = manynode("train", "--out", name, *(f"--set={it}" for it in settings))["val_loss"]
    manynode("export", name, "--out", f"{name}-out", *flags.split())
    loader: Any = AutoPeftModelForCausalLM if "--adapter" in flags else AutoModelForCausalLM
    model = loader.from_pretrained(f"{name}-out", dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(f"{name}-out")(TEXT).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        logits = model(windows[:, :-1]).logits
    theirs = float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))
    print(f"{name}: {ours:.6f} in the run, {abs(ours - theirs):.1e} from that as exported")
    assert abs(ours - theirs) < tolerance


with tempfile.TemporaryDirectory() as folder:
    os.chdir(shutil.copytree(RECORDED, Path(folder) / "families"))
    for file in ["text.txt", "same.txt"]:
        Path(file).write_text(TEXT, encoding="utf-8")
    for family, from_scratch in FROM_SCRATCH.items():
        compare(f"{family}-new", f"width=16 mlp_width=8 {from_scratch}", "--shard-size 4kB")
        compare(f"{family}-tuned", f"init={family}")
        compare(f"{family}-lora", f"init={family} lora.targets=all-linear", "--adapter")
    compare("bf16", "init=mixtral", "--dtype bf16", tolerance=2e-2)
