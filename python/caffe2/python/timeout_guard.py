"""Ends a process that is stuck.

with timeout_guard.CompleteInTimeOrDie(10):
    workspace.RunNet(net)
"""

import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 10


def _watch(timeout_secs: float) -> threading.Event:
    """Unless the event is set in time, prints each thread's stack and interrupts the process, and later aborts it."""
    done = threading.Event()

    def wait() -> None:
        if done.wait(timeout_secs):
            return
        logging.getLogger(__name__).error("process %d did not finish a call in %s seconds", os.getpid(), timeout_secs)
        if sys.__stderr__ is not None:
            faulthandler.dump_traceback(sys.__stderr__)
        os.kill(os.getpid(), signal.SIGINT)
        if not done.wait(_GRACE_SECONDS):
            os.abort()

    threading.Thread(target=wait, name="timeout_guard", daemon=True).start()
    return done


@contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    """Interrupts the process if the block takes too long, and aborts it if the block does not end even then."""
    done = _watch(timeout_secs)
    try:
        yield
    finally:
        done.set()


def EuthanizeIfNecessary(timeout_secs: float = 120) -> None:
    """Ends the process if it is still there after this time."""
    _watch(timeout_secs)
