"""What the commands give back."""

from __future__ import annotations

import csv
import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import _native, _notebook
from ._errors import InputError
from ._parts import Parts
from ._settings import AnyPath

if TYPE_CHECKING:
    import numpy
    import pandas


class Run:
    """A run in its folder, which any function takes in place of a path. `Run(folder)` opens an earlier one."""

    folder: Path
    summary: dict[str, Any]
    """As `summary.json` was when the run ended or was opened."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder = Path(folder).absolute()
        self.summary = json.loads(self._file("summary.json").read_text(encoding="utf-8"))
        self._text: str | None = None
        self._parts: Parts = {}

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, with the defaults filled in, as `config.toml`."""
        return tomllib.loads(self._file("config.toml").read_text(encoding="utf-8"))

    @property
    def metrics(self) -> pandas.DataFrame:
        """A row for each logged step, as `metrics.csv`."""
        # The reader of older versions of pandas may lose the last bit.
        with self._file("metrics.csv").open(encoding="utf-8", newline="") as file:
            reader = csv.DictReader(file)
            rows = [{name: _number(cell) for name, cell in row.items()} for row in reader]
            frame: pandas.DataFrame = _pandas().DataFrame(rows, columns=reader.fieldnames)
        return frame

    def weights(self) -> dict[str, numpy.typing.NDArray[Any]]:
        """The mean of the nodes' weights by name, as `model.safetensors`."""
        return weights_in(self.folder)

    def _file(self, name: str) -> Path:
        file = self.folder / name
        if not file.is_file():
            raise InputError(f"{self.folder}: has no {name}", self.folder)
        return file

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __str__(self) -> str:
        return self._text or repr(self)

    def _repr_html_(self) -> str:
        return _notebook.to_html(str(self), _notebook.plots_of_run(self.folder))


class Result(dict[str, Any]):
    """What a command prints with `--json`. Printing it shows what the command prints without."""

    def __init__(self, fields: dict[str, Any], text: str) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return _notebook.to_html(self._text, [])


class Table(list[dict[str, Any]]):
    """The rows that a command prints with `--json`. Printing it shows what the command prints without."""

    page: Path | None
    """The HTML page that the command has written, if any."""

    def __init__(self, rows: Iterable[dict[str, Any]], text: str, page: Path | None = None) -> None:
        super().__init__(rows)
        self.page = page and page.absolute()
        self._text = text
        self._plots = _notebook.plots_of_page(page) if page else []

    @property
    def frame(self) -> pandas.DataFrame:
        """The same rows, with a dotted column for each nested field."""
        frame: pandas.DataFrame = _pandas().json_normalize(list(self))
        return frame

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return _notebook.to_html(self._text, self._plots)


class Study(Table):
    """The table of `compare`, `tune` or `advise`, which any function takes in place of its folder."""

    folder: Path

    def __init__(self, rows: Iterable[dict[str, Any]], text: str, page: Path) -> None:
        super().__init__(rows, text, page)
        self.folder = page.absolute().parent

    @property
    def runs(self) -> list[Run]:
        """Those that the folder keeps."""
        return [Run(summary.parent) for summary in sorted(self.folder.rglob("summary.json"))]

    @property
    def metrics(self) -> pandas.DataFrame:
        """The logged steps of all those, with the `label` and `seed` of each."""
        frames = [run.metrics.assign(label=run.summary["label"], seed=run.summary["seed"]) for run in self.runs]
        frame: pandas.DataFrame = _pandas().concat(frames, ignore_index=True)
        return frame

    def __fspath__(self) -> str:
        return str(self.folder)


def weights_in(path: Path) -> dict[str, numpy.typing.NDArray[Any]]:
    """Those of a model's file, or of the model in a folder."""
    import numpy

    arrays = _native.read_weights(path)
    return {it["name"]: numpy.frombuffer(it["bytes"], it["dtype"]).reshape(it["shape"]) for it in arrays}


def run_of(reply: _native.Reply, parts: Parts) -> Run:
    """It keeps its `parts`, so that it can be resumed or evaluated without naming them again."""
    run = Run(json.loads(reply.json)["folder"])
    run._text = reply.text
    run._parts = {name: parts[name] for name in Parts.__optional_keys__ if name in parts}  # type: ignore[assignment, literal-required]
    return run


def with_parts_of(run: object, parts: Parts) -> Parts:
    return {**run._parts, **parts} if isinstance(run, Run) else parts


def result_of(reply: _native.Reply) -> Result:
    return Result(json.loads(reply.json), reply.text)


def table_of(reply: _native.Reply) -> Table:
    return Table(json.loads(reply.json), reply.text, reply.page)


def study_of(reply: _native.Reply) -> Study:
    return Study(json.loads(reply.json), reply.text, reply.page or Path())


def _number(cell: str | None) -> float:
    return int(cell) if cell and cell.isdigit() else float(cell or "nan")


def _pandas() -> ModuleType:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("a data frame needs pandas; install it with `pip install pandas`", name="pandas") from error
    module: ModuleType = pandas
    return module
