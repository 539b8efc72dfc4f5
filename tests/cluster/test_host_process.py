import os
import shlex
import subprocess
import sys

from tests.cluster.markers import requires_ray

DRIVER_SCRIPT = """
import faulthandler, logging, os, signal, sys
import neurodl
from neurodl import tuning

def get_process_settings():
    return dict(os.environ), sys.excepthook, logging.getLogRecordFactory(), faulthandler.is_enabled()

tuning.PARTITION_DELTA = 8
signal.signal(signal.SIGTERM, lambda *_: print("handled SIGTERM"))
expected_settings = get_process_settings()
program = neurodl.compile('''
    rel edge(i, (i + 1) % 40) = i in 0..40
    rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))
''')
assert program.run(cluster="local", quiet=True, timeout=200).stats.remote_tasks
assert get_process_settings() == expected_settings

import ray
from ray._private.runtime_env.uv_runtime_env_hook import _get_uv_run_cmdline

assert _get_uv_run_cmdline() == ["uv", "run"]
print("runtime environment:", dict(ray.get_runtime_context().runtime_env))
signal.raise_signal(signal.SIGTERM)
"""


@requires_ray
def test_under_uv_run_nothing_is_uploaded_and_process_settings_are_unchanged(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER_SCRIPT)
    (tmp_path / "run").write_text(f"{shlex.quote(sys.executable)} driver.py\nexit $?\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # Ray detects uv by the command line of an ancestor process, which here is a shell.
    process = subprocess.run(
        ["uv", "run"], executable="/bin/sh", cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.stdout == "runtime environment: {}\nhandled SIGTERM\n", process.stderr
    assert "SIGTERM" not in process.stderr
