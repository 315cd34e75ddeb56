"""The entry point. It imports next to nothing, so that Ctrl-C gives one line at any time."""

import os
import signal
import sys
from collections.abc import Sequence

INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `nki-kernels` as this process, or with `arguments` as a part of another program."""
    # A job in the background has been told to ignore Ctrl-C.
    ours = arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, _stop_at_once)
    from .application import application, run

    app = application()
    if not ours:
        return run(app, arguments)
    try:
        signal.signal(signal.SIGINT, _unwind)
        run(app, arguments)
    finally:
        if signal.signal(signal.SIGINT, _stop_at_once) is not _unwind:
            print("interrupted", file=sys.stderr)
            sys.exit(INTERRUPTED)  # Whatever a library has made of the KeyboardInterrupt.


def _stop_at_once(*_: object) -> None:
    """While importing or exiting there is nothing to undo, and an exception may get lost."""
    os.write(2, b"interrupted\n")
    os._exit(INTERRUPTED)


def _unwind(*_: object) -> None:
    """Let the command remove its drafts and end its children. A second Ctrl-C doesn't wait."""
    signal.signal(signal.SIGINT, _stop_at_once)
    raise KeyboardInterrupt
