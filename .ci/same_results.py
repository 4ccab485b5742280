"""Shows that a change has kept every result: `same_results.py BINARY_BEFORE BINARY_AFTER [PART_OF_A_CASE]`.

Each case runs under both binaries. Its files must be the same to the bit, apart from real time. The second binary
must also finish a run that the first has stopped halfway, with that result.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
FILES = ["config.toml", "metrics.csv", "model.safetensors", "collectives.json", "timeline.json", "summary.json"]
REAL_TIME = re.compile(r"wall_seconds|_per_second$")
STOP = "--stop-after 23"

FAILING = "--set cluster.failure_rate=0.02 --set cluster.downtime=7 --set cluster.jitter=0.3"
LATE = "--set cluster.deadline=auto --set cluster.jitter=0.5 --set cluster.sites=2"
TEXT = f"--set data.kind=text --set data.path={EXAMPLES / 'alice.txt'} --set data.validation=0.01"
SMALL = f"{TEXT} --set model.layers=2 --set model.width=32 --set model.heads=2 --set model.context=16"
VARIANTS = [
    *(f"--set optimizer.kind={kind}" for kind in ["sgd", "adam", "rmsprop", "adagrad", "muon"]),
    *(f"--strategy ddp --set optimizer.state={place}" for place in ["host", "sharded"]),
    *(f"--set model.kind={kind} {SMALL} --set precision={it}" for kind in ["gpt", "llama"] for it in ["f32", "bf16"]),
    f"--set model.kind=gpt {SMALL} --set model.dropout=0.1 --set recompute=true",
    f"--set model.kind=llama {SMALL} --set model.kv_heads=1 --strategy muloco",
    "--set model.kind=cnn --set precision=f16",
    "--set data.micro_batches=2 --set optimizer.clip_norm=0.5 --set schedule.kind=cosine",
    "--strategy fedavg --nodes 20 --set strategy.clients_per_round=4 --set strategy.sync_every=5",
    "--set cluster.faulty_nodes=[1] --set strategy.aggregation.kind=median",
]


def run(binary: Path, arguments: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([binary, *shlex.split(arguments)], cwd=folder, check=False, capture_output=True, text=True)


def cases(binary: Path) -> Iterator[str]:
    refusal = run(binary, "plan --strategy ?", EXAMPLES).stderr
    for strategy in refusal.split("one of ")[1].split(", not")[0].split(", "):
        for cluster in ["", FAILING, LATE]:
            yield f"train --steps 65 --strategy {strategy} {cluster}"
    yield from (f"train --steps 45 {variant}" for variant in VARIANTS)
    yield from (f"evolve --steps 25 --set optimizer.kind={kind}" for kind in ["open-es", "ars", "cma-es"])
    yield "evolve --steps 25 --set env=pendulum --set optimizer.kind=nsga2"
    yield "rl --steps 30000 --nodes 2 --strategy diloco"
    yield "league --steps 25"
    for cluster in ["", FAILING, LATE]:
        yield f"plan --json --params 1e9 --nodes 8 --steps 3000 {cluster}"
    yield f"plan --json {EXAMPLES / 'llama-1b.toml'}"


def without_real_time(text: str) -> object:
    return json.loads(text, object_hook=lambda table: {k: v for k, v in table.items() if not REAL_TIME.search(k)})


def results(commands: list[tuple[Path, str]]) -> dict[str, object]:
    """What these commands leave in an empty folder, and how the last ends."""
    with tempfile.TemporaryDirectory() as name:
        for binary, arguments in commands:
            ending = run(binary, arguments, Path(name))
            if ending.returncode != 0:
                return {"error": ending.stderr}
        found: dict[str, object] = {"output": ending.stdout} if "--json" in arguments else {}
        for file in (Path(name, "run", file) for file in FILES):
            if file.exists():
                found[file.name] = without_real_time(file.read_text()) if file.suffix == ".json" else file.read_bytes()
        return found


def main() -> int:
    before, after = (Path(name).resolve() for name in sys.argv[1:3])
    chosen = [case for case in cases(before) if "".join(sys.argv[3:]) in case]
    failed = 0
    for case in chosen:
        is_plan = case.startswith("plan")
        command = f"{case} --device cpu" + ("" if is_plan else " --out run")
        expected = results([(before, command)])
        outcomes = {"whole": results([(after, command)])}
        if not is_plan and "error" not in expected:
            outcomes["resumed"] = results([(before, f"{command} {STOP}"), (after, "resume run")])
        differences = [
            f"{way} {name}"
            for way, found in outcomes.items()
            for name in sorted(expected.keys() | found.keys())
            if expected.get(name) != found.get(name)
        ]
        failed += bool(differences)
        if differences or "error" in expected:
            print(f"{case}\n  {', '.join(differences) or 'refused by both'} {expected.get('error', '')}".rstrip())
    print(f"{len(chosen) - failed} of {len(chosen)} cases are the same")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
