"""The kronfusion command."""

import os
import signal
import sys

from kronfusion import _native


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Leaving at once does not wait for a solver that is between two looks at its cancellation.
    os._exit(_native.main(["kronfusion", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
