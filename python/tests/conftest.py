from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Each test works in an empty folder, so its runs go to a `runs/` of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MANYNODE_CACHE", str(tmp_path / "cache"))
