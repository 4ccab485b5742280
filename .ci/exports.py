"""Loads exports of the tiny models in tests/reference/cases in `transformers` and PEFT, and compares them with their runs.

Usage: exports.py MANYNODE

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
CASES = Path(__file__).resolve().parent.parent / "tests/reference/cases"
WITH_BIASES = "model.kind=llama model.qkv_bias=true model.context=16 data.validation=docs.jsonl"
# A run's name, its configuration and settings, and whether its adapter is exported.
RUNS = [
    ("first", "lora", "", False),
    ("second", "lora", "model.init=first steps=10", True),
    ("merged", "lora", "model.init=first steps=10 model.lora.rank=2", True),
    ("end", "lm", "data.end_of_text=3", False),
    ("start", "lm", "data.start_of_text=1", False),
    ("no-start", "lm", "model.init=models/start-token data.start_of_text=false", False),
    ("gpt2", "lora", "model.init=models/gpt2-other-names data.tokenizer=models/llama", False),
    ("bytes", "text", WITH_BIASES, False),
    ("characters", "text", f"{WITH_BIASES} data.tokenizer=characters", False),
    ("subwords", "text", f"{WITH_BIASES} data.tokenizer=models/start-token", False),
]


def manynode(*arguments: str) -> Any:
    return json.loads(subprocess.run([MANYNODE, *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def their_loss(model: Any, tokenizer: Any) -> float:
    """On the records as the exported tokenizer starts, cuts and ends them."""
    tokens = []
    for line in Path("docs.jsonl").read_text(encoding="utf-8").splitlines():
        tokens += tokenizer(json.loads(line)["text"]).input_ids
        tokens += tokenizer("\n").input_ids if tokenizer.eos_token is None else [tokenizer.eos_token_id]
    windows = torch.tensor(tokens).unfold(0, 17, 16)
    with torch.no_grad():
        logits = model.eval()(windows[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))


def main() -> None:
    for name, config, settings, is_adapter in RUNS:
        ours = manynode("train", f"{config}.toml", "--out", name, *(f"--set={it}" for it in settings.split()))[
            "val_loss"
        ]
        manynode("export", name, "--out", f"{name}-out", *["--adapter"] * is_adapter)
        loader: Any = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
        theirs = their_loss(loader.from_pretrained(f"{name}-out"), AutoTokenizer.from_pretrained(f"{name}-out"))
        print(f"{name}: {ours:.6f} in the run, {theirs:.6f} as exported")
        assert abs(ours - theirs) < 1e-5

    chat = [{"role": "user", "content": "the cat"}]
    base, export = (AutoTokenizer.from_pretrained(it) for it in ["models/llama", "first-out"])
    assert export.apply_chat_template(chat) == base.apply_chat_template(chat)
    generation = AutoModelForCausalLM.from_pretrained("first-out").generation_config
    assert (generation.eos_token_id, generation.temperature) == ([2, 3], 0.6)
    assert (
        AutoModelForCausalLM.from_pretrained("gpt2-out")(torch.zeros(1, 32, dtype=torch.long)).logits.isfinite().all()
    )


with tempfile.TemporaryDirectory() as folder:
    os.chdir(shutil.copytree(CASES, Path(folder) / "cases"))
    main()
