#!/usr/bin/env python3
"""Tokens per second that llama.cpp writes with SmolLM2-135M on the CPU, by its own `llama-bench`.

The weights are the published ones in `bf16`, and those in `f16` and `f32`. Prints one JSON line for each.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M"


def write_gguf(path: Path, dtype: torch.dtype) -> None:
    """Only for timing: it has no tokenizer, and its queries and keys are not in llama.cpp's order."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for published, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        name = names.get_name(published, try_suffixes=[".weight"])
        if tensor.dim() == 2 and dtype == torch.bfloat16:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.to(dtype if tensor.dim() == 2 else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    for name, dtype in {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}.items():
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model.gguf"
            write_gguf(model, dtype)
            flags = ["-p", "0", "-n", str(args.tokens), "-t", str(os.cpu_count()), "-r", "3", "-o", "json"]
            done = subprocess.run(["llama-bench", "-m", model, *flags], capture_output=True, check=True)
        print(json.dumps({"weights": name, "rate": max(json.loads(done.stdout)[0]["samples_ts"])}))


if __name__ == "__main__":
    main()
