import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.cluster.markers import requires_ray


@requires_ray
def test_a_running_cluster_is_used_while_a_gpu_is_held_and_after_a_node_dies():
    # The paths of Ray's sockets must be short.
    with TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
        process = subprocess.run(
            [sys.executable, "-m", "tests.cluster.two_nodes"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "RAY_TMPDIR": temp_directory},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert process.stdout == "done\n", process.stderr
