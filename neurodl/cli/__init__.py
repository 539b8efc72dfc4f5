"""The `neurodl` command, a thin client of the Python API. `main` sets up the streams and signals of the process."""

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import suppress

from neurodl.cli.signals import get_exit_status, get_received_signal, install_signal_handlers


def main() -> None:
    # Start-up allocates many objects but no garbage. Each subcommand enables the collector again.
    gc.disable()
    _prepare_streams()
    argv = sys.argv[1:]
    try:
        # The language server has nothing to save, and the REPL continues after Ctrl-C.
        if argv[:1] != ["lsp"]:
            install_signal_handlers(include_sigint=argv[:1] != ["repl"])
        status = _execute_with_watchdog(argv)
    except BaseException as error:
        # An interrupted import may raise any exception.
        if not (get_received_signal() or isinstance(error, KeyboardInterrupt)):
            raise
        with suppress(OSError):
            print("interrupted", file=sys.stderr)
        status = get_exit_status(signal.SIGINT)
    if status and (signal_number := get_received_signal()):
        status = get_exit_status(signal_number)
    if sys.gettrace() or sys.getprofile():
        sys.exit(status)
    # All files are closed, and interpreter shutdown would take a tenth of a short run, so skip it.
    atexit._run_exitfuncs()
    os._exit(status)


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        # The stream is None if its descriptor was closed when the process started.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def _execute_with_watchdog(argv: list[str]) -> int:
    from neurodl.cli.dispatch import execute_command

    # The other subcommands continue after Ctrl-C, or have no long operation.
    if not (argv and argv[0] in ("run", "why", "check", "test", "plan", "cache") and os.name == "posix"):
        return execute_command(argv)
    from neurodl.cli.watchdog import Watchdog

    with Watchdog(enforces_limits="--watch" not in argv):
        return execute_command(argv)
