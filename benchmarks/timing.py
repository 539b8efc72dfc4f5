"""Measures the wall-clock time and peak memory of a subprocess, and prints results as Markdown tables."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PYTHON = sys.executable
NEURODL = str(Path(PYTHON).with_name("neurodl"))


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def time_process(
    command: Sequence[str | Path], *, repeat: int = 1, timeout_seconds: float = 3600, cwd: Path | None = None
) -> Timing:
    """Return the fastest of `repeat` runs, with its peak memory and stdout.

    Raise `TimeoutError` if a run exceeds `timeout_seconds`, and `RuntimeError` if it fails.
    """
    timings = []
    for _ in range(repeat):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            start_time = time.perf_counter()
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=cwd)
            watchdog = threading.Timer(timeout_seconds, process.kill)
            watchdog.start()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start_time
            process.returncode = os.waitstatus_to_exitcode(status)
            watchdog.cancel()
            if seconds >= timeout_seconds:
                raise TimeoutError(f"{command} ran for over {timeout_seconds:g} s")
            stdout.seek(0)
            stderr.seek(0)
            if process.returncode:
                raise RuntimeError(f"{command} exited with status {process.returncode}:\n{stderr.read()}")
            timings.append(Timing(seconds, usage.ru_maxrss / 1024, stdout.read()))
    return min(timings)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table, and flush it so that a long benchmark shows its progress."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
