from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, final, type_check_only

from ._dataset import Examples
from ._display import Display
from ._passes import Recipe

__version__: str

@final
class Kinds:
    def __new__(cls) -> Kinds: ...

@final
class Reply:
    @property
    def json(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def page(self) -> Path | None: ...

@final
class View:
    def __dlpack__(self, **_options: object) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@type_check_only
class Array(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    bytes: bytearray

def add_model(kinds: Kinds, recipe: Recipe, train: Examples, validation: Examples | None) -> str: ...
def main(arguments: Sequence[str]) -> int: ...
def run(arguments: Sequence[str], settings: str | None, kinds: Kinds, display: Display) -> Reply: ...
def read_weights(path: Path) -> list[Array]: ...
