"""Writes questions into this folder, and records how lm-evaluation-harness scores them and what `transformers` answers."""

import json
import random
from pathlib import Path

import numpy
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parent
MODELS = FOLDER.parent / "cases" / "models"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dogs", "ran", "365", "miles,", "then", "slept.", "Zoë"]
SHORT_CONTEXT, QUESTION, NEW_TOKENS = 20, "cat", 24


def make_question(number, rng):
    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    query = words(24) + ["", "", " ", "\n"][number % 4]
    choices = list("abcd") if number % 5 == 0 else [words(3) for _ in range(rng.randint(2, 4))]
    return {"query": query, "choices": choices, "gold": rng.randrange(len(choices))}


def scores(harness, questions):
    pairs = [(it["query"], " " + choice) for it in questions for choice in it["choices"]]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    likelihoods = iter(likelihood for likelihood, _ in harness.loglikelihood(requests, disable_tqdm=True))
    right = right_by_character = gold_loss = gold_tokens = 0
    for question in questions:
        choices, gold = question["choices"], question["gold"]
        own = numpy.array([next(likelihoods) for _ in choices])
        right += int(own.argmax() == gold)
        right_by_character += int((own / [len(choice) for choice in choices]).argmax() == gold)
        gold_loss -= own[gold]
        gold_tokens += len(harness._encode_pair(question["query"], " " + choices[gold])[1])
    count = len(questions)
    return {
        "accuracy": right / count,
        "accuracy_norm": right_by_character / count,
        "gold_loss": gold_loss / gold_tokens,
    }


def main():
    rng = random.Random(0)
    questions = [make_question(number, rng) for number in range(60)]
    lines = "".join(json.dumps(question, ensure_ascii=False) + "\n" for question in questions)
    (FOLDER / "questions.jsonl").write_text(lines, encoding="utf-8")

    recorded = {}
    for name, folder, context in [
        ("llama", "llama", None),
        ("cut", "llama", SHORT_CONTEXT),
        ("started", "start-token", None),
    ]:
        harness = HFLM(str(MODELS / folder), device="cpu", dtype=torch.float32, max_length=context)
        recorded[name] = scores(harness, questions)

    tokenizer = AutoTokenizer.from_pretrained(MODELS / "llama")
    tokenizer.chat_template = (FOLDER.parent / "conversations" / "turns.jinja").read_text()
    llama = AutoModelForCausalLM.from_pretrained(MODELS / "llama").eval()
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    for name, penalty in [("answer", 1.0), ("penalised", 1.5)]:
        written = llama.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS, repetition_penalty=penalty)
        recorded[name] = written[0, prompt["input_ids"].shape[1] :].tolist()
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    (FOLDER / "recorded.json").write_text("{\n" + lines + "\n}\n")


if __name__ == "__main__":
    main()
