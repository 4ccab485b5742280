"""Runs examples/chat.toml, and compares its loss on the answers with that of `transformers`, before and after.

Usage: chat_example.py MANYNODE

It needs torch and transformers, and SmolLM2-135M-Instruct in Hugging Face's cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Hello, Zoe here. We are 4, and would like Friday at 7 pm."
MOST_TOKENS = 100


def manynode(*arguments: str | Path) -> Any:
    return json.loads(subprocess.run([sys.argv[1], *arguments, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def their_loss(model: Any, tokenizer: Any) -> float:
    """Each answer is scored by itself, with no packing."""
    losses = []
    for line in (EXAMPLES / "bookings-held-out.jsonl").read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        for turn in range(1, len(messages), 2):
            asked = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
            tokens = torch.tensor(tokenizer.apply_chat_template(messages[: turn + 1], return_dict=False))
            logits = model(tokens[None, :-1]).logits[0, len(asked) - 1 :]
            losses.append(torch.nn.functional.cross_entropy(logits, tokens[len(asked) :], reduction="none"))
    return float(torch.cat(losses).mean())


def compare(name: str, ours: float) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    theirs = their_loss(model, tokenizer)
    print(f"{name}: {ours:.7f} here, {theirs:.7f} in transformers")
    assert abs(ours - theirs) < 1e-4
    return model, tokenizer


def main(folder: Path) -> None:
    train = ["train", str(EXAMPLES / "chat.toml"), "--out"]
    before = manynode(*train, folder / "before", "--nodes=1", "--steps=1", "--set=optimizer.lr=0")["val_loss"]
    compare(BASE, before)

    after = manynode(*train, folder / "run")["val_loss"]
    assert after < before / 2
    manynode("export", folder / "run", "--out", folder / "export")
    model, tokenizer = compare(str(folder / "export"), after)

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=MOST_TOKENS)[0, prompt["input_ids"].shape[1] :]
    print(tokenizer.decode(answer))
    assert answer[-1] == tokenizer.eos_token_id
    assert json.loads(tokenizer.decode(answer[:-1]))["people"] == 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        main(Path(temporary))
