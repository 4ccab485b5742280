"""Records tiny models of each family in `transformers`: their loss, four steps of AdamW, and a greedy continuation.

Run it in this folder. It needs torch and transformers.
"""

import json
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from safetensors.torch import load_file, save_file

CONTEXT, WINDOWS, STEPS, NEW_TOKENS = 12, 4, 4, 10
SIZES = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 30.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.7],
    "long_factor": [3.0, 5.0],
}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
}
ONE_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# Every window is shorter than the context, and every option has another value than its default somewhere.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 12, "rope_parameters": YARN, "use_sliding_window": True, **ONE_SLIDING},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"head_dim": 12, "query_pre_attn_scalar": 5, "rope_parameters": GEMMA_ROPE, **ONE_SLIDING},
    "phi3": {"sliding_window": 5, "rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "olmo2": {},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, **ONE_SLIDING},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 4,
        "output_router_logits": True,
        "router_aux_loss_coef": 0.1,
    },
    "mixtral": {"intermediate_size": 4, "num_local_experts": 3, "sliding_window": 5},
}


def make(family: str) -> Any:
    """Its weights are far from the usual ones, so that every part matters, and are exact in bf16."""
    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILIES[family]))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for tensor in model.parameters():
        start = tensor.data if tensor.dim() == 1 else 0
        tensor.data = (start + 0.3 * torch.randn_like(tensor)).bfloat16().float()
    return model


def losses(model: Any, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The cross-entropy, and what training minimises."""
    output = model(windows[:, :-1])
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), windows[:, 1:].flatten())
    balance = getattr(output, "aux_loss", None)
    return loss, loss if balance is None else loss + model.config.router_aux_loss_coef * balance


def save(model: Any, folder: Path, name: str, dtype: torch.dtype) -> None:
    model.save_pretrained(folder / "saved")
    tensors = load_file(folder / "saved/model.safetensors")
    save_file({key: it.to(dtype) for key, it in tensors.items()}, folder / name, {"format": "pt"})
    (folder / "saved/config.json").rename(folder / "config.json")
    for file in (folder / "saved").iterdir():
        file.unlink()
    (folder / "saved").rmdir()


def record(family: str, windows: torch.Tensor) -> dict[str, Any]:
    model = make(family)
    save(model, Path(family), "model.safetensors", torch.bfloat16)
    text = windows[0, :3]
    with torch.no_grad():
        result = {"loss": float(losses(model, windows)[0]), "train_losses": []}
        for _ in range(NEW_TOKENS):
            text = torch.cat([text, model(text[None]).logits[0, -1:].argmax(-1)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(STEPS):
        loss = losses(model, windows)[1]
        result["train_losses"].append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save(model, Path(family), "trained.safetensors", torch.float32)
    result |= {
        "trained_loss": losses(model, windows)[0].item(),
        "prompt": text[:3].tolist(),
        "greedy": text[3:].tolist(),
    }
    if model.config.model_type == "qwen3_moe":
        chosen = [it.topk(2).indices.flatten() for it in model(windows[:, :-1]).router_logits]
        loads = torch.stack([it.bincount(minlength=4) * 4 / len(it) for it in chosen])
        result |= {"expert_load_max": loads.max().item(), "expert_load_min": loads.min().item()}
    return result


torch.manual_seed(0)
tokens = torch.randint(SIZES["vocab_size"], (WINDOWS * CONTEXT + 1,))
numpy.save("tokens.npy", tokens.numpy().astype(numpy.uint16))
recorded = {family: record(family, tokens.unfold(0, CONTEXT + 1, CONTEXT)) for family in FAMILIES}
Path("run.json").write_text(json.dumps(recorded) + "\n", encoding="utf-8")
