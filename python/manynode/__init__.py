"""Trains models under simulated multi-node strategies on one device.

    run = manynode.train({"nodes": 8, "strategy": {"kind": "diloco"}})
    run.summary["val_loss"]

Each command of `manynode` is a function here, and each of its flags a keyword.
"""

from ._errors import (
    DeviceError,
    DivergedError,
    Error,
    ExpiredError,
    InputError,
    NoValuesError,
    OutputError,
    ResultWarning,
    SettingError,
)
from ._fields import tuned
from ._fleet import Fleet, Span, State
from ._machine import bench, check, devices
from ._model import Dataset, Model
from ._native import Aggregation, Compression, Key, Mask, __version__
from ._network import Exchange, Network
from ._results import Result, Run, Study, Table
from ._rows import Rows
from ._runs import evolve, league, resume, rl, train
from ._saved import average, evaluate, export, inspect, sample
from ._strategy import Communication, Strategy
from ._studies import advise, calibrate, compare, forecast, plan, report, tune
from ._torch_model import TorchModel

__all__ = [
    "Aggregation",
    "Communication",
    "Compression",
    "Dataset",
    "DeviceError",
    "DivergedError",
    "Error",
    "Exchange",
    "ExpiredError",
    "Fleet",
    "InputError",
    "Key",
    "Mask",
    "Model",
    "Network",
    "NoValuesError",
    "OutputError",
    "Result",
    "ResultWarning",
    "Rows",
    "Run",
    "SettingError",
    "Span",
    "State",
    "Strategy",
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
    "tuned",
]
