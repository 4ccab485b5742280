"""The commands that take a finished run or a published model."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

from ._call import Call, as_list, with_unit
from ._parts import Parts
from ._results import Result, result_of, with_parts_of
from ._settings import AnyPath


def evaluate(
    run: AnyPath,
    *,
    choices: AnyPath | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    save_policy: AnyPath | None = None,
    progress: bool = True,
    **parts: Unpack[Parts],
) -> Result:
    """Scores the model of a run, of a published model's folder, or of "hf:NAME", as `manynode eval` does."""
    call = Call("eval", run).parts(with_parts_of(run, parts)).set(set)
    return result_of(call.flags(choices=choices, device=device, save_policy=save_policy).run(progress))


def sample(
    run: AnyPath,
    prompt: str | None = None,
    *,
    chat: bool = False,
    tokens: int | None = None,
    ignore_end: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    progress: bool = True,
    **parts: Unpack[Parts],
) -> Result:
    """Generates `text` with the language model of a run, of a published model's folder, or of "hf:NAME"."""
    call = Call("sample", run).parts(with_parts_of(run, parts))
    call.flags(prompt=prompt, chat=chat, tokens=tokens, ignore_end=ignore_end, seed=seed, device=device)
    call.flags(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    return result_of(call.run(progress))


def export(
    run: AnyPath,
    out: AnyPath,
    *,
    adapter: bool = False,
    dtype: Literal["f32", "bf16"] | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **parts: Unpack[Parts],
) -> Result:
    """Writes a run's language model as a folder that `transformers` loads, or its LoRA `adapter` for PEFT."""
    call = Call("export", run).parts(with_parts_of(run, parts)).flags(out=out, overwrite=overwrite)
    return result_of(call.flags(adapter=adapter, dtype=dtype, shard_size=with_unit(shard_size, "B")).run(progress))


def inspect(run: AnyPath, *, progress: bool = True, **parts: Unpack[Parts]) -> Result:
    """Describes a run's folder, or a file of settings: the model, data, memory and checkpoints."""
    return result_of(Call("inspect", run).parts(with_parts_of(run, parts)).run(progress))


def average(files: Iterable[AnyPath], out: AnyPath, *, overwrite: bool = False, progress: bool = True) -> Result:
    """Writes the mean of safetensors files, or of the models of runs."""
    return result_of(Call("average", *as_list(files)).flags(out=out, overwrite=overwrite).run(progress))
