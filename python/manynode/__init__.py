"""Trains models under simulated multi-node strategies on one device.

    run = manynode.train({"nodes": 8, "strategy": {"kind": "diloco"}})
    run.summary["val_loss"]

Each command of `manynode` is a function here, and each of its flags a keyword.
"""

from ._errors import DeviceError, DivergedError, Error, InputError, OutputError, ResultWarning, SettingError
from ._machine import bench, check, devices
from ._model import Dataset, Model
from ._native import __version__
from ._results import Result, Run, Study, Table
from ._runs import evolve, league, resume, rl, train
from ._saved import average, evaluate, export, inspect, sample
from ._studies import advise, calibrate, compare, forecast, plan, report, tune
from ._torch_model import TorchModel

__all__ = [
    "Dataset",
    "DeviceError",
    "DivergedError",
    "Error",
    "InputError",
    "Model",
    "OutputError",
    "Result",
    "ResultWarning",
    "Run",
    "SettingError",
    "Study",
    "Table",
    "TorchModel",
    "__version__",
    "advise",
    "average",
    "bench",
    "calibrate",
    "check",
    "compare",
    "devices",
    "evaluate",
    "evolve",
    "export",
    "forecast",
    "inspect",
    "league",
    "plan",
    "report",
    "resume",
    "rl",
    "sample",
    "train",
    "tune",
]
