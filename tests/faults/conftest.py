import subprocess
import sys

import pytest

from tests.models.conftest import server  # noqa: F401


@pytest.fixture
def start(tmp_path):
    """Start the command line in `tmp_path`, after executing the Python code `setup`. It is killed after the test."""
    processes = []

    def start_process(*arguments, setup=""):
        script = f"{setup}\nfrom neurodl.cli import main\nmain()"
        process = subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with process:
            process.kill()
