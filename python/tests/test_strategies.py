"""A strategy in Python under every command."""

import dataclasses
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, ClassVar, Literal

import manynode
import numpy as np
import pytest
from manynode import Compression, Fleet, Network
from own_strategies import SMALL, Diloco, Elastic, assert_same, probing, train
from support import TINY_GPT


@dataclasses.dataclass
class Delayed(manynode.Communication):
    """It has every kind of state, draws, and an exchange under way in each checkpoint."""

    fails_at: ClassVar[list[int]] = []

    def start(self, fleet: Fleet) -> None:
        fleet.state.create("anchor", "per-node", fleet.initial_params())
        fleet.state.create("rounds", "shared", [0])

    def before_local_step(self, fleet: Fleet) -> None:
        fleet.gradients += 0.01 * fleet.noise(fleet.key("noise").at(fleet.step), per_node=True)

    def is_due(self, step: int) -> bool:
        return step % 2 == 0

    def communicate(self, fleet: Fleet, network: Network) -> None:
        self.finish(fleet, network)
        fleet.state["rounds"] += 1
        if fleet.step in self.fails_at:
            raise LookupError("the user's own mistake")
        change = fleet.params - fleet.state["anchor"]
        network.start_mean("change", change, compression=Compression("sign", error_feedback=True))
        fleet.state["anchor"] = fleet.params

    def finish(self, fleet: Fleet, network: Network) -> None:
        if "change" in fleet.state:
            fleet.params += network.finish_mean("change") / fleet.state["rounds"]


def test_a_resumed_run_is_the_whole_run() -> None:
    stopped = train(Delayed(), stop_after=5)
    assert_same(manynode.resume(stopped.folder, strategy=Delayed(), progress=False), train(Delayed()))


def test_an_exception_comes_back_with_its_traceback_and_leaves_the_checkpoint(monkeypatch: pytest.MonkeyPatch) -> None:
    with monkeypatch.context() as patch:
        patch.setattr(Delayed, "fails_at", [8])
        with pytest.raises(LookupError, match="own mistake") as error:
            train(Delayed(), {"checkpoint.every": 3}, out="run")
        with pytest.raises(LookupError, match="own mistake"):
            manynode.tune(SMALL, strategies=[Delayed()], trials=2, progress=False)
    assert traceback.extract_tb(error.value.__traceback__)[-1].name == "communicate"
    steps: list[float] = []
    resumed = manynode.resume("run", strategy=Delayed(), callback=lambda row: steps.append(row["step"]), progress=False)
    assert steps[0] >= 6
    assert_same(resumed, train(Delayed()))


def test_mended_code_resumes_the_run() -> None:
    def broken(self: Elastic, fleet: Fleet, network: Network) -> None:
        assert fleet.step < 9
        Elastic.communicate(self, fleet, network)

    with pytest.raises(AssertionError):
        train(type("Elastic", (Elastic,), {"communicate": broken})(), {"checkpoint.every": 4}, out="run")
    assert_same(manynode.resume("run", strategy=Elastic(), progress=False), train(Elastic()))


def test_an_exception_in_is_due_comes_back_too() -> None:
    with pytest.raises(ZeroDivisionError):
        train(Elastic(sync_every=0))
    with pytest.raises(ZeroDivisionError):
        manynode.plan(SMALL, strategies=[Elastic(sync_every=0)], progress=False)


def test_state_on_the_object_itself_is_refused() -> None:
    class Counting(manynode.Communication):
        calls = 0

        def communicate(self, fleet: Fleet, network: Network) -> None:
            self.calls += 1

    with pytest.raises(AttributeError, match="`self.calls`.*`fleet.state`"):
        train(Counting())


@dataclasses.dataclass(frozen=True)
class Varied(manynode.Communication):
    rate: float = 1
    shift: int = -1
    rule: Literal["soft", "hard"] = "soft"
    betas: tuple[float, ...] = (0.9, 0.99)
    limit: float | None = None
    is_on: bool = True
    compression: Compression = Compression("int8")  # noqa: RUF009
    seen: ClassVar[list["Varied"]] = []

    def __post_init__(self) -> None:
        if self.rate < 0:
            raise ValueError("the rate is negative")

    def communicate(self, fleet: Fleet, network: Network) -> None:
        self.seen.append(self)


def test_fields_are_settings() -> None:
    given = {"rate": 0.5, "rule": "hard", "betas": [0.5], "limit": 2, "compression": {"error_feedback": True}}
    run = train(Varied(shift=-3), {"strategy": given | {"shift": 5}, "steps": 1})
    feedback = Compression("int8", error_feedback=True)
    assert Varied.seen[-1] == Varied(0.5, -3, "hard", (0.5,), 2.0, True, feedback)
    saved = given | {"kind": "varied", "shift": -3, "is_on": True, "compression": feedback.settings}
    assert run.settings["strategy"] == saved


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"rat": 1}, "did you mean `strategy.rate`"),
        ({"shift": 0.5}, "whole number"),
        ({"rule": "firm"}, "one of soft, hard"),
        ({"rate": -1}, "the rate is negative"),
        ({"compression": {"kind": "top-k", "density": 2}}, "strategy.compression.density"),
    ],
)
def test_a_bad_setting_is_refused(table: dict[str, Any], message: str) -> None:
    with pytest.raises(manynode.SettingError, match=message):
        train(Varied(), {"strategy": table})


