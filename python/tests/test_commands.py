"""Each function against its command."""

import inspect
import re
from pathlib import Path

import manynode
import numpy
import pytest
from manynode._call import Overrides
from support import PACKAGED, ROOT, SMALL, SMALL_FLAGS, TINY_GPT, command, printed, results_in

COMMANDS = re.findall(r"^  ([a-z]+)  ", command("help", program=PACKAGED).stdout, re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("help", "completions")])
def test_a_command_is_a_function_with_a_keyword_for_each_flag(name: str) -> None:
    keywords = set(inspect.signature(getattr(manynode, "evaluate" if name == "eval" else name)).parameters)
    if "overrides" in keywords:
        keywords |= Overrides.__optional_keys__
    flags = re.findall(r"^ +--([a-z-]+)", command(f"help {name}", program=PACKAGED).stdout, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in flags} - keywords == {"json"}


def test_the_main_job_has_the_same_bits_from_python_from_the_packaged_command_and_from_the_binary() -> None:
    settings = ROOT / "examples/alice.toml"
    flags = "--device cpu --steps 21 --seeds 2 --set data.validation=0.001 --set model.width=8"
    small = {"data.validation": 0.001, "model.width": 8}
    study = manynode.compare(settings, device="cpu", steps=21, seeds=2, set=small, out="python")
    packaged = command(f"compare {flags} --out packaged", settings, program=PACKAGED)
    binary = command(f"compare {flags} --out binary", settings)
    assert results_in("python") == results_in("packaged") == results_in("binary")
    assert f"{study}\n" == packaged.stdout == binary.stdout


def test_a_dict_trains_as_flags_do_and_a_stopped_run_resumes_to_the_same_bits() -> None:
    whole = printed(f"train {SMALL_FLAGS} --out whole")
    stopped = manynode.train(SMALL, stop_after=10)
    assert (stopped.summary["status"], stopped.folder) == ("stopped", Path("runs/diloco-001").absolute())
    run = manynode.resume(stopped)
    assert run.summary["val_loss"] == whole["val_loss"]
    assert results_in(run) == results_in("whole")
    assert manynode.resume(run, steps=30).summary["steps"] == 30


@pytest.mark.parametrize(("name", "steps"), [("evolve", 1), ("rl", 1024), ("league", 2)])
def test_other_kinds_of_run_have_their_commands_bits(name: str, steps: int) -> None:
    rows: list[dict[str, float]] = []
    run = getattr(manynode, name)(device="cpu", steps=steps, callback=rows.append)
    printed(f"{name} --device cpu --steps {steps} --out command")
    assert results_in(run) == results_in("command")
    assert len(rows) == len(run.metrics)


def test_a_sweep_takes_lists_text_and_arrays() -> None:
    sweep = {"model.hidden": [[4], [4, 4]], "model.activation": ["tanh"], "diloco:optimizer.lr": numpy.float32([0.01])}
    study = manynode.compare(SMALL, strategies=["ddp", "diloco"], sweep=sweep)
    rows = printed(
        f"compare {SMALL_FLAGS} --strategies ddp,diloco --sweep model.hidden=[4],[4,4] "
        "--sweep model.activation=tanh --sweep diloco:optimizer.lr=0.01"
    )
    assert [(row["label"], row["val_loss"]) for row in study] == [(row["label"], row["val_loss"]) for row in rows]


def test_tuning_finds_what_the_command_finds() -> None:
    study = manynode.tune(
        SMALL, strategies="ddp", trials=3, seeds=1, range={"optimizer.lr": (1e-3, 1e-1)}, time_budget=60
    )
    rows = printed(
        f"tune {SMALL_FLAGS} --strategies ddp --trials 3 --seeds 1 --range optimizer.lr=1e-3..1e-1 --time-budget 60s"
    )
    assert [(row["settings"], row["val_loss"]) for row in study] == [(row["settings"], row["val_loss"]) for row in rows]
    assert study.page is not None and study.page.is_file()


def test_plans_forecasts_and_calibrations_are_those_of_the_commands() -> None:
    plan = manynode.plan(
        {"nodes": 8}, params=1e9, strategies=["ddp", "diloco"], sweep={"cluster.latency": ["1ms", "1s"]}
    )
    assert plan == printed("plan --nodes 8 --params 1B --strategies ddp,diloco --sweep cluster.latency=1ms,1s")
    losses = ROOT / "examples/losses.csv"
    assert manynode.forecast(losses, params="10B") == printed("forecast --params 10B", losses)
    measured = ROOT / "tests/reference/clusters/diloco-measured.csv"
    assert manynode.calibrate(measured, out="rig.toml") == printed("calibrate", measured)
    assert list(Path().iterdir()) == [Path("rig.toml")]


def test_advice_has_a_configuration_for_each_row() -> None:
    real = TINY_GPT | {"steps": 40, "cluster.step_time": "1 s"}
    advice = manynode.advise(real, strategies="diloco", budget=3600)
    assert {row["strategy"] for row in advice} == {"ddp", "diloco"}
    assert manynode.inspect(advice[0]["config"])["settings"]["strategy"]["kind"] == advice[0]["strategy"]
    assert advice.page == advice.folder / "advice.html"


def test_saved_runs_are_scored_described_reported_and_averaged() -> None:
    runs = [manynode.train(SMALL, seed=seed) for seed in range(2)]
    assert manynode.evaluate(runs[0], device="cpu")["val_loss"] == pytest.approx(runs[0].summary["val_loss"])
    assert manynode.inspect(runs[0]) == printed("inspect", runs[0].folder)
    slow = manynode.report(runs, set={"cluster.bandwidth": "1 kbit/s"}, out="slow.html")
    assert slow == printed("report --set cluster.bandwidth=1kbit/s", *[run.folder for run in runs])
    assert manynode.average(runs, "mean.safetensors")["files"] == 2


def test_a_language_model_is_sampled_and_exported() -> None:
    run = manynode.train(TINY_GPT)
    sample = manynode.sample(run, "--Alice", tokens=5, seed=3, top_k=4)
    assert sample == printed("sample --prompt=--Alice --tokens 5 --seed 3 --top-k 4", run.folder)
    assert str(sample) == sample["text"]
    assert "config.json" in manynode.export(run, "exported", dtype="bf16", shard_size=10**6)["files"]


def test_the_machine_is_listed_checked_and_measured() -> None:
    assert manynode.devices() == printed("devices", program=PACKAGED)
    assert manynode.check(device="cpu", only="outer step")["passed"]
    assert manynode.bench(device="cpu", only=["mlp"], seconds=0.01, nodes=1)["workloads"]
