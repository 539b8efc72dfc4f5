"""Signal handlers of the command line. The library installs none."""

import signal

# Windows has no SIGHUP.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_received_signals: list[int] = []


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. It unwinds as Ctrl-C does, but also ends the REPL."""


def install_signal_handlers(include_sigint: bool) -> None:
    for number in STOP_SIGNALS:
        # A signal that the parent ignores, as under `nohup` or in a background job, stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN and (include_sigint or number != signal.SIGINT):
            signal.signal(number, _handle_signal)


def _handle_signal(number: int, _frame: object) -> None:
    _received_signals.append(number)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    # `timeout` and shells send the signal twice, and the second must not abort the clean-up.
    if len(_received_signals) == 1:
        raise Terminated


def get_received_signal() -> int | None:
    return _received_signals[0] if _received_signals else None


def get_exit_status(signal_number: int) -> int:
    return 128 + signal_number
