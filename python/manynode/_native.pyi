from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, final, type_check_only

from ._display import Display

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

@type_check_only
class Array(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    bytes: bytearray

def main(arguments: Sequence[str]) -> int: ...
def run(arguments: Sequence[str], settings: str | None, kinds: Kinds, display: Display) -> Reply: ...
def read_weights(path: Path) -> list[Array]: ...
