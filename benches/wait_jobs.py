"""The jobs that waits.py times. Each group makes its inputs in a folder, and yields a small job and a large one."""

import json
import random
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from peers import torch_jobs
from tokenizing import write_corpus
from versus import peer

EXAMPLES = Path(__file__).parent.parent / "examples"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONLY_TRAINING = {"device": "cpu", "data.kind": "synthetic", "data.validation": 0, "checkpoint.every": 0}
ONLY_READING = {"device": "cpu", "nodes": 1, "steps": 1, "data.kind": "text", "data.validation": 0}
TINY_MODEL = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.context": 128, "data.batch_size": 1}
# Under the names of `transformers`.
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "mistral": {"sliding_window": 48},
    "qwen3": {},
    "smollm3": {},
    "olmo2": {},
    "gemma3_text": {"sliding_window": 48},
    "phi3": {},
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4},
}
STRATEGIES = """ddp fedavg fedadam diloco streaming-diloco delayed-diloco eager-diloco decoupled-diloco des-loc mt-dao
    sparse-loco muloco async-diloco noloco gossip sparta sparta-diloco demo power-sgd parameter-server"""
COMPRESSIONS = "f16 bf16 fp8 fp4 int8 int4 int2 sign top-k"
# The sizes of an MLP, its nodes, and its steps.
FLEETS = {"small": ([200, 96, 10], 6, 400), "large": ([1200, 1200, 1200, 10], 4, 20)}
BATCH = 48


@dataclass
class Job:
    name: str
    size: str
    command: str
    # Files, folders, or the settings of a configuration file.
    inputs: list[Path] | dict[str, Any]
    peer_name: str = ""
    # It is given a path to write to. If it returns seconds, those count and not the time of the call.
    peer: Callable[[Path], float | None] | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    # Untimed, before each run.
    prepare: Callable[[], object] = lambda: None


# Trains under these settings, untimed, and gives the run's folder.
Train = Callable[[dict[str, Any]], Path]