def test_other_settings_are_refused_on_a_resume() -> None:
    stopped = train(Elastic(pull=0.9), stop_after=5)
    with pytest.raises(manynode.SettingError, match="`strategy.pull` is 0.5 in Elastic, but 0.9 in the run"):
        manynode.resume(stopped.folder, strategy=Elastic(pull=0.5))
    for other in ("ddp", Diloco()):
        with pytest.raises(manynode.SettingError, match="but elastic in the run"):
            manynode.resume(stopped.folder, strategy=other)
    with pytest.raises(manynode.Error, match="strategy.pull"):
        manynode.resume(stopped, set={"strategy.pull": 0.2})
    assert_same(manynode.resume(stopped.folder, strategy=Elastic(), progress=False), train(Elastic(pull=0.9)))


@pytest.mark.parametrize("command", [manynode.compare, manynode.tune])
def test_a_study_does_not_reuse_the_results_of_other_code(command: Any) -> None:
    def idle(self: object, fleet: Fleet, network: Network) -> None:
        pass

    keywords = {"out": "study", "seeds": 1, "progress": False} | ({"trials": 1} if command is manynode.tune else {})
    first = command(SMALL, strategies=[Elastic()], **keywords)
    assert command(SMALL, strategies=[Elastic()], **keywords)[0]["val_loss"] == first[0]["val_loss"]
    with pytest.raises(manynode.InputError, match="code_checksum"):
        command(SMALL, strategies=[type("Elastic", (Elastic,), {"communicate": idle})()], **keywords)


def test_a_comparison_sweeps_fields_and_tells_objects_apart() -> None:
    strategies = [Elastic(), Elastic(sync_every=6), "ddp"]
    study = manynode.compare(SMALL, strategies=strategies, sweep={"strategy.pull": [0.2, 1.0]}, progress=False)
    runs = {run.summary["label"]: run for run in study.runs}
    assert sorted(runs) == ["ddp", "elastic pull=0.2", "elastic pull=1.0", "elastic-2 pull=0.2", "elastic-2 pull=1.0"]
    second = runs["elastic-2 pull=0.2"]
    assert second.summary["val_loss"] == train(Elastic(6, 0.2)).summary["val_loss"]
    assert manynode.evaluate(second, strategy=Elastic())["val_loss"] == pytest.approx(second.summary["val_loss"])
    with pytest.raises(manynode.SettingError, match="is 6 in Elastic, but 2 in the settings"):
        manynode.compare(SMALL | {"strategy.sync_every": 2}, strategies=strategies)


