"""Starts the `demitasse` command."""

import signal
import sys

from demitasse import _native


def main() -> int:
    # Python's own handler would only take effect once the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
