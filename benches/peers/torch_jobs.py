"""The jobs of waits.py, as users would write them with PyTorch, transformers and pandas, on the CPU."""

import json
import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas
import torch
import transformers
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(model: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def save_random_model(folder: Path, model_type: str, **config: Any) -> None:
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config)).save_pretrained(folder)


def first_token(model: Path) -> None:
    prompt = AutoTokenizer.from_pretrained(model)("\n", return_tensors="pt")
    load(model).generate(**prompt, max_new_tokens=1, pad_token_id=0)


def export(model: Path, out: Path) -> None:
    load(model).save_pretrained(out)
    AutoTokenizer.from_pretrained(model).save_pretrained(out)
    flush(out.iterdir())


def tokenize(model: Path, corpus: Path) -> None:
    Tokenizer.from_file(str(model / "tokenizer.json")).encode_batch_fast(corpus.read_text().splitlines(keepends=True))


def tokenize_conversations(model: Path, corpus: Path) -> None:
    """It does not find the answers' tokens, as manynode must."""
    conversations = [json.loads(line)["messages"] for line in corpus.read_text().splitlines()]
    AutoTokenizer.from_pretrained(model).apply_chat_template(conversations)


def train_decoder(model: Path, nodes: int, steps: int, batch: int, context: int, out: Path) -> None:
    """The nodes exchange nothing. Like manynode, it ends by saving their state, and the model."""
    replicas = [load(model).train() for _ in range(nodes)]
    optimizers = [torch.optim.AdamW(replica.parameters(), fused=True) for replica in replicas]
    for _ in range(steps):
        for replica, optimizer in zip(replicas, optimizers, strict=True):
            tokens = torch.randint(replica.config.vocab_size, (batch, context))
            replica(tokens, labels=tokens, use_cache=False).loss.backward()
            step([optimizer])
    replicas[0].save_pretrained(out)
    flush(out.iterdir())
    save(state_of(optimizers), out / "state.safetensors")


def step(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def state_of(optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, Tensor]:
    """The weights and their moments."""
    pairs = [pair for optimizer in optimizers for pair in optimizer.state.items()]
    tensors = [tensor for weight, state in pairs for tensor in (weight.data, *state.values())]
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file)
    flush([file])


