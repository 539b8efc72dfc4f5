"""A watchdog thread that ends the process if a signal or a limit arrives during a long native call, such as a sort.

The execution first gets a grace period to stop itself and cache the answers in flight. The cache stays valid anyway.
"""

import os
import select
import signal
import threading
import time
from contextlib import suppress

from neurodl.cli.dispatch import report_error
from neurodl.cli.signals import STOP_SIGNALS, get_exit_status
from neurodl.errors import LimitError
from neurodl.runtime.execution import Execution
from neurodl.runtime.filesystem.temporary_files import delete_temporary_files
from neurodl.runtime.memory import is_memory_nearly_full
from neurodl.runtime.reporting.progress import print_stderr

_POLL_SECONDS, _FAST_POLL_SECONDS = 0.05, 0.005
# Longer than the gateway waits for the requests in flight.
_GRACE_PERIOD_SECONDS = 1.3


class Watchdog:
    """A context manager around the command. Its thread outlives the block, so that Ctrl-C also ends a hung clean-up."""

    def __init__(self, enforces_limits: bool) -> None:
        self._enforces_limits = enforces_limits
        self._is_finished = False
        self._signal_fd, wakeup_fd = os.pipe()
        os.set_blocking(wakeup_fd, False)
        # A Python signal handler waits for the main thread, but the wakeup descriptor is written immediately.
        signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)

    def __enter__(self) -> None:
        threading.Thread(target=self._run_monitor_loop, name="neurodl-watchdog", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._is_finished = True

    def _run_monitor_loop(self) -> None:
        while not (signal_number := self._poll_stop_signal()):
            for execution in tuple(Execution.active) if self._enforces_limits else ():
                if _get_limit_error(execution):
                    deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
                    while time.monotonic() < deadline and not is_memory_nearly_full():
                        time.sleep(_FAST_POLL_SECONDS)
                    # During the grace period, the execution may have stopped or released memory.
                    if execution in Execution.active and (error := _get_limit_error(execution)):
                        self._force_exit(error.exit_status, error)
        time.sleep(_GRACE_PERIOD_SECONDS)
        self._force_exit(get_exit_status(signal_number))

    def _poll_stop_signal(self) -> int | None:
        ready = select.select([self._signal_fd], [], [], _POLL_SECONDS)[0]
        numbers = os.read(self._signal_fd, 64) if ready else b""
        return next((number for number in numbers if number in STOP_SIGNALS), None)

    def _force_exit(self, status: int, error: LimitError | None = None) -> None:
        if not self._is_finished:
            with suppress(OSError):
                if os.isatty(2):
                    # A progress bar hides the cursor.
                    os.write(2, b"\x1b[?25h\n")
            report_error(error) if error else print_stderr("interrupted")
        delete_temporary_files()
        os._exit(status)


def _get_limit_error(execution: Execution) -> LimitError | None:
    try:
        execution.check_resources()
    except LimitError as error:
        return error
    except Exception:
        # Ctrl-C may have interrupted the import of psutil on the main thread.
        pass
    return None
