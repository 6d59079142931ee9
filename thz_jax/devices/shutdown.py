"""A command's handling of SIGINT and SIGTERM. The Python API leaves both to its caller.

A watchdog thread ends a command within seconds of either signal, even during an XLA compilation.
Python runs signal handlers only between bytecodes of the main thread, so a native call that lasts minutes delays them
for as long. tests/training/test_shutdown.py shows the need: without the watchdog, its command that is blocked in native
code ignores SIGTERM, and the test times out.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

_GRACE_PERIOD_S = 3
_INTERRUPTED_EXIT_CODE = 130
PENDING_WRITES: set[object] = set()
"""A token for each piece of work that an immediate exit would lose. The watchdog waits until the set is empty."""
_OWNS_STOP_SIGNALS = ContextVar("owns_stop_signals", default=False)


@contextlib.contextmanager
def claim_stop_signals() -> Iterator[None]:
    """Allows library code within the block to replace the handlers of SIGINT and SIGTERM. For commands only."""
    token = _OWNS_STOP_SIGNALS.set(threading.current_thread() is threading.main_thread())
    try:
        yield
    finally:
        _OWNS_STOP_SIGNALS.reset(token)


def get_claimed_signals() -> tuple[signal.Signals, ...]:
    """Returns the signals whose handlers the caller may replace: none outside `claim_stop_signals`."""
    return (signal.SIGINT, signal.SIGTERM) if _OWNS_STOP_SIGNALS.get() else ()


def start_exit_watchdog() -> None:
    """Starts the watchdog. Call it from the main thread of a command's own process, never from library code."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.fileno())  # the C-level handler writes each signal's number to it immediately
    threading.Thread(target=_exit_after_signal, args=(receiver, sender), name="exit-watchdog", daemon=True).start()


def _exit_after_signal(receiver: socket.socket, sender: socket.socket) -> None:
    with receiver, sender:
        while receiver.recv(1)[0] not in (signal.SIGINT, signal.SIGTERM):
            pass
        time.sleep(_GRACE_PERIOD_S)  # the command usually exits normally within it
        while PENDING_WRITES:
            time.sleep(_GRACE_PERIOD_S)
        os._exit(_INTERRUPTED_EXIT_CODE)
