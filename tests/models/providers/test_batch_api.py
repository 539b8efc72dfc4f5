"""Requests through a provider's Batch API, and batches that outlive the run that submitted them."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import pytest
from pytest import approx

import neurodl
from neurodl.gateway.dispatch import congestion_control
from neurodl.gateway.dispatch.pending_requests import PendingRequests
from neurodl.models.providers.transport import batch_api
from tests.models.conftest import ScriptedServer

PROGRAM = """
@gpt("Describe {{n}}: {{text}}", model = "slow") type describe(bound n: i32, text: String)
rel out(n, text) = n in 0..12 and describe(n, text)
query out
"""
REPLY = ScriptedServer.build_completion({"text": "a number"}, prompt_tokens=1000)


class BatchServer(HTTPServer):
    """`script(body)` returns a status and a body, an error without a response, or None for an unprocessed request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), BatchHandler)
        self.files, self.batches, self.status = [], [], "completed"
        self.script = lambda body: (200, REPLY)
        # Called after a batch is created. It may return the status of the response.
        self.on_create = lambda: 200
        self.list_status = 200

    @property
    def batch_sizes(self):
        return [len(self.files[int(batch["input_file_id"])]) for batch in self.batches]

    def handle_error(self, request, address):
        """A killed client does not read its response."""


class BatchHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/files":
            assert self.headers["Content-Type"].startswith("multipart/form-data; boundary=")
            server.files.append([json.loads(line) for line in data.splitlines() if line.startswith(b"{")])
            return self.send_json({"id": str(len(server.files) - 1)})
        assert self.path == "/v1/batches"
        batch = json.loads(data)
        server.batches.append(batch | {"id": str(len(server.batches)), "output_file_id": batch["input_file_id"]})
        self.send_json(server.batches[-1], server.on_create() or 200)

    def do_GET(self):
        server = self.server
        match self.path.partition("?")[0].split("/")[2:]:
            case ["batches"]:
                self.send_json({"data": server.batches, "has_more": False}, server.list_status)
            case ["batches", batch_id]:
                self.send_json(server.batches[int(batch_id)] | {"status": server.status})
            case ["files", file_id, "content"]:
                results = []
                for line in reversed(server.files[int(file_id)]):
                    result = server.script(line["body"])
                    error = result if isinstance(result, dict) else None
                    response = {"status_code": result[0], "body": result[1]} if result and not error else None
                    results.append({"custom_id": line["custom_id"], "response": response, "error": error})
                self.send_json(*results[:1], extra_lines=results[1:])

    def send_json(self, value, status=200, extra_lines=()):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write("\n".join(map(json.dumps, [value, *extra_lines])).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(tmp_path, monkeypatch):
    with BatchServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        lines = f'base_url = "http://127.0.0.1:{server.server_port}/v1"\nmodel = "m"\ninput_price = 10\n'
        (tmp_path / "config.toml").write_text(f"[endpoints.slow]\n{lines}batch_api = true")
        monkeypatch.setenv("NEURODL_CONFIG", str(tmp_path / "config.toml"))
        monkeypatch.setattr(batch_api, "INITIAL_POLL_SECONDS", 0.01)
        monkeypatch.setattr(congestion_control, "INITIAL_BACKOFF_SECONDS", 0.002)
        yield server
        server.shutdown()


def run_program(source=PROGRAM, **options):
    return neurodl.compile(source, allow="remote", quiet=True).run(**options)


def list_journal_files():
    return list(Path(os.environ["NEURODL_CACHE"]).glob("batches/*/*"))


def test_requests_form_batches_and_each_gets_its_own_result(provider, monkeypatch):
    monkeypatch.setattr(batch_api, "MAX_BATCH_REQUESTS", 7)

    def echo_number(body):
        number = body["messages"][-1]["content"].split("Describe ")[1].split(":")[0]
        return 200, ScriptedServer.build_completion({"text": number}, prompt_tokens=1000)

    provider.script = echo_number
    result = run_program()
    assert list(result["out"]) == [(number, str(number)) for number in range(12)]
    assert (result.stats.model_calls, result.stats.cost) == (12, approx(0.12))
    run_program()
    assert provider.batch_sizes == [7, 5] and not list_journal_files()


def test_batch_survives_a_kill_before_its_id_is_known(provider):
    command = [sys.executable, "-m", "neurodl", "run", "-", "--allow", "remote"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        provider.on_create = process.kill
        process.communicate(PROGRAM, timeout=120)
    assert process.returncode == -9
    assert len(run_program()["out"]) == 12 and provider.batch_sizes == [12]


def test_later_runs_collect_a_batch_in_parts_and_submit_only_the_rest(provider, monkeypatch):
    def interrupt_wait(*_):
        raise KeyboardInterrupt

    provider.status = "in_progress"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batch_api.BatchClient, "_wait_seconds", interrupt_wait)
        run_program()
    provider.status = "completed"
    assert len(run_program(PROGRAM.replace("0..12", "0..5"))["out"]) == 5
    assert len(run_program(PROGRAM.replace("0..12", "0..15"))["out"]) == 15
    assert provider.batch_sizes == [12, 3] and not list_journal_files()


@pytest.mark.parametrize(
    ("owner", "method_name", "call_index"),
    [
        *((batch_api.BatchJournal, "save_submission", index) for index in range(3)),
        (batch_api.BatchClient, "_download_results", 0),
        *((PendingRequests, "store_outcomes", index) for index in range(2)),
    ],
)
def test_crash_at_any_step_submits_no_request_twice(provider, monkeypatch, owner, method_name, call_index):
    method, call_counter = getattr(owner, method_name), count()

    def call_or_crash(*arguments):
        if next(call_counter) >= call_index:
            raise SystemExit
        return method(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(owner, method_name, call_or_crash)
        run_program()
    assert len(run_program()["out"]) == 12 and provider.batch_sizes == [12]


def test_embeddings_use_the_batch_api_and_store_no_key(provider, tmp_path, monkeypatch):
    config = tmp_path / "config.toml"
    config.write_text(config.read_text() + "\napi_key_env = 'SLOW_KEY'")
    monkeypatch.setenv("SLOW_KEY", key := "k3y-of-the-user")
    monkeypatch.setattr(batch_api.BatchClient, "_prune_journal", lambda *_: None)
    provider.script = lambda body: (200, {"data": [{"embedding": [1.0, len(body["input"][0])]}], "model": key})
    source = """
    @embed(model = "slow") type $vector(text: String) -> Tensor
    rel text = {"a", "bc"}
    rel out(t, $vector(t)) = text(t)
    query out
    """
    assert len(run_program(source)["out"]) == 2 and provider.batch_sizes == [2]
    assert [batch["endpoint"] for batch in provider.batches] == ["/v1/embeddings"]
    files = [path for path in Path(os.environ["NEURODL_CACHE"]).rglob("*") if path.is_file()]
    assert list_journal_files() and not any(key.encode() in path.read_bytes() for path in files)


def test_failed_creation_that_took_effect_is_not_repeated(provider):
    provider.on_create = lambda: 500
    assert len(run_program()["out"]) == 12 and provider.batch_sizes == [12]


def test_creation_is_retried_if_the_server_cannot_list_batches(provider):
    statuses = [200, 500]
    provider.on_create, provider.list_status = statuses.pop, 404
    assert len(run_program()["out"]) == 12


def test_error_without_a_response_fails_only_its_row(provider):
    error = {"code": "context_length_exceeded", "message": "too many tokens"}
    provider.script = lambda body: error if "Describe 7" in str(body) else (200, REPLY)
    result = run_program(PROGRAM.replace('"slow"', '"slow", on_error = "failed"'))
    assert len(result["out"]) == 11 and provider.batch_sizes == [12]


def test_batch_with_other_headers_is_not_collected(provider, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_api.BatchClient, "_prune_journal", lambda *_: None)
        run_program()
    config = tmp_path / "config.toml"
    config.write_text(config.read_text() + "\nextra_headers = {x-deployment = 'other'}")
    run_program()
    assert provider.batch_sizes == [12, 12]


def test_only_failed_requests_are_submitted_again(provider):
    failures = [None, (500, {"error": {"message": "busy"}}), (200, ScriptedServer.build_completion("{"))]
    provider.script = lambda body: failures.pop() if failures else (200, REPLY)
    result = run_program()
    assert len(result["out"]) == 12 and provider.batch_sizes == [12, 3] and result.stats.model_calls == 13


def test_rejected_parameter_is_dropped_in_the_next_batch(provider):
    error = {"error": {"message": "unsupported", "param": "temperature"}}
    provider.script = lambda body: (400, error) if "temperature" in body else (200, REPLY)
    assert len(run_program()["out"]) == 12 and provider.batch_sizes == [12, 12]


def test_cancelled_batch_stops_the_run_and_keeps_its_results(provider):
    provider.status = "cancelled"
    provider.script = lambda body: None if "Describe 1" in str(body) else (200, REPLY)
    with pytest.raises(neurodl.ModelError, match="ended as cancelled"):
        run_program()
    provider.status, provider.script = "completed", lambda body: (200, REPLY)
    assert len(run_program()["out"]) == 12 and provider.batch_sizes == [12, 3]


@pytest.mark.parametrize(("limit", "batch_sizes"), [({"max_calls": 5}, [5]), ({"max_cost": 0.05}, [1, 4])])
def test_budgets_limit_what_is_submitted(provider, limit, batch_sizes):
    with pytest.raises(neurodl.LimitError, match="needs 7 more calls"):
        run_program(**limit)
    assert provider.batch_sizes == batch_sizes
