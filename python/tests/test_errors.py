"""Settings as Python's values, and what is refused."""

import pickle
from pathlib import Path
from typing import Any

import manynode
import numpy
import pytest
from support import PACKAGED, SMALL, SMALL_FLAGS, command


def test_settings_take_numpy_paths_dotted_keys_and_any_text() -> None:
    table = Path('a "table" \\ é.csv')
    table.write_text("x,label\n" + "".join(f"{row % 7},{'ab'[row % 2]}\n" for row in range(100)))
    settings = {
        "nodes": numpy.int64(2),
        "steps": 1e1,
        "seed": None,
        "recompute": numpy.False_,
        "optimizer": {"lr": numpy.float32(0.003), "betas": (0.8, 0.9)},
        "strategy": {"outer.lr": 0.5},
        "strategy.sync_every": 5,
        "model.hidden": numpy.array([4, 4]),
        "data": {"path": table, "batch_size": 4},
    }
    saved = manynode.train(settings, device="cpu", set={"strategy": {"sync_every": 2}}).settings
    assert (saved["nodes"], saved["steps"], saved["seed"], saved["model"]["hidden"]) == (2, 10, 0, [4, 4])
    assert (saved["optimizer"]["lr"], saved["optimizer"]["betas"]) == (0.003, [0.8, 0.9])
    assert (saved["strategy"]["outer"]["lr"], saved["strategy"]["sync_every"]) == (0.5, 2)
    assert saved["data"]["path"] == str(table.absolute())


def test_a_runs_settings_repeat_it() -> None:
    run = manynode.train(SMALL)
    assert manynode.train(run.settings).summary["val_loss"] == run.summary["val_loss"]


@pytest.mark.parametrize(
    ("settings", "kind", "status"),
    [
        ({"optimizer.lr": -1}, manynode.SettingError, 2),
        ({"strategy.sync_evry": 5}, manynode.SettingError, 2),
        ({"data.path": "absent.csv"}, manynode.InputError, 2),
        ({"optimizer.kind": "sgd", "optimizer.lr": 1e30}, manynode.DivergedError, 1),
    ],
)
def test_an_error_has_the_commands_message(settings: dict[str, Any], kind: type[manynode.Error], status: int) -> None:
    with pytest.raises(kind) as raised:
        manynode.train(SMALL | settings)
    flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
    done = command(f"train {SMALL_FLAGS} {flags}", program=PACKAGED)
    assert done.stderr.endswith(f"error: {raised.value}\n")
    assert done.returncode == status
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), vars(copy)) == (str(raised.value), vars(raised.value))


def holding_itself() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    settings["model"] = settings
    return settings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"nodes": {1, 2}}}, "`nodes` must be a number, bool, str, path, list or dict, not set"),
        ({"settings": {"seed": 2**64}}, "`seed` must fit in 64 bits"),
        ({"settings": {"data.path": "a", "data": {"path": "b"}}}, "`data.path` is given twice"),
        ({"settings": {"strategy": "ddp", "strategy.kind": "ddp"}}, "`strategy.kind` is given twice"),
        ({"settings": holding_itself()}, "`model` is nested more than"),
        ({"settings": {"data.path": "\udcff"}}, "`data.path` must be valid Unicode"),
        ({"seeds": 0}, "`--seeds` cannot be 0: 0 is not in 1..=1000"),
        ({"steps": 1, "tokens": 1}, "`--steps` cannot be used with `--tokens`"),
        ({"nodes": -1}, "`nodes` must be"),
        ({"nodes": True}, "`nodes` must be"),
        ({"strategies": []}, "`strategies` is empty"),
        ({"sweep": {"nodes": []}}, "`--sweep` must be"),
    ],
)
def test_a_value_that_cannot_work_is_refused_by_name(arguments: dict[str, Any], message: str) -> None:
    with pytest.raises(manynode.SettingError, match=message):
        manynode.compare(**arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments", [{"settings": 3}, {"lr": 0.1}, {"set": "nodes=2"}, {"callback": 3}, {"nodes": [2, 4]}]
)
def test_an_argument_of_the_wrong_kind_is_a_type_error(arguments: dict[str, Any]) -> None:
    with pytest.raises(TypeError, match=next(iter(arguments))):
        manynode.train(**arguments)


def test_a_folder_that_holds_a_run_is_replaced_only_when_asked() -> None:
    manynode.train(SMALL, out="-first")
    with pytest.raises(manynode.InputError):
        manynode.train(SMALL, out="-first")
    assert manynode.train(SMALL, seed=1, out="-first", overwrite=True).summary["seed"] == 1
    assert manynode.resume("-first").summary["status"] == "finished"


def test_a_warning_is_pythons_and_points_at_the_call() -> None:
    with pytest.warns(manynode.ResultWarning, match="warmup") as warned:
        manynode.train(SMALL | {"schedule": {"kind": "cosine", "warmup_steps": 100}})
    assert warned[0].filename == __file__
