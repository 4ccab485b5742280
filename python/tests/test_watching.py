"""Callbacks, progress, interrupts and threads."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import manynode
import pytest
from support import PACKAGED, SMALL, SMALL_FLAGS, results_in

ENDLESS = SMALL | {"steps": 10**7}


def interrupt_once(is_due: Callable[[], bool]) -> None:
    """Presses Ctrl-C from another thread, which cannot run unless the call releases the GIL."""

    def wait_and_press() -> None:
        deadline = time.monotonic() + 60
        while not is_due() and time.monotonic() < deadline:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=wait_and_press, daemon=True).start()


def has_logged(folder: str) -> bool:
    return any(file.read_text().count("\n") > 1 for file in Path(folder).rglob("metrics.csv"))


def test_the_callback_is_given_each_row_of_the_metrics_once_on_the_callers_thread() -> None:
    rows: list[dict[str, Any]] = []

    def keep(row: dict[str, Any]) -> None:
        assert threading.current_thread() is threading.main_thread()
        rows.append(row)

    first = manynode.train(SMALL, steps=1)
    settings = SMALL | {"steps": 35, "model.init": first}
    run = manynode.resume(manynode.train(settings, stop_after=20, callback=keep), callback=keep)
    assert [row["step"] for row in rows] == [0, 10, 20, 30, 35]
    assert rows == [row.dropna().to_dict() for _, row in run.metrics.iterrows()]
    assert isinstance(rows[0]["step"], int)


def test_the_rows_of_a_comparison_name_their_run() -> None:
    rows: list[dict[str, Any]] = []
    study = manynode.compare(SMALL, strategies=["ddp", "diloco"], seeds=2, callback=rows.append)
    last = {(row["label"], row["seed"]): row["val_loss"] for row in rows if row["step"] == 20}
    assert last == {(row["label"], row["seed"]): row["val_loss"] for row in study}


def test_an_exception_in_the_callback_stops_the_run_at_that_step_and_comes_back() -> None:
    def give_up(row: dict[str, Any]) -> None:
        raise LookupError(row["step"])

    with pytest.raises(LookupError) as raised:
        manynode.train(SMALL, out="stopped", callback=give_up)
    assert raised.traceback[-1].name == "give_up"
    assert "manynode.resume('stopped')" in raised.value.__notes__[0]
    assert manynode.Run("stopped").summary["steps"] == 10
    assert results_in(manynode.resume("stopped")) == results_in(manynode.train(SMALL))


def test_ctrl_c_saves_and_raises_and_the_run_goes_on_as_if_unbroken() -> None:
    interrupt_once(lambda: has_logged("broken"))
    with pytest.raises(KeyboardInterrupt):
        manynode.train(ENDLESS, out="broken")
    summary = manynode.Run("broken").summary
    assert summary["status"] == "interrupted"
    end = summary["steps"] + 30
    assert results_in(manynode.resume("broken", stop_after=end)) == results_in(manynode.train(ENDLESS, stop_after=end))


@pytest.mark.parametrize("search", [manynode.compare, manynode.tune])
def test_ctrl_c_ends_a_search(search: Callable[..., manynode.Study]) -> None:
    started = time.monotonic()
    interrupt_once(lambda: Path("search").exists() and time.monotonic() > started + 1)
    with pytest.raises(KeyboardInterrupt):
        search(SMALL, steps=10**6, strategies="ddp", out="search")
    assert manynode.train(SMALL).summary["status"] == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_ctrl_c_ends_a_command_that_has_nothing_to_save_and_its_threads() -> None:
    manynode.train(SMALL)
    threads = len(os.listdir("/proc/self/task"))
    started = time.monotonic()
    interrupt_once(lambda: time.monotonic() > started + 0.3)
    with pytest.raises(KeyboardInterrupt):
        manynode.bench(device="cpu", only="kernels", seconds=1)
    assert time.monotonic() < started + 5
    while len(os.listdir("/proc/self/task")) > threads:
        assert time.monotonic() < started + 15
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_the_packaged_command_saves_on_ctrl_c() -> None:
    flags = SMALL_FLAGS.replace("--steps 20", "--steps 10000000").split()
    with subprocess.Popen([*PACKAGED, "train", *flags, "--out=run", "--json"], stdout=subprocess.PIPE) as process:
        while not has_logged("run"):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert json.loads(process.communicate(timeout=60)[0])["status"] == "interrupted"
    assert process.returncode == 130


def test_a_terminal_is_shown_progress_unless_that_is_turned_off(
    capfd: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    manynode.train(SMALL, callback=lambda row: time.sleep(0.25))
    assert re.search(r"\rdiloco: [12]0/20, loss \d", capfd.readouterr().err)
    manynode.compare(SMALL, strategies="ddp", callback=lambda row: time.sleep(0.25), progress=False)
    assert capfd.readouterr() == ("", "")


def test_calls_from_threads_and_from_a_callback_keep_apart() -> None:
    def losses(seed: int) -> list[float]:
        rows: list[dict[str, Any]] = []
        manynode.train(SMALL, seed=seed, callback=rows.append)
        return [row["train_loss"] for row in rows]

    alone = [losses(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(losses, range(3))) == alone
    inner: list[list[float]] = []
    manynode.train(SMALL, callback=lambda row: inner.append(losses(1)))
    assert inner == [alone[1]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_process_can_train_unless_it_was_forked_after_a_call() -> None:
    run = manynode.train(SMALL)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert results_in(pool.apply(manynode.train, [SMALL])) == results_in(run)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(manynode.Error, match="spawn"):
        pool.apply_async(manynode.train, [SMALL]).get(timeout=60)


def require_gpu() -> None:
    has_gpu = any(device["name"].startswith("wgpu") and not device["problem"] for device in manynode.devices())
    if not has_gpu and "MANYNODE_REQUIRE_GPU" not in os.environ:
        pytest.skip("needs a GPU adapter")


def test_a_panic_on_a_devices_thread_is_an_error_and_the_next_call_works() -> None:
    require_gpu()
    # CubeCL divides by it.
    Path("cubecl.toml").write_text("streaming.max_streams = 0")
    program = """
import manynode
try:
    manynode.train(device="wgpu", steps=1, progress=False)
except manynode.Error as error:
    print(error)
print(manynode.train(device="cpu", steps=1).summary["status"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=60)
    assert re.fullmatch("an internal failure ended the run: .*\nfinished\n", done.stdout)
    assert "panicked" not in done.stderr


def test_a_gpu_gets_its_memory_back_after_each_call() -> None:
    require_gpu()
    peaks = [manynode.train(SMALL, device="wgpu", steps=1).summary["peak_device_bytes"] for _ in range(3)]
    assert 0 < peaks[2] <= peaks[0]
