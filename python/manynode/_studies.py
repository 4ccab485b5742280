"""The commands that set several runs or plans side by side."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from . import _notebook
from ._call import Call, Overrides, as_list, with_unit
from ._display import Callback
from ._errors import SettingError
from ._model import Dataset, Model
from ._results import Result, Study, Table, result_of, study_of, table_of
from ._settings import AnyPath, Settings, to_word

Paths: TypeAlias = AnyPath | Iterable[AnyPath]
# Names, or objects that are written in Python.
Strategies: TypeAlias = Iterable[object] | None
# The values of each key. A key such as "diloco:strategy.sync_every" is for that strategy alone.
Axes: TypeAlias = Mapping[str, Iterable[Any]] | None


def compare(
    settings: Settings = None,
    *,
    strategies: Strategies = None,
    sweep: Axes = None,
    seeds: int | None = None,
    total_batch: int | None = None,
    target_loss: float | None = None,
    out: AnyPath | None = None,
    overwrite: bool = False,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Study:
    """Trains under several strategies, settings and seeds, and ranks them. It gives a row for each run.

    `sweep` has the values to try for each key, as in `{"nodes": [2, 4], "diloco:strategy.sync_every": [20, 100]}`.
    The rows that `callback` is given have their run's `label` and `seed`.
    """
    call = Call("compare").settings(settings, overrides).strategies(_not_empty(strategies))
    call.flags(sweep=_axes(sweep), seeds=seeds, total_batch=total_batch, target_loss=target_loss)
    call.flags(out=out, overwrite=overwrite, stop_after=stop_after)
    return study_of(call.run(progress, callback))


def tune(
    settings: Settings = None,
    *,
    strategies: Strategies = None,
    trials: int | None = None,
    range: Axes = None,
    seeds: int | None = None,
    target_loss: float | None = None,
    time_budget: float | str | None = None,
    byte_budget: float | str | None = None,
    out: AnyPath | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Study:
    """Searches each strategy's settings with the same budget, and confirms the best on other seeds.

    `range` has a list of values for a key, or a tuple of its two ends, as in `{"optimizer.lr": (1e-4, 1e-2)}`. A key in
    `set` is not searched. A budget is in seconds or bytes, or has a unit, as in "90 s" or "50 MB".
    """
    call = Call("tune").settings(settings, overrides).strategies(_not_empty(strategies))
    call.flags(trials=trials, range=_axes(range, pairs_are_ends=True), seeds=seeds, target_loss=target_loss)
    call.flags(time_budget=with_unit(time_budget, "s"), byte_budget=with_unit(byte_budget, "B"))
    return study_of(call.flags(out=out, overwrite=overwrite).run(progress))


def plan(
    settings: Settings = None,
    *,
    params: float | str | None = None,
    strategies: Strategies = None,
    sweep: Axes = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Table:
    """Predicts the bytes, memory, time and cost of a run without training it, for `params` such as 10e9 or "10B"."""
    call = Call("plan").settings(settings, overrides).strategies(_not_empty(strategies))
    return table_of(call.flags(params=params, sweep=_axes(sweep)).run(progress))


def forecast(
    sources: Paths,
    *,
    params: float | str | None = None,
    tokens: float | str | None = None,
    baseline: str | None = None,
    plot: AnyPath | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Table:
    """Fits loss against size, from CSV files or folders of runs, and predicts each strategy's loss at `params`."""
    with tempfile.TemporaryDirectory() as scratch:
        # A notebook shows the plot even if no file of it is wanted.
        file = Path(scratch, "forecast.svg") if plot is None else Path(plot)
        call = Call("forecast", *as_list(sources)).flags(params=params, tokens=tokens, baseline=baseline)
        table = table_of(call.flags(plot=file, overwrite=overwrite).run(progress and plot is not None))
        table._plots.append(_notebook.plot_of_file(file))
    return table


def advise(
    settings: Settings = None,
    *,
    budget: float | str | None = None,
    params: float | str | None = None,
    strategies: Strategies = None,
    out: AnyPath | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Study:
    """Chooses a strategy for the real run that the settings describe, with its days and cost, best first.

    It spends a `budget` of real time, in seconds or as in "10 min". The same call again refines the answer.
    """
    call = Call("advise").settings(settings, overrides).strategies(_not_empty(strategies))
    return study_of(call.flags(budget=with_unit(budget, "s"), params=params, out=out).run(progress))


def report(
    folders: Paths,
    *,
    out: AnyPath | None = None,
    params: float | str | None = None,
    plan: AnyPath | None = None,
    set: Mapping[str, Any] | None = None,
    target_loss: float | None = None,
    strategies: Strategies = None,
    model: Model | None = None,
    data: Dataset | None = None,
    progress: bool = True,
) -> Table:
    """Writes one page about finished runs, or times them again for `params`, the file `plan` or the cluster in `set`.

    Timing them again needs those of their `strategies`, and the `model` and `data`, that are written in Python.
    """
    call = Call("report", *as_list(folders)).set(set)
    call.flags(out=out, params=params, plan=plan, target_loss=target_loss)
    for strategy in as_list(strategies):
        call.parts({"strategy": strategy})
    return table_of(call.parts({"model": model, "data": data}).run(progress))


def calibrate(sources: Paths, *, out: AnyPath | None = None, overwrite: bool = False, progress: bool = True) -> Result:
    """Fits the simulated clock to CSV files of measurements, or to runs that were made under MPI."""
    return result_of(Call("calibrate", *as_list(sources)).flags(out=out, overwrite=overwrite).run(progress))


def _not_empty(strategies: Strategies) -> list[object]:
    """An empty list must not stand for the default ones."""
    listed = as_list(strategies)
    if strategies is not None and not listed:
        raise SettingError("`strategies` is empty", "strategies")
    return listed


def _axes(axes: Axes, *, pairs_are_ends: bool = False) -> list[str]:
    if not isinstance(axes, Mapping | None):
        raise TypeError(f"the values to try must be a dict of lists, not {type(axes).__name__}")
    return [f"{key}={_values(values, key, pairs_are_ends)}" for key, values in (axes or {}).items()]


def _values(values: Iterable[Any], key: str, pairs_are_ends: bool) -> str:
    """Text is taken as the command line takes it."""
    if isinstance(values, str):
        return values
    are_ends = pairs_are_ends and isinstance(values, tuple) and len(values) == 2
    return (".." if are_ends else ",").join(to_word(value, key) for value in as_list(values))
