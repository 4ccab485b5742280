"""Writes conversations into this folder, and records what `transformers` makes of them, one answer at a time."""

import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parent
MODELS = FOLDER.parent / "cases" / "models"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dogs", "ran", "365", "miles,", "then", "slept.", "Zoë"]
SHORT_CONTEXT, RATE = 20, 0.5
WEATHER = {"name": "weather", "description": "Is it <10 °C & 'wet'?", "required": ["town"], "days": 3}
CALL = {"function": {"name": "weather", "arguments": {"town": "Zürich", "exact": True}}}
REASONING = [
    {
        "messages": [
            {"role": "user", "content": "2 + 2?"},
            {"role": "assistant", "content": "<think>Add.</think> 4"},
            {"role": "user", "content": "Twice that?"},
            {"role": "assistant", "content": "<think>Double.</think> 8"},
        ],
        "tools": None,
    },
    {
        "messages": [
            {"role": "user", "content": "Coat?"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "wet"},
            {"role": "assistant", "content": "Yes"},
        ],
        "tools": [WEATHER],
    },
]


def make_chat(number, rng):
    roles = ["system"] * (number % 5 == 0) + ["user", "assistant"] * rng.randint(1, 2)
    messages = [{"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))} for role in roles]
    return {"user": f"u{number % 3}", "messages": messages}


def as_chat(pair):
    turns = {"user": pair["prompt"], "assistant": pair["completion"]}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def save(name, records):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    (FOLDER / f"{name}.jsonl").write_text(lines, encoding="utf-8")
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, FOLDER / f"{name}.parquet", compression="zstd", row_group_size=7)


def tokens_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def answers(tokenizer, records):
    """The tokens up to the end of each answer, and where it starts among them."""
    for record in records:
        messages, tools = record["messages"], record.get("tools")
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                asked = tokens_of(tokenizer, messages[:turn], tools=tools, add_generation_prompt=True)
                answered = tokens_of(tokenizer, messages[: turn + 1], tools=tools)
                assert answered[: len(asked)] == asked
                yield answered, len(asked)


def mean_loss(model, sequences):
    losses = []
    for tokens, start in sequences:
        ids = torch.tensor(tokens)
        logits = model(ids[None, :-1]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[start - 1 :])
    return torch.cat(losses).mean()


def main():
    rng = random.Random(0)
    chats = [make_chat(number, rng) for number in range(24)]
    save("chats", chats)
    pairs = [{"prompt": rng.choice(WORDS[:6]), "completion": rng.choice(WORDS[:6])} for _ in range(9)]
    save("pairs", pairs)
    save("reasoning", REASONING)
    tokenizer = AutoTokenizer.from_pretrained(MODELS / "llama")
    tokenizer.chat_template = (FOLDER / "turns.jinja").read_text()
    llama = AutoModelForCausalLM.from_pretrained(MODELS / "llama").eval()
    gpt = AutoModelForCausalLM.from_pretrained(MODELS / "gpt2-other-names").eval()

    marked = list(answers(tokenizer, chats))
    whole = [(tokens_of(tokenizer, chat["messages"]), 1) for chat in chats]
    cut = [(tokens[: SHORT_CONTEXT + 1], start) for tokens, start in marked]
    recorded = {
        "answers": mean_loss(llama, marked).item(),
        "pairs_under_gpt": mean_loss(gpt, answers(tokenizer, map(as_chat, pairs))).item(),
        "all": mean_loss(llama, whole).item(),
        "cut": mean_loss(llama, cut).item(),
        "cut_conversations": sum(len(tokens) > SHORT_CONTEXT + 1 for tokens, _ in whole),
    }
    mean_loss(llama, marked).backward()
    torch.optim.SGD(llama.parameters(), lr=RATE).step()
    recorded["after_a_step"] = mean_loss(llama, marked).item()

    tokenizer.chat_template = (FOLDER / "reasoning.jinja").read_text()
    recorded["reasoning"] = [
        {"asked": tokenizer.decode(tokens[:start]), "answer": tokenizer.decode(tokens[start:])}
        for tokens, start in answers(tokenizer, REASONING)
    ]
    (FOLDER / "recorded.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print("the longest conversation has", max(len(tokens) for tokens, _ in whole), "tokens")


if __name__ == "__main__":
    main()
