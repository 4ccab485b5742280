"""What can go wrong, with the messages of the command line."""

from pathlib import Path


class Error(Exception):
    """The base of all that manynode raises. An exception in your own code comes back as it is."""

    def __str__(self) -> str:
        # The other arguments are the fields, which pickle then keeps.
        return str(self.args[0]) if self.args else ""


class SettingError(Error, ValueError):
    """The setting or flag `key` has a value that cannot work."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message, key)
        self.key = key


class InputError(Error):
    """The file or folder at `path` cannot be used."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path


class OutputError(Error):
    """A result could not be saved at `path`."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path


class DivergedError(Error):
    """A loss, gradient or weight of `node` was NaN or infinite at `step`."""

    def __init__(self, message: str, node: int, step: int) -> None:
        super().__init__(message, node, step)
        self.node = node
        self.step = step


class DeviceError(Error):
    """A device is absent or has failed."""


class ExpiredError(Error, RuntimeError):
    """A fleet, a network or rows were used after the call of the hook that got them."""


class NoValuesError(Error):
    """A strategy asked for the values of rows in a plan. A small plan then runs it again on made-up values."""


class ResultWarning(UserWarning):
    """A reason to doubt a result."""
