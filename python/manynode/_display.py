"""Shows what a call has to say, on the thread that made it."""

import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, TypedDict

from ._errors import ResultWarning

Callback: TypeAlias = Callable[[dict[str, Any]], object]

# The least seconds between two updates of a line, and between two lines where none can be rewritten.
REDRAW_INTERVAL = 0.2
LINE_INTERVAL = 5.0
# The columns that are shown if a run has them, and what they are called.
SHOWN = {
    "train_loss": "loss",
    "val_loss": "validation",
    "mean_fitness": "fitness",
    "episode_return": "return",
    "nash_conv": "NashConv",
}


class Bar(TypedDict):
    """How far a run, or an activity such as tokenizing, has come."""

    label: str
    done: int
    total: int
    figures: dict[str, float]


class Display:
    """Progress and notes go to standard error, which a notebook shows under its cell."""

    def __init__(self, *, progress: bool, callback: Callback | None, names_runs: bool) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        self.callback = callback
        self._progress = progress
        self._names_runs = names_runs
        self._rewrites = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._shown_at = time.monotonic()
        self._width = 0

    def show(self, bars: list[Bar]) -> None:
        interval = REDRAW_INTERVAL if self._rewrites else LINE_INTERVAL
        if not self._progress or not bars or time.monotonic() - self._shown_at < interval:
            return
        self._shown_at = time.monotonic()
        line = "; ".join(map(_describe, bars))
        if self._rewrites:
            line = _printable(line)[: shutil.get_terminal_size((120, 0)).columns - 1]
            _write(f"\r{line:{self._width}}")
            self._width = len(line)
        else:
            self.status(line)

    def clear(self) -> None:
        if self._width:
            _write(f"\r{'':{self._width}}\r")
            self._width = 0

    def status(self, text: str) -> None:
        if self._progress:
            self.clear()
            _write(f"{_printable(text)}\n")

    def note(self, text: str) -> None:
        self.status(f"note: {text}")

    def warn(self, text: str) -> None:
        self.clear()
        warnings.warn(_printable(text), ResultWarning, stacklevel=_level_of_user())

    def log(self, label: str, figures: list[tuple[str, float]]) -> None:
        """Passes on a row of `metrics.csv`, whose first column counts the steps or rounds."""
        row: dict[str, Any] = {name: value for name, value in figures}
        for name, value in figures[:1]:
            row[name] = int(value)
        if self._names_runs:
            row["label"], _, seed = label.rpartition(" seed=")
            row["seed"] = int(seed)
        if self.callback is not None:
            self.callback(row)

    def stopped(self, exception: BaseException, result: str) -> None:
        """Adds to the `exception` that has stopped a call how to go on."""
        summary = json.loads(result or "null")
        if isinstance(summary, dict) and summary.get("status") == "interrupted":
            exception.add_note(f"The run has saved. manynode.resume({summary['folder']!r}) continues it.")


def _describe(bar: Bar) -> str:
    figures = [f"{name} {bar['figures'][column]:.4f}" for column, name in SHOWN.items() if column in bar["figures"]]
    return ", ".join([f"{bar['label']}: {bar['done']}/{bar['total']}", *figures])


def _printable(text: str) -> str:
    """A message may quote a user's file, whose control characters a terminal must not obey."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


def _write(text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass  # A missing or closed stream is no reason to stop a run.


def _level_of_user() -> int:
    """The `stacklevel` of the first frame outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level += 1
        frame = frame.f_back
    return level
