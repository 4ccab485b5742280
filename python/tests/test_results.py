"""What the functions give back, and how a notebook shows it."""

import base64
import json
import pickle
import re
import subprocess
import sys
from xml.etree import ElementTree

import manynode
import numpy
import pytest
from support import ROOT, SMALL


def plots_in(result: manynode.Run | manynode.Table) -> list[ElementTree.Element]:
    images = re.findall(r'base64,([^"]+)"', result._repr_html_())
    return [ElementTree.fromstring(base64.b64decode(image)) for image in images]


def test_a_run_has_its_folders_summary_metrics_and_weights() -> None:
    run = manynode.train(SMALL)
    assert run.summary == json.loads((run.folder / "summary.json").read_text())
    assert list(run.metrics["step"]) == [10, 20]
    assert run.metrics["val_loss"].iloc[-1] == run.summary["val_loss"]

    weights = manynode.Run(run.folder).weights()
    assert weights["layers.0.weight"].shape == (8, 64)
    assert weights["layers.0.weight"].dtype == numpy.float32
    assert sum(array.size for array in weights.values()) == run.summary["params"]
    assert weights["layers.1.bias"].tobytes() in (run.folder / "model.safetensors").read_bytes()


def test_a_comparison_has_frames_and_runs() -> None:
    study = manynode.compare(SMALL, strategies=["ddp", "diloco"], seeds=2)
    assert list(study.frame["val_loss"]) == [row["val_loss"] for row in study]
    assert sorted(run.summary["val_loss"] for run in study.runs) == sorted(study.frame["val_loss"])
    assert list(study.metrics.groupby(["label", "seed"])["step"].max()) == [20] * 4
    assert {row["label"] for row in manynode.report(study)} == {"ddp", "diloco"}
    assert str(pickle.loads(pickle.dumps(study))) == str(study)


def test_a_notebook_shows_the_table_and_plots() -> None:
    run = manynode.train(SMALL, out="<b>")
    study = manynode.compare(SMALL, strategies=["ddp", "diloco"])
    forecast = manynode.forecast(ROOT / "examples/losses.csv")
    for result in (run, study, forecast):
        assert "loss" in result._repr_html_()
        assert {plot.tag for plot in plots_in(result)} == {"{http://www.w3.org/2000/svg}svg"}
    assert "<b>" not in run._repr_html_()
    assert not list(run.folder.glob("*.html"))


def test_without_pandas_only_a_frame_is_missing(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "pandas", None)
    study = manynode.compare(SMALL, strategies="ddp")
    assert study._repr_html_()
    for frame in (lambda: study.frame, lambda: study.metrics, lambda: study.runs[0].metrics):
        with pytest.raises(ImportError, match="pip install pandas"):
            frame()


def test_importing_the_package_imports_no_other() -> None:
    program = "import sys, manynode; print(*{'numpy', 'pandas', 'torch', 'jax'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.split() == []
