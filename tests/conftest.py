import os
import subprocess
import sys
from typing import NamedTuple

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Every core has a worker, and the threads of torch and BLAS would spin while they wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def imported(self):
        """The modules, of a run with PYTHONPROFILEIMPORTTIME set."""
        imported = {line.rpartition("|")[2].strip() for line in self.stderr.splitlines()}
        assert "numpy" in imported
        return imported


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    """No test sees the user's answer cache, configuration, default model, servers or keys."""
    for name in list(os.environ):
        if name in ("NEURODL_MODEL", "OLLAMA_HOST") or name.startswith(("OPENAI_", "GEMINI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NEURODL_CONFIG", os.devnull)
    monkeypatch.setenv("NEURODL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def cli(tmp_path):
    """`cli("run", "-", stdin=source)` runs the command in a new process, by default in `tmp_path`."""

    def run(*arguments, stdin="", cwd=tmp_path, env=None, timeout=120):
        process = subprocess.run(
            [sys.executable, "-m", "neurodl", *map(str, arguments)],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=cwd,
            env={**os.environ, **(env or {})},
            timeout=timeout,
        )
        return Outcome(process.returncode, process.stdout, process.stderr)

    return run
