"""Records a few steps of Hugging Face's Llama under AdamW, into this folder."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).parent
VOCAB, CONTEXT, STEPS, BATCH = 23, 10, 6, 4


def save(model, name):
    # `named_parameters` gives a tied tensor once.
    save_file({key: value.detach().clone() for key, value in model.named_parameters()}, FOLDER / f"{name}.safetensors")


def record(name, tokens):
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        rms_norm_eps=1e-3,
        tie_word_embeddings=name == "tied",
        # Large enough that attention is far from uniform.
        initializer_range=0.3,
    )
    model = LlamaForCausalLM(config)
    save(model, f"{name}-initial")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)
    losses = []
    for windows in tokens.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH):
        logits = model(windows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    save(model, f"{name}-final")
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    tokens = torch.randint(VOCAB, (STEPS * BATCH * CONTEXT + 1,))
    losses = {name: record(name, tokens) for name in ("tied", "untied")}
    (FOLDER / "run.json").write_text(json.dumps({"tokens": tokens.tolist(), "losses": losses}) + "\n")
