"""The process's single connection to Ray. It outlives an execution, so that the workers' models stay loaded."""

import faulthandler
import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from neurodl.errors import LimitError, UsageError
from neurodl.runtime.execution import Execution

_CONNECT_TIMEOUT_SECONDS = 5
_lock = threading.Lock()
# The `cluster` option of the execution that opened the connection.
_address: str | None = None
# Ray reads the token only once per process.
_AUTH_TOKEN = secrets.token_hex(32)


class ClusterNode(Struct, frozen=True):
    id: str
    core_count: int
    gpu_count: int
    # The memory that Ray may give to tasks.
    memory_bytes: int


def check_cluster(address: str) -> None:
    """Raise `UsageError` at once if `address` is unusable. Ray itself would retry for minutes."""
    if not find_spec("ray"):
        hint = "; if there is no build of Ray for this Python, use Python 3.14" * (sys.version_info >= (3, 15))
        raise UsageError(f"--cluster needs Ray, which is not installed: pip install 'neurodl[cluster]'{hint}")
    if (address := _resolve_address(address)) in ("local", "auto"):
        return
    try:
        url = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if not (url.hostname and url.port) or url.path:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UsageError(f"--cluster: expected local, auto, HOST:PORT or ray://HOST:PORT, got {address!r}") from None
    except OSError as error:
        raise UsageError(f"--cluster: cannot connect to {address}: {error.strerror or error}") from None


def connect_cluster(execution: Execution) -> Any:
    """Return the `ray` module, connected to the cluster of `execution.options`."""
    address = execution.options.cluster
    assert address
    future: Future[Any] = Future()
    with execution.progress.track_task(f"{'starting' if address == 'local' else 'joining'} the cluster"):
        threading.Thread(target=_hold_connection, args=(address, future), name="neurodl-ray", daemon=True).start()
        return future.result()


def list_nodes(ray: Any, execution: Execution) -> list[ClusterNode]:
    """Return the live nodes that have a CPU or GPU. `--threads` limits the core count of each."""
    nodes = []
    for node in ray.nodes():
        cores, gpus, memory = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory"))
        if execution.options.device == "cpu":
            gpus = 0
        if node["Alive"] and (cores or gpus):
            nodes.append(ClusterNode(node["NodeID"], min(cores, execution.options.threads or cores), gpus, memory))
    if not nodes:
        raise LimitError(f"the cluster {execution.options.cluster} has no live node with a CPU or GPU")
    return nodes


def _resolve_address(address: str) -> str:
    """Resolve `auto` here, because Ray would treat RAY_ADDRESS=local as a cluster that is open to the network."""
    return (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address


def _hold_connection(address: str, future: Future[Any]) -> None:
    global _address
    try:
        with _lock:
            if is_new := not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
                _initialize_ray(_resolve_address(address))
                _address = address
            elif address not in (_address, "auto"):
                raise ValueError("this process is connected to another Ray cluster, which `auto` would use")
    except BaseException as error:
        return future.set_exception(UsageError(f"--cluster: cannot use {address}: {error}"))
    future.set_result(sys.modules["ray"])
    if is_new:
        # On Linux, Ray's processes are killed when the thread that started them ends.
        threading.Event().wait()


def _initialize_ray(address: str) -> None:
    with _preserve_process_settings(), ExitStack() as stack:
        settings = stack.enter_context(restrict_to_loopback()) if address == "local" else {}
        # This listener would print a worker's death to standard output, among the results.
        stack.enter_context(_patch_ray("ray._private.worker.listen_error_messages", _do_nothing))
        # Under `uv run`, Ray would upload the whole working directory to the cluster.
        stack.enter_context(_patch_ray("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # Ray's native handler would intercept SIGTERM and print a stack trace.
        stack.enter_context(_patch_ray("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        import ray

        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **settings)


@contextmanager
def _preserve_process_settings() -> Iterator[None]:
    """Undo the process-wide changes that importing and initializing Ray makes, but that Ray does not need."""
    exception_hook, record_factory = sys.excepthook, logging.getLogRecordFactory()
    had_fault_handler = faulthandler.is_enabled()
    try:
        with _set_environment(**{name: os.environ.get(name, "") for name in ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")}):
            yield
    finally:
        sys.excepthook = exception_hook
        logging.setLogRecordFactory(record_factory)
        if not had_fault_handler:
            faulthandler.disable()


@contextmanager
def restrict_to_loopback() -> Iterator[dict[str, Any]]:
    """Yield the settings with which a Ray node that is started inside the block uses only the loopback interface."""
    with (
        _set_environment(
            # Despite its name, this is what keeps every socket on loopback, on Linux too.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            # Without a token, any user of this machine could run code through those sockets.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=_AUTH_TOKEN,
        ),
        # The application may have imported Ray before the variable was set.
        _patch_ray("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # The dashboard process queries the cloud metadata addresses, even with the dashboard and usage statistics
        # off, and no setting prevents it from starting.
        _patch_ray("ray._private.node.Node.start_api_server", _do_nothing),
    ):
        # TPU detection queries those addresses too.
        yield {"include_dashboard": False, "resources": {"TPU": 0}}


@contextmanager
def _patch_ray(name: str, value: object) -> Iterator[None]:
    from importlib.metadata import version
    from unittest.mock import patch

    with ExitStack() as stack:
        try:
            stack.enter_context(patch(name, value))
        except AttributeError, ImportError:
            raise ValueError(
                f"Ray {version('ray')} has no {name}, which neurodl must override; install Ray 2.61"
            ) from None
        yield


def _do_nothing(*_: object, **__: object) -> None:
    pass


@contextmanager
def _set_environment(**settings: str) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