def published(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


def ignoring_path(work: Callable[..., None], *arguments: object) -> Callable[[Path], None]:
    return lambda _: work(*arguments)


def models(_: Path, train: Train) -> Iterator[Job]:
    for size, name in [("small", CHAT_MODEL), ("large", "openai-community/gpt2")]:
        model = published(name)
        first_token = ignoring_path(torch_jobs.first_token, model)
        yield Job("Load a model", size, "sample", [model], "transformers", first_token, {"tokens": 1, "device": "cpu"})
        adapted = {"model.init": str(model), "model.lora.rank": 8, "model.context": 8, "data.batch_size": 1}
        run = train(ONLY_READING | adapted | {"data.path": str(EXAMPLES / "alice.txt")})
        yield Job("Export", size, "export", [run], "transformers", partial(torch_jobs.export, model))


def texts(folder: Path, _: Train) -> Iterator[Job]:
    model = published(CHAT_MODEL)
    settings = ONLY_READING | TINY_MODEL | {"data.tokenizer": str(model)}
    for size, megabytes in [("small", 1), ("large", 20)]:
        prose = folder / f"{size}.txt"
        write_corpus(prose, megabytes)
        tokenize = ignoring_path(torch_jobs.tokenize, model, prose)
        yield Job("Tokenize", size, "train", settings | {"data.path": str(prose)}, "tokenizers", tokenize)

        lines = prose.read_text().splitlines()[3::4]
        chance = random.Random(0)
        chats = folder / f"{size}.jsonl"
        with chats.open("w") as file:
            for _turn in range(1000 * megabytes):
                messages = [{"role": role, "content": chance.choice(lines)[:70]} for role in ["user", "assistant"]]
                print(json.dumps({"messages": messages}), file=file)
        tokenize = ignoring_path(torch_jobs.tokenize_conversations, model, chats)
        yield Job("Conversations", size, "train", settings | {"data.path": str(chats)}, "transformers", tokenize)


def families(folder: Path, _: Train) -> Iterator[Job]:
    for size, width, context, steps in [("small", 96, 80, 20), ("large", 384, 320, 3)]:
        shape = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 6, "vocab_size": 20 * width}
        shape |= {"num_key_value_heads": 2, "head_dim": width // 6, "max_position_embeddings": 512}
        tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
        for family, own in FAMILIES.items():
            widths = {} if family == "gpt2" else {"intermediate_size": 2 * width, "moe_intermediate_size": width // 2}
            model = folder / f"{family}-{size}"
            torch_jobs.save_random_model(model, family, **shape, **tokens, **widths, **own)
            settings = {"model.init": str(model), "model.context": context, "data.batch_size": 3, "steps": steps}
            work = partial(torch_jobs.train_decoder, model, 2, steps, 3, context)
            yield Job(f"Train `{family}`", size, "train", ONLY_TRAINING | settings | {"nodes": 2}, "transformers", work)


def of_fleet(sizes: list[int], nodes: int, steps: int) -> dict[str, Any]:
    shape = {"data.features": sizes[0], "model.hidden": sizes[1:-1], "data.batch_size": BATCH}
    return ONLY_TRAINING | shape | {"nodes": nodes, "steps": steps}


def strategies(_: Path, _train: Train) -> Iterator[Job]:
    variants = [(f"`{kind}`", kind, {"strategy.kind": kind}) for kind in STRATEGIES.split()]
    variants.append(("`muloco`, beside Muon in `f32`", "muloco-f32", {"strategy.kind": "muloco"}))
    for kind in COMPRESSIONS.split():
        variants.append((f"`ddp` in `{kind}`", kind, {"strategy.kind": "ddp", "strategy.compression.kind": kind}))
    for size, (sizes, nodes, steps) in FLEETS.items():
        for name, method, strategy in variants:
            # Its products outweigh the model's many times.
            fleet = sizes, nodes, steps // 10 if method in torch_jobs.MUONS else steps
            work = partial(torch_jobs.train_perceptrons, *fleet, BATCH, method)
            peer_name = "PyTorch" if method in torch_jobs.EXCHANGES else "PyTorch, no exchange"
            yield Job(name, size, "train", of_fleet(*fleet) | strategy, peer_name, work)


def checkpoints(folder: Path, train: Train) -> Iterator[Job]:
    for size, (sizes, nodes, steps) in FLEETS.items():
        settings = of_fleet(sizes, nodes, steps // 4) | {"checkpoint.every": 1}
        work = partial(torch_jobs.train_with_checkpoints, sizes, nodes, steps // 4, BATCH)
        yield Job("Save each step", size, "train", settings, "PyTorch, safetensors", work)

        saved, resumed = train(of_fleet(sizes, nodes, 1)), folder / "resumed"
        torch_jobs.train_with_checkpoints(sizes, nodes, 1, BATCH, folder / size)
        work = partial(torch_jobs.resume_for_a_step, sizes, nodes, BATCH, folder / size / "0.safetensors")
        copy = partial(replace_folder, resumed, saved)
        yield Job("Resume for a step", size, "resume", [resumed], "PyTorch, safetensors", work, {"steps": 2}, copy)


def replace_folder(folder: Path, original: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)


def studies(_: Path, train: Train) -> Iterator[Job]:
    for size, nodes, runs, steps in [("small", 8, 3, 200), ("large", 1000, 12, 10_000)]:
        real = [EXAMPLES / "llama-1b.toml"]
        yield Job("`plan`", size, "plan", real, flags={"nodes": nodes})
        sample = {"data.path": str(EXAMPLES / "alice.txt")}
        yield Job(
            "`advise`, on 1 s", size, "advise", real, flags={"nodes": min(nodes, 64), "budget": "1s", "set": sample}
        )
        logged = {"device": "cpu", "steps": steps, "log.every": 1, "eval.every": steps // 10, "checkpoint.every": 0}
        folders = [train(logged | {"seed": seed}) for seed in range(runs)]
        yield Job("`report`", size, "report", folders, "pandas, Matplotlib", partial(torch_jobs.report, folders))


def control(_: Path, train: Train) -> Iterator[Job]:
    """The peers' times follow from their steady rates, without their start or their compiling."""

    def evosax(population: int, env_steps: int, _: Path) -> float:
        flags = ["--stepping", "raw", "--pop", population, "--generations", 5, "--repeats", 3]
        return env_steps / max(float(it["live_steps_per_s"]["median"]) for it in peer("evosax_loop.py", *flags)[1:])

    def sb3(env_steps: int, _: Path) -> float:
        return env_steps / float(peer("sb3_ppo.py", "--steps", 10_240)[0]["env_steps_per_second"])

    for size, population, env_steps in [("small", 96, 10_240), ("large", 1536, 204_800)]:
        settings = {"command": "evolve", "device": "cpu", "population": population, "generations": 100}
        played = json.loads((train(settings) / "summary.json").read_text())["env_steps"]
        yield Job("`evolve`", size, "evolve", settings, "evosax", partial(evosax, population, played))
        settings = {"command": "rl", "device": "cpu", "env_steps": env_steps}
        yield Job("`rl`", size, "rl", settings, "Stable-Baselines3", partial(sb3, env_steps))


GROUPS = {group.__name__: group for group in (models, texts, families, strategies, checkpoints, studies, control)}
