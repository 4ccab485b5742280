"""What a user of `--features cuda` meets, on an emulated card: missing parts, `check`, and a faulty card."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from emulated_card import Card, flags

FEW_CHECKS = "--only=awkward linear in bf16,heads of 40 in bf16"
LLAMA = """nodes=2 steps=2 precision=bf16 optimizer.kind=sgd optimizer.lr=0.5 data.kind=synthetic data.validation=0
    data.batch_size=2 model.kind=llama model.layers=1 model.width=128 model.heads=2 model.context=80"""


def require(holds: bool, what: str, shown: object = "") -> None:
    if not holds:
        sys.exit(f"it is not so that {what}\n{shown}")
    print(what)


def prove_refusals(card: Card) -> None:
    cases = {
        "driver is not installed": replace(card, emulator=card.folder),
        "NVRTC, CUDA's compiler, was not found; run `pip install": replace(card, packages=card.folder),
        "the driver offers CUDA 12.4, and so is too old": replace(card, variables={"EMULATED_DRIVER": "12040"}),
        "no longer knows this card": replace(card, capability=70),
    }
    for reason, lacking in cases.items():
        listed, refused = lacking.run("devices"), lacking.run("train", "--device=cuda")
        automatic = lacking.run("train", "--steps=2", "--json")
        is_said = reason in listed.stdout and reason in refused.stderr and refused.returncode == 2
        is_on_cpu = automatic.returncode == 0 and json.loads(automatic.stdout)["device"].startswith("cpu")
        require(is_said and is_on_cpu, f'"{reason}" is said, and the CPU trains', (listed, refused, automatic))


def prove_advice(card: Card) -> None:
    """The packages for an old driver are installed as told, and then taken before newer ones."""
    old = replace(card, variables={"EMULATED_DRIVER": "12040"})
    command = old.run("devices").stdout.split("`")[1]
    subprocess.run([sys.executable, "-m", *shlex.split(command), "--quiet"], check=True)
    prove_checks(old, FEW_CHECKS)


def prove_checks(card: Card, *words: str) -> None:
    report = card.json("check", *words)
    missed = [check for check in report["checks"] if not check["passed"]]
    what = f"{len(report['checks'])} checks pass on sm_{card.capability}, with {report['device']['driver']}"
    require(not missed, what, missed)


def prove_training(card: Card) -> None:
    expected = json.loads(card.run("train", "--json", "--device=cpu", *flags(LLAMA)).stdout)["train_loss"]
    for skipped, missing in [("nothing", []), ("ldmatrix", ["mma"]), ("wmma.load", [])]:
        done = card.run("train", "--json", "--device=cuda", *flags(LLAMA), EMULATED_SKIP=skipped)
        said = [family for family in ["mma", "fragments"] if f"with the kernels `{family}`" in done.stderr]
        is_right = done.returncode == 0 and abs(json.loads(done.stdout)["train_loss"] - expected) < 5e-3
        what = f"a card that skips {skipped} gives the CPU's loss, and passes over {missing or 'no family'}"
        require(is_right and said == missing, what, done)
    faulty = card.run("check", "--device=cuda", "--only=large linear in bf16", EMULATED_SKIP="ldmatrix")
    require(faulty.returncode == 1 and faulty.stdout.count("MISSED") == 1, "`check` shows the faulty family", faulty)
    turing = replace(card, capability=75).run("train", "--device=cuda", *flags(LLAMA))
    require("`bf16` uses no tensor cores" in turing.stderr, "sm_75 says that bf16 has no tensor cores", turing)


def prove_cache(card: Card) -> None:
    idle = {"EMULATED_IDLE": "1", "MANYNODE_KERNELS": "mma", "MANYNODE_CACHE": str(card.folder / "cache")}

    def start() -> tuple[float, dict[Path, int]]:
        before = time.monotonic()
        card.train(LLAMA, **idle)
        files = (card.folder / "cache/kernels").iterdir()
        return time.monotonic() - before, {file: file.stat().st_mtime_ns for file in files}

    (cold, written), (warm, kept) = start(), start()
    require(written == kept != {}, f"{len(kept)} kernels are kept: a start takes {cold:.1f} s, and then {warm:.1f} s")
    damaged = next(iter(kept))
    whole = damaged.read_text()
    damaged.write_text(whole.replace(".entry", ".entrz"))
    start()
    require(damaged.read_text() == whole, "a damaged kernel is compiled again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manynode", type=Path)
    parser.add_argument("emulator", type=Path, help="the folder of its libcuda.so")
    parser.add_argument("packages", type=Path, help="where pip has put NVIDIA's, for CUDA 13")
    parser.add_argument("other_packages", type=Path, nargs="*", help="other ways to have NVRTC and its headers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        card = Card(args.manynode, args.emulator, args.packages, 89, Path(folder))
        prove_refusals(card)
        prove_cache(card)
        prove_training(card)
        prove_checks(card)
        prove_checks(replace(card, capability=75), "--only=fragments")
        for packages in args.other_packages:
            prove_checks(replace(card, packages=packages), FEW_CHECKS)
        prove_advice(card)


if __name__ == "__main__":
    main()
