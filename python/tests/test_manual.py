"""The Python code of the manual and of the notebook."""

import re
import sys
import time
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import pytest
from support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_pages_examples_run_in_order(page: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    Path("examples").symlink_to(ROOT / "examples")
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        exec(block, namespace)  # noqa: S102


def test_weights_and_biases_is_given_each_row_and_the_summary(monkeypatch: pytest.MonkeyPatch) -> None:
    wandb = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    (block,) = [block for block in blocks_of("docs/python.md") if "wandb" in block]
    exec(f"import manynode\n{block}", {})  # noqa: S102
    log = wandb.init.return_value.__enter__.return_value
    assert [call.kwargs["step"] for call in log.log.call_args_list] == list(range(10, 201, 10))
    assert log.log.call_args.args[0]["val_loss"] == log.summary.update.call_args.args[0]["val_loss"]


def test_the_notebook_runs_in_two_minutes_and_shows_a_table_and_a_plot() -> None:
    notebook = nbformat.read(ROOT / "examples/own_strategy.ipynb", as_version=4)
    started = time.monotonic()
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert time.monotonic() - started < 120
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", {})}


def blocks_of(page: str) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