def power_sgd(gradients: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """Of rank two, with error feedback."""
    if not state:
        state |= {"q": torch.randn(gradients[0].shape[1], 2), "errors": torch.zeros_like(torch.stack(gradients))}
    errors = state["errors"]
    for error, gradient in zip(errors, gradients, strict=True):
        error += gradient
    basis = torch.linalg.qr((errors @ state["q"]).mean(0)).Q
    state["q"] = (basis.T @ errors).mean(0).T
    estimate: Tensor = basis @ state["q"].T
    errors -= estimate
    return estimate


def demo(gradients: list[Tensor], state: dict[str, Tensor]) -> Tensor:
    """The 32 largest coefficients of each tile. Any orthogonal matrix costs what the cosine transform does."""
    if not state:
        sides = [max(side for side in range(1, 65) if whole % side == 0) for whole in gradients[0].shape]
        left, right = (torch.linalg.qr(torch.randn(side, side)).Q for side in sides)
        state |= {"left": left, "right": right, "errors": torch.zeros_like(torch.stack(gradients))}
    left, right = state["left"], state["right"]
    total = torch.zeros(())
    for error, gradient in zip(state["errors"], gradients, strict=True):
        tiles = error.mul_(0.999).add_(gradient).unfold(0, len(left), len(left)).unfold(1, len(right), len(right))
        sent = largest((left @ tiles @ right.T).flatten(2), 32).view(tiles.shape)
        tiles -= left.T @ sent @ right
        total = total + sent
    return (left.T @ total @ right).sign().transpose(1, 2).reshape(gradients[0].shape)


def top_k(gradients: list[Tensor], _: dict[str, Tensor]) -> Tensor:
    """Three in a hundred of each row."""
    return torch.stack([largest(it, it.shape[1] * 3 // 100) for it in gradients]).mean(0)


def largest(values: Tensor, count: int) -> Tensor:
    places = values.abs().topk(count, sorted=False).indices
    return torch.zeros_like(values).scatter_(-1, places, values.gather(-1, places))


# What the nodes step with, from their gradients of one matrix.
EXCHANGES = {"power-sgd": power_sgd, "demo": demo, "top-k": top_k}


class Muon(torch.optim.Optimizer):  # type: ignore[misc]
    """In `f32`, as manynode's. PyTorch's own multiplies in `bf16`, which wins only where a processor has that."""

    def step(self) -> None:
        for weight in self.param_groups[0]["params"]:
            if "velocity" not in self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocity = self.state[weight]["velocity"]
            direction = velocity.mul_(0.95).add_(weight.grad)
            wide = direction.T if len(direction) > direction.shape[1] else direction
            x = wide / wide.norm().clamp_min(1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.data.sub_(x if wide is direction else x.T, alpha=0.02)


MUONS = {"muloco": torch.optim.Muon, "muloco-f32": lambda weights: Muon(weights, {})}


class Perceptrons:
    """Unless `method` is among the exchanges, its nodes exchange nothing, so no strategy in PyTorch is faster."""

    def __init__(self, sizes: list[int], nodes: int, method: str = "") -> None:
        def build() -> nn.Sequential:
            layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
            return nn.Sequential(*layers[:-1])

        def optimizers(replica: nn.Sequential) -> list[torch.optim.Optimizer]:
            if method == "demo":
                return [torch.optim.SGD(replica.parameters(), fused=True)]
            hidden = [layer.weight for layer in replica[:-1:2]] if method in MUONS else []
            others = [tensor for tensor in replica.parameters() if all(tensor is not it for it in hidden)]
            return [torch.optim.AdamW(others, fused=True), *([MUONS[method](hidden)] if hidden else [])]

        self.replicas = [build() for _ in range(nodes)]
        self.optimizers = [optimizers(replica) for replica in self.replicas]
        self.exchange = EXCHANGES.get(method)
        self.states: list[dict[str, Tensor]] = [{} for _ in sizes[1:]]
        self.inputs = torch.randn(4096, sizes[0])
        self.labels = torch.randint(sizes[-1], (4096,))

    def train(self, steps: int, batch: int) -> None:
        for _ in range(steps):
            for replica, optimizers in zip(self.replicas, self.optimizers, strict=True):
                rows = torch.randint(len(self.inputs), (batch,))
                nn.functional.cross_entropy(replica(self.inputs[rows]), self.labels[rows]).backward()
                if not self.exchange:
                    step(optimizers)
            if self.exchange:
                for layer, state in enumerate(self.states):
                    weights = [replica[2 * layer].weight for replica in self.replicas]
                    shared = self.exchange([weight.grad for weight in weights], state)
                    for weight in weights:
                        weight.grad = shared
                step(optimizer for of_node in self.optimizers for optimizer in of_node)

    def state(self) -> dict[str, Tensor]:
        return state_of(optimizer for of_node in self.optimizers for optimizer in of_node)

    def restore(self, file: Path) -> None:
        saved = load_file(file)
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])

    def finish(self, out: Path) -> None:
        """Saves what manynode does at the end of a run."""
        out.mkdir()
        save(self.state(), out / "state.safetensors")
        save(self.replicas[0].state_dict(), out / "model.safetensors")


def train_perceptrons(sizes: list[int], nodes: int, steps: int, batch: int, method: str, out: Path) -> None:
    fleet = Perceptrons(sizes, nodes, method)
    fleet.train(steps, batch)
    fleet.finish(out)


def train_with_checkpoints(sizes: list[int], nodes: int, steps: int, batch: int, out: Path) -> None:
    out.mkdir()
    fleet = Perceptrons(sizes, nodes)
    for number in range(steps):
        fleet.train(1, batch)
        save(fleet.state(), out / f"{number}.safetensors")
        (out / f"{number - 2}.safetensors").unlink(missing_ok=True)
    save(fleet.replicas[0].state_dict(), out / "model.safetensors")


def resume_for_a_step(sizes: list[int], nodes: int, batch: int, checkpoint: Path, out: Path) -> None:
    """Its step comes first, since that makes the optimizers' state."""
    fleet = Perceptrons(sizes, nodes)
    fleet.train(1, batch)
    fleet.restore(checkpoint)
    fleet.finish(out)


def report(runs: list[Path], out: Path) -> None:
    figure = Figure()
    tables = [pandas.read_csv(run / "metrics.csv") for run in runs]
    for plot, column in zip(figure.subplots(3), ["step", "sim_seconds", "bytes_sent"], strict=True):
        for table in tables:
            plot.plot(table[column], table["train_loss"])
    figure.savefig(out, format="svg")


def flush(files: Iterable[Path]) -> None:
    """manynode's files are on the disk when it ends."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
