"""The handling of SIGINT and SIGTERM, and the exit of the process."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from streamscale.cli.printing import print_error

_SIGNAL_STATUS_BASE = 128
_MESSAGE_BY_SIGNAL = {signal.SIGINT.value: "interrupted", signal.SIGTERM.value: "terminated"}
_CLEANUP_TIMEOUT_SECONDS = 0.5
_STDERR_DESCRIPTOR = 2
_SHOW_CURSOR = "\x1b[?25h"  # a progress bar hides the cursor


class _SignalReceived(BaseException):
    """Unwinds the job. Libraries would catch a KeyboardInterrupt."""


def report_signal(signal_number: int) -> int:
    """Print that a signal stopped the job, and return the exit status for it."""
    print_error(_MESSAGE_BY_SIGNAL[signal_number])
    return _SIGNAL_STATUS_BASE + signal_number


class SignalHandler:
    """Unwinds the job on SIGINT or SIGTERM, and exits the process if that takes too long.

    Python runs a handler only between bytecodes of the main thread, which may be compiling or
    waiting on an object store. So a watchdog thread receives each signal too, through a socket.
    An abrupt exit is safe: the next run recovers from it as from SIGKILL.
    """

    def __init__(self) -> None:
        self.received_signal = 0
        self._exit_lock = threading.RLock()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()

    def install_handlers(self) -> None:
        """Start the watchdog thread, and handle each signal that the process does not ignore."""
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno())
        threading.Thread(target=self._run_watchdog, daemon=True).start()
        for signal_number in _MESSAGE_BY_SIGNAL:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, self._handle_signal)

    def exit_process(self, status: int) -> NoReturn:
        """Exit with `status`, or with the status of the signal if one was received."""
        with self._exit_lock:
            if self.received_signal:
                status = report_signal(self.received_signal)
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, AttributeError):
                    stream.flush()
            # All outputs are synced. A normal exit would take 0.1 s, or wait for a compiler thread.
            os._exit(status)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self.received_signal = signal_number
        sys.unraisablehook = lambda details: None  # the handler may run inside a callback from C
        raise _SignalReceived

    def _run_watchdog(self) -> None:
        """Wait for a signal, allow the main thread time to clean up, and then force the exit."""
        signal_number = 0
        while signal_number not in _MESSAGE_BY_SIGNAL:
            signal_number = self._wakeup_reader.recv(1)[0]
        time.sleep(_CLEANUP_TIMEOUT_SECONDS)
        if self._exit_lock.acquire(timeout=0.1):
            message = f"streamscale: {_MESSAGE_BY_SIGNAL[signal_number]}\n"
            if os.isatty(_STDERR_DESCRIPTOR):
                message = f"{_SHOW_CURSOR}\n{message}"
            with suppress(OSError):  # not sys.stderr, whose lock another thread may hold
                os.write(_STDERR_DESCRIPTOR, message.encode())
        os._exit(_SIGNAL_STATUS_BASE + signal_number)
