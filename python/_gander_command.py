"""The `gander` command of a wheel. It lies outside the package so as not to wait for NumPy."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "gander", "bin", "gander")
    os.execv(program, [program, *sys.argv[1:]])
