"""The `manynode` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Hands the process to the command line, which has its own handling of Ctrl-C."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["manynode", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
