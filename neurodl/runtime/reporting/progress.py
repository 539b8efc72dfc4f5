"""Messages on stderr: notes, warnings, and progress bars that a background thread draws for slow tasks."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from neurodl.errors import NeurodlWarning
from neurodl.values.escapes import escape_controls

# Seconds before a task is shown, and between two lines when stderr is not a terminal.
DISPLAY_DELAY_SECONDS = 1.0
LINE_INTERVAL_SECONDS = 10.0
_REFRESH_SECONDS = 0.1
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


def print_stderr(text: str) -> None:
    """Print `text` with control characters escaped. A full disk or a broken pipe on stderr must not stop a run."""
    if sys.stderr:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{escape_controls(text, keep_layout=True)}\n")
            sys.stderr.flush()


def issue_warning(text: str) -> None:
    """Issue a `NeurodlWarning`, attributed to the first caller outside the package."""
    warnings.warn(
        escape_controls(text, keep_layout=True), NeurodlWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,)
    )


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each `NeurodlWarning` to stderr as plain text. This is process-wide, so only the CLI may use it."""
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if category is NeurodlWarning:
            print_stderr(str(message))
        else:
            show_other_warning(message, category, *location)

    with warnings.catch_warnings(action="always", category=NeurodlWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


class Progress:
    """The messages of one execution. `quiet` suppresses all of them except those of `print_message`."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._issued_warnings: set[str] = set()

    def print_message(self, text: str) -> None:
        """Print output that the user has requested explicitly, such as `--stats`."""
        print_stderr(text)

    def print_note(self, text: str) -> None:
        if not self._quiet:
            self.print_message(text)

    def warn_once(self, text: str) -> None:
        """Issue `text` as a `NeurodlWarning`, at most once in a run."""
        if text not in self._issued_warnings:
            self._issued_warnings.add(text)
            if not self._quiet:
                issue_warning(text)

    def skip_warnings(self, texts: Iterable[str]) -> None:
        """Make `warn_once` ignore `texts`, which the user has already seen."""
        self._issued_warnings.update(texts)

    @contextmanager
    def track_task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[float], None]]:
        """Show the block as a task if it runs for a second. Yield a function that adds to the completed amount."""
        task = _ProgressTask(label, total, unit)
        if not self._quiet:
            _DISPLAY.add_task(task)
        try:
            yield task.add_completed
        finally:
            _DISPLAY.remove_task(task)


class _ProgressTask:
    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self.label, self.total, self._unit = label, total, unit
        self.completed: float = 0
        self.start_time = time.monotonic()
        self.next_display_time = self.start_time + DISPLAY_DELAY_SECONDS

    def add_completed(self, amount: float) -> None:
        self.completed += amount

    def format_count(self) -> str:
        if self.total is None:
            return f"{self.completed:,.0f} {self._unit}".rstrip() if self.completed else ""
        return f"{self.completed:,.0f} of {self.total:,} {self._unit}".rstrip()


class _ProgressDisplay:
    """The process-wide display of tasks: Rich bars on a terminal, else a periodic line. Its thread exits when idle."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._lock = threading.Lock()
        # Each open task, with its Rich task id once it has a bar.
        self._tasks: dict[_ProgressTask, Any] = {}
        self._thread: threading.Thread | None = None
        self._bars: Any = None

    def add_task(self, task: _ProgressTask) -> None:
        with self._lock:
            self._tasks[task] = None
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_refresh_loop, name="neurodl-progress", daemon=True)
                self._thread.start()

    def remove_task(self, task: _ProgressTask) -> None:
        with self._lock:
            if (bar := self._tasks.pop(task, None)) is not None:
                self._bars.remove_task(bar)
                if not self._bars.tasks:
                    bars, self._bars = self._bars, None
                    # The terminal may have been closed.
                    with suppress(OSError):
                        bars.stop()

    def _run_refresh_loop(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS if self._bars else DISPLAY_DELAY_SECONDS / 4)
            with self._lock:
                if not self._tasks:
                    self._thread = None
                    return
                now = time.monotonic()
                if visible_tasks := [task for task in self._tasks if task.next_display_time <= now]:
                    # While the bars are shown, `sys.stderr` is Rich's proxy, which is not a terminal.
                    if self._bars or (sys.stderr and sys.stderr.isatty()):
                        with suppress(OSError):
                            self._draw_bars(visible_tasks)
                    else:
                        self._print_lines(visible_tasks, now)

    def _print_lines(self, tasks: list[_ProgressTask], now: float) -> None:
        for task in tasks:
            task.next_display_time = now + LINE_INTERVAL_SECONDS
            count = task.format_count()
            print_stderr(escape_controls(f"{task.label}{count and ': '}{count} ({now - task.start_time:.0f} s)"))

    def _draw_bars(self, tasks: list[_ProgressTask]) -> None:
        if not self._bars:
            from rich import console, progress

            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[count]}"),
                progress.TimeRemainingColumn(),
                console=console.Console(file=sys.stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._bars.start()
        for task in tasks:
            if self._tasks[task] is None:
                self._tasks[task] = self._bars.add_task(escape_controls(task.label), total=task.total, count="")
            self._bars.update(self._tasks[task], completed=task.completed, count=task.format_count())
        self._bars.refresh()


_DISPLAY = _ProgressDisplay()
if sys.platform != "win32":
    # Another thread may hold its lock at the moment of a fork.
    os.register_at_fork(after_in_child=_DISPLAY.reset_state)
