"""The commands about this machine's devices."""

from collections.abc import Iterable

from ._call import Call, as_list
from ._results import Result, Table, result_of, table_of


def devices() -> Table:
    """Lists the devices that can be used."""
    return table_of(Call("devices").run())


def check(*, device: str | None = None, only: Iterable[str] | None = None, progress: bool = True) -> Result:
    """Compares every kernel and a short training run on a device with the CPU. A miss is a `DeviceError`."""
    return result_of(Call("check").flags(device=device, only=as_list(only)).run(progress))


def bench(
    *,
    device: str | None = None,
    only: Iterable[str] | None = None,
    seconds: float | None = None,
    precision: str | None = None,
    nodes: int | None = None,
    progress: bool = True,
) -> Result:
    """Measures the kernels' bandwidth and the speed of whole training steps."""
    call = Call("bench").flags(device=device, only=as_list(only), seconds=seconds, precision=precision, nodes=nodes)
    return result_of(call.run(progress))
