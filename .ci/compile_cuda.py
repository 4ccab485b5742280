"""Compiles every kernel for some NVIDIA cards, down to machine code, and looks at that code."""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import cpu_count
from pathlib import Path

from emulated_card import Card

CAPABILITIES = [75, 80, 89, 90, 120]
# ptxas lets a few small kernels spill so that more workgroups fit, and CubeCL cannot tell it not to.
ALLOWED_SPILL = 32
MULTIPLIES = re.compile(r"product_kernel|attention_kernel|(query|key)_gradient_kernel")
NEEDS_TENSOR_CORES = re.compile(r"^(hopper|mma|fragments|ptx)_")
# These have a form with tensor cores and one without.
PORTABLE_ATTENTION = ["attention_kernel", "query_gradient_kernel", "key_gradient_kernel"]
# One block has all the shapes of a large model.
LARGE = """nodes=1 steps=1 eval.every=0 data.kind=synthetic data.validation=0 data.batch_size=8
    model.layers=1 model.context=1024 precision=bf16"""
LARGE_MODELS = [
    "model.kind=gpt data.vocab=50304 model.width=768 model.heads=12",
    "model.kind=llama data.vocab=49152 model.width=576 model.heads=9 model.kv_heads=3 model.mlp_width=1536",
]


@dataclass
class Kernel:
    name: str
    registers: int
    has_tensor_cores: bool
    faults: list[str]


def inner_loop(machine_code: str) -> list[str]:
    """The instructions of the shortest loop that multiplies."""
    loops = []
    for jump in re.finditer(r"BRA[^;]*`\((\.L_\w+)\)", machine_code):
        start = machine_code.find(f"{jump[1]}:")
        loops.append(re.findall(r"\*/\s+(?:@!?U?P\d )?([A-Z]+)", machine_code[start : jump.end()]))
    return min((loop for loop in loops if "HMMA" in loop), key=len, default=[])


def assemble(ptx: Path, tools: Path) -> Kernel:
    text = ptx.read_text()
    name = ptx.stem.rpartition("-")[0]
    target = re.findall(r"\.target (\w+)", text)[0]
    cubin = ptx.with_suffix(".cubin")
    command: list[str | Path] = [tools / "ptxas", "-v", f"-arch={target}", ptx, "-o", cubin]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    faults = []
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    if spilled > (0 if MULTIPLIES.search(name) else ALLOWED_SPILL):
        faults.append(f"spills {spilled} bytes")
    has_tensor_cores = "mma.sync" in text or "wgmma.mma_async" in text
    if NEEDS_TENSOR_CORES.search(name) and not has_tensor_cores:
        faults.append("has no tensor-core instruction")
    if name.startswith("mma_product"):
        loop = inner_loop(subprocess.check_output([tools / "nvdisasm", "--print-code", cubin], text=True))
        # For each step, of which ptxas may put several into the loop: 64 products on 16 `ldmatrix`,
        # 8 asynchronous copies, and no generic, local or global load.
        counts = {it: loop.count(it) for it in ["HMMA", "LDSM", "LDGSTS", "LD", "LDL", "LDG"]}
        steps = max(counts["HMMA"] // 64, 1)
        if list(counts.values()) != [64 * steps, 16 * steps, 8 * steps, 0, 0, 0]:
            faults.append(f"has {counts} in its inner loop")
    return Kernel(name, max(map(int, re.findall(r"Used (\d+) registers", report))), has_tensor_cores, faults)


def write_ptx(card: Card) -> None:
    """The card computes nothing, so checks miss. But each must get as far as its result."""
    family = "hopper" if card.capability == 90 else "mma" if card.capability >= 80 else "fragments"
    checks = card.json("check", "--only=with")["checks"]
    checks += card.json("check", MANYNODE_KERNELS=family)["checks"]
    failures = [f"{check['name']}: {check['failure']}" for check in checks if check["failure"]]
    if failures:
        sys.exit("\n".join(failures))
    for model in LARGE_MODELS:
        card.train(f"{LARGE} {model}", MANYNODE_KERNELS=family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manynode", type=Path)
    parser.add_argument("emulator", type=Path, help="the folder of its libcuda.so")
    parser.add_argument("packages", type=Path, help="where pip has put NVIDIA's, for CUDA 13")
    parser.add_argument("--cards", type=int, nargs="+", default=CAPABILITIES)
    args = parser.parse_args()

    def prove(capability: int) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            variables = {"EMULATED_IDLE": "1", "EMULATED_PTX": folder}
            write_ptx(Card(args.manynode, args.emulator, args.packages, capability, Path(folder), variables))
            kernels = [assemble(ptx, args.packages / "nvidia/cu13/bin") for ptx in sorted(Path(folder).glob("*.ptx"))]
        on_cores = [kernel.name for kernel in kernels if kernel.has_tensor_cores]
        registers = max(kernel.registers for kernel in kernels)
        print(
            f"sm_{capability}: {len(kernels)} kernels, {len(on_cores)} on tensor cores, {registers} registers at most"
        )
        faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in kernel.faults]
        for name in PORTABLE_ATTENTION:
            if not any(it.startswith(name) for it in on_cores):
                faults.append(f"no {name} uses tensor cores")
        return [f"sm_{capability}: {fault}" for fault in faults]

    with ThreadPoolExecutor(cpu_count()) as pool:
        faults = [fault for of_card in pool.map(prove, args.cards) for fault in of_card]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