def test_concurrent_runs_do_not_wait_for_each_other_for_ever() -> None:
    script = f"""
import os, sys
os.environ["RAYON_NUM_THREADS"] = "6"
sys.path.insert(0, {str(Path(__file__).parent)!r})
from own_strategies import *
from support import TINY_GPT
settings = SMALL | {{"model.hidden": 600, "steps": 6}}
study = manynode.compare(settings, strategies=[Elastic(1), Diloco(1)], seeds=4, progress=False)
for run in study.runs[:1]:
    assert run.summary["val_loss"] == train(Elastic(1), settings).summary["val_loss"]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_tuning_searches_the_declared_range() -> None:
    [best] = manynode.tune(SMALL, strategies=[Elastic()], trials=4, seeds=1, out="tuned", progress=False)
    assert set(best["settings"]) == {"optimizer.lr", "strategy.pull"}
    trials = np.genfromtxt("tuned/trials.csv", delimiter=",", names=True)
    assert len(set(trials["strategypull"])) == 4
    assert all(0.1 <= pull <= 1 for pull in trials["strategypull"])


def test_a_plan_is_that_of_the_built_in_strategy_at_any_size() -> None:
    settings = {"nodes": 8, "steps": 100_000, "strategy.sync_every": 500}
    rows = manynode.plan(settings, params="10B", strategies=[Diloco(), "diloco"], progress=False)
    own, built_in = (next(row for row in rows if row["strategy"] == kind) for kind in ("python-diloco", "diloco"))
    for figure in ("bytes_sent", "sim_seconds", "collection_bytes"):
        assert own[figure] == pytest.approx(built_in[figure], rel=1e-9)


def test_a_strategy_that_reads_values_is_planned_if_it_is_small() -> None:
    class Sorting(manynode.Communication):
        def communicate(self, fleet: Fleet, network: Network) -> None:
            fleet.params = np.sort(network.all_gather(fleet.params).numpy(), axis=0)[1]

    [planned] = manynode.plan(SMALL, strategies=[Sorting()], progress=False)
    assert planned["bytes_sent"] == train(Sorting()).summary["bytes_sent"]
    with pytest.raises(manynode.SettingError, match="has_values"):
        manynode.plan({"nodes": 4}, params="1B", strategies=[Sorting()], progress=False)


def test_a_long_plan_sees_an_exchange_that_is_seldom_due() -> None:
    class Seldom(manynode.Strategy):
        def step(self, fleet: Fleet, network: Network) -> None:
            fleet.local_step()
            if fleet.step % 4000 == 0:
                network.all_reduce(fleet.params)

    [planned] = manynode.plan({"nodes": 2, "steps": 200_000}, params="1B", strategies=[Seldom()], progress=False)
    assert planned["bytes_sent"] == pytest.approx(50 * 2 * 4e9)


@pytest.mark.parametrize("strategy", [Delayed(), Diloco(3)])
def test_nodes_that_wait_off_the_device_give_the_same_bits(strategy: manynode.Communication) -> None:
    large = {"nodes": 32, "steps": 6, "model.hidden": 400}
    run = train(strategy, large | {"memory": "8 MB"})
    assert "rounds" in str(manynode.inspect(run))
    assert_same(run, train(strategy, large))


def test_a_run_goes_on_with_more_nodes() -> None:
    own, built_in = (train(it, {"strategy.sync_every": 3}, stop_after=7) for it in (Diloco(), "diloco"))
    assert_same(manynode.resume(own, nodes=6, progress=False), manynode.resume(built_in, nodes=6, progress=False))


def test_advice_takes_it_as_a_candidate() -> None:
    real = TINY_GPT | {"steps": 40, "cluster.step_time": "1 s"}
    advice = manynode.advise(real, strategies=[Elastic()], budget=3600, progress=False)
    assert {row["strategy"] for row in advice} == {"ddp", "elastic"}


def test_shared_state_takes_no_rows_that_each_node_has_alone() -> None:
    class Smuggling(manynode.Communication):
        def start(self, fleet: Fleet) -> None:
            fleet.state.create("all", "shared", np.zeros((fleet.nodes, fleet.width)))

        def communicate(self, fleet: Fleet, network: Network) -> None:
            fleet.state["all"] = network.all_gather(fleet.params)
            with pytest.raises(ValueError, match="shared state"):
                fleet.state["all"][:, :2] += fleet.params[:, :2]
            with pytest.raises(ValueError, match="shared state"):
                fleet.state["all"] = fleet.params

    assert train(Smuggling()).summary["bytes_sent"] > 0


@pytest.mark.parametrize(
    ("kept", "change"),
    [
        ([], lambda it: it.append(1)),
        ({"sums": np.zeros(3)}, lambda it: it["sums"].fill(1)),
        (np.random.default_rng(0), lambda it: it.random()),
    ],
)
def test_a_change_inside_an_attribute_is_refused(kept: object, change: Any) -> None:
    class Keeping(manynode.Communication):
        def __init__(self) -> None:
            self.kept = kept

        def communicate(self, fleet: Fleet, network: Network) -> None:
            if fleet.has_values:
                change(self.kept)

    with pytest.raises(AttributeError, match="`self.kept`"):
        train(Keeping())


@pytest.mark.parametrize("edit", [("* rate", "* rate / 2"), ("rate=0.5", "rate=0.4"), ("SCALE = 1", "SCALE = 2")])
def test_a_study_notices_an_edited_helper(edit: tuple[str, str]) -> None:
    cell = """
SCALE = 1
def pulled(rows, mean, rate=0.5):
    return rows + SCALE * (mean - rows) * rate
class Helped(manynode.Communication):
    def communicate(self, fleet, network):
        fleet.params = pulled(fleet.params, network.mean(fleet.params))
"""

    def compare(source: str) -> None:
        names: dict[str, Any] = {"__name__": "__main__", "manynode": manynode}
        exec(source, names)  # noqa: S102
        manynode.compare(SMALL, strategies=[names["Helped"]()], out="study", progress=False)

    compare(cell)
    compare("\n" + cell)
    with pytest.raises(manynode.InputError, match="code_checksum"):
        compare(cell.replace(*edit))


class Late(manynode.Communication):
    def communicate(self, fleet: Fleet, network: Network) -> None:
        if fleet.learning_rate < 5e-4:
            network.all_reduce(fleet.params)


@pytest.mark.parametrize("strategy", [Late(), probing(lambda fleet, network: network.all_reduce(fleet.params))])
def test_a_plan_warns_of_a_strategy_that_skips_its_exchanges(strategy: manynode.Communication) -> None:
    with pytest.warns(manynode.ResultWarning, match="planned as sending nothing"):
        manynode.plan(SMALL | {"schedule.kind": "cosine"}, strategies=[strategy], progress=False)


def test_a_field_outside_a_dataclass_is_named() -> None:
    class Bare(Elastic):
        rate: float = manynode.tuned(0.5, log=(0.1, 1))

    with pytest.raises(TypeError, match="Bare.rate is a field"):
        train(Bare())
