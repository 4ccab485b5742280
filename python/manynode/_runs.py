"""The commands that make one run."""

from collections.abc import Mapping
from typing import Any, Unpack

from ._call import Call, Overrides
from ._display import Callback
from ._parts import Parts
from ._results import Run, run_of, with_parts_of
from ._settings import AnyPath, Settings


def train(
    settings: Settings = None,
    *,
    out: AnyPath | None = None,
    overwrite: bool = False,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Run:
    """Trains one run.

    Args:
        settings: A dict, whose keys may be dotted, or the path of a TOML file.
        out: The run's folder; by default the next free one under `runs/`.
        overwrite: Whether to replace a run that it holds.
        stop_after: The step after which to end with a checkpoint, with the schedule unchanged.
        callback: Is given each row of `metrics.csv` as a dict. If it raises, the run saves and stops.
        progress: Whether to show progress and notes on standard error.
        overrides: `set`, a dict of settings that count before the others; `device`, `nodes`, `steps`, `tokens` and
            `seed`; a `strategy`, by name or as an object; and a `model` with its `data` and `validation`.
    """
    call = Call("train").settings(settings, overrides).flags(out=out, overwrite=overwrite, stop_after=stop_after)
    return run_of(call.run(progress, callback), overrides)


def resume(
    run: AnyPath,
    *,
    steps: int | None = None,
    tokens: float | str | None = None,
    nodes: int | None = None,
    device: str | None = None,
    set: Mapping[str, Any] | None = None,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **parts: Unpack[Parts],
) -> Run:
    """Continues a run from its newest checkpoint, or extends it to `steps` or `tokens`.

    A strategy, model and data from Python must be given again, unless `run` is the `Run` that they have made.
    """
    call = Call("resume", run).same_strategy(parts.get("strategy"))
    parts = with_parts_of(run, parts)
    call.parts(parts).set(set)
    call.flags(steps=steps, tokens=tokens, nodes=nodes, device=device, stop_after=stop_after)
    return run_of(call.run(progress, callback), parts)


def evolve(
    settings: Settings = None,
    *,
    out: AnyPath | None = None,
    overwrite: bool = False,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Run:
    """Evolves a policy across nodes that exchange only fitness values. The arguments are those of `train`."""
    call = Call("evolve").settings(settings, overrides).flags(out=out, overwrite=overwrite, stop_after=stop_after)
    return run_of(call.run(progress, callback), overrides)


def rl(
    settings: Settings = None,
    *,
    out: AnyPath | None = None,
    overwrite: bool = False,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Run:
    """Trains a policy with PPO, on learners under any strategy. The arguments are those of `train`."""
    call = Call("rl").settings(settings, overrides).flags(out=out, overwrite=overwrite, stop_after=stop_after)
    return run_of(call.run(progress, callback), overrides)


def league(
    settings: Settings = None,
    *,
    out: AnyPath | None = None,
    overwrite: bool = False,
    stop_after: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **overrides: Unpack[Overrides],
) -> Run:
    """Approaches the equilibrium of a game with a league of policies. The arguments are those of `train`."""
    call = Call("league").settings(settings, overrides).flags(out=out, overwrite=overwrite, stop_after=stop_after)
    return run_of(call.run(progress, callback), overrides)
