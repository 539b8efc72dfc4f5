"""`Gateway.ask`: deduplication, cache keys, row errors, dry runs and call limits."""

import subprocess
import sys

import pytest

from neurodl.errors import DataError, LimitError, ModelError
from neurodl.gateway import BadInput, BadReply, Origin, RowFault, redact_url
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from tests.gateway.doubles import FIRST_ORIGIN, UppercaseBackend, create_inputs, request_answers, request_in_execution


@pytest.mark.parametrize("no_cache", [False, True])
def test_no_request_is_sent_twice_in_a_run(no_cache):
    backend = UppercaseBackend(batch_size=2)
    with Execution(Options(no_cache=no_cache)) as execution:
        first = request_in_execution(execution, backend, ["b", "a", "b", "c"])
        second = request_in_execution(execution, backend, ["c", "d"], predicate="other")
    assert (first.answers, second.answers) == (["B", "A", "B", "C"], ["C", "D"])
    assert backend.received_inputs == ["b", "a", "c", "d"]
    assert first.keys[3] == second.keys[0] and len(set(first.keys)) == 3
    uppercase, other = execution.stats.models["uppercase"], execution.stats.models["other"]
    assert (uppercase.calls, uppercase.hits, uppercase.input_tokens, uppercase.output_tokens) == (3, 0, 9, 3)
    assert (other.calls, other.hits) == (1, 0)


def test_a_later_run_sends_only_new_inputs():
    request_answers(UppercaseBackend(), create_inputs(2000))
    backend = UppercaseBackend()
    assert request_answers(backend, create_inputs(2002)).answers == [text.upper() for text in create_inputs(2002)]
    assert backend.received_inputs == ["w2000", "w2001"]


def test_inputs_with_line_breaks_have_distinct_keys():
    inputs = ["a\nb", "a", "b", "a\rb", "a\u2028b", ""]
    assert request_answers(UppercaseBackend(), inputs).answers == [text.upper() for text in inputs]


def test_no_cache_writes_nothing(tmp_path):
    request_answers(UppercaseBackend(), ["a"], no_cache=True, cache=str(tmp_path / "c"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [{"known_origin": Origin("http://second.test/v1", "r1")}, {"known_origin": Origin(FIRST_ORIGIN.server, "r2")}],
)
def test_another_origin_is_a_miss(change):
    request_answers(UppercaseBackend(), ["a"])
    backend = UppercaseBackend(**change)
    request_answers(backend, ["a"])
    assert backend.received_inputs == ["a"]


def test_another_task_or_model_is_a_miss():
    backend = UppercaseBackend()
    request_answers(backend, ["a"], task={"examples": [1]})
    request_answers(backend, ["a"], task={"examples": [2]})
    backend.name = "test:other"
    request_answers(backend, ["a"], task={"examples": [2]})
    assert backend.received_inputs == ["a"] * 3


def test_a_machine_without_the_model_replays_recorded_origins():
    request_answers(UppercaseBackend(), ["a", "b"])
    request_answers(UppercaseBackend(known_origin=Origin(FIRST_ORIGIN.server, "r2")), ["a"])
    backend = UppercaseBackend(known_origin=None)
    assert request_answers(backend, ["a", "b"]).answers == ["A", "B"]
    assert (backend.received_inputs, backend.resolve_count) == ([], 0)


def test_the_origin_used_last_is_replayed():
    first = request_answers(UppercaseBackend(), ["a"])
    second = request_answers(UppercaseBackend(known_origin=Origin("", "r2")), ["a"])
    assert request_answers(UppercaseBackend(known_origin=None), ["a"]).keys == second.keys
    request_answers(UppercaseBackend(), ["a"])
    assert request_answers(UppercaseBackend(known_origin=None), ["a"]).keys == first.keys


@pytest.mark.parametrize(("resolved", "expected_requests"), [(FIRST_ORIGIN, ["b"]), (Origin("", "r2"), ["a", "b"])])
def test_a_miss_resolves_the_origin(resolved, expected_requests):
    request_answers(UppercaseBackend(), ["a"])
    backend = UppercaseBackend(known_origin=None, resolved_origin=resolved)
    request_answers(backend, ["a", "b"])
    assert (backend.received_inputs, backend.resolve_count) == (expected_requests, 1)


def test_redact_url_removes_credentials():
    assert redact_url("https://ann:pw@Example.test:8443/v1/?key=k#f") == "https://example.test:8443/v1"
    assert redact_url("box:11434") == "http://box:11434"


def test_a_failure_names_its_row_and_is_not_stored():
    failing = UppercaseBackend(batch_size=4, hook=lambda text, _: text == "w5" and RowFault("refused\x1b[2J"))
    with pytest.raises(ModelError, match=r"shout.ndl:1:1: `uppercase`.*\(w5\): refused\\u\{1b\}"):
        request_answers(failing, create_inputs(12))
    backend = UppercaseBackend()
    request_answers(backend, create_inputs(12))
    assert backend.received_inputs == ["w5", "w8", "w9", "w10", "w11"]


def test_rejected_rows_are_not_requested_again_in_the_run():
    backend = UppercaseBackend(hook=lambda text, _: text == "b" and RowFault("too long"))
    with Execution(Options()) as execution:
        for _ in range(2):
            results = request_in_execution(execution, backend, ["a", "b", "c", "b"], keep_going=True)
            assert results.answers == ["A", None, "C", None]
            assert results.failures == [(1, "too long"), (3, "too long")]
        with pytest.raises(ModelError, match="too long"):
            request_in_execution(execution, backend, ["b"])
    assert backend.received_inputs == ["a", "b", "c"]
    assert execution.stats.models["uppercase"].failures == 1


def test_a_server_error_ignores_keep_going():
    def inject_error(text, attempt):
        raise ModelError("wrong key")

    backend = UppercaseBackend(remote=True, hook=inject_error)
    with pytest.raises(ModelError, match=r"\(w0\): wrong key"):
        request_answers(backend, create_inputs(500), keep_going=True)
    assert len(backend.received_inputs) <= 8


def test_a_bad_input_raises_data_error():
    with pytest.raises(DataError, match="broken"):
        request_answers(UppercaseBackend(hook=lambda *_: BadInput("broken")), ["a"])


def test_a_failing_batch_is_bisected_to_its_bad_row():
    def inject_error(text, attempt):
        if text == "w6":
            raise RowFault("out of memory")

    results = request_answers(UppercaseBackend(batch_size=8, hook=inject_error), create_inputs(8), keep_going=True)
    assert results.failures == [(6, "out of memory")]
    assert results.answers == ["W0", "W1", "W2", "W3", "W4", "W5", None, "W7"]


def test_a_bad_reply_is_retried_twice():
    assert request_answers(UppercaseBackend(hook=lambda _, attempt: attempt < 3 and BadReply("no")), ["a"]).answers == [
        "A"
    ]
    backend = UppercaseBackend(hook=lambda *_: BadReply("not a number"))
    with pytest.raises(ModelError, match="not a number"):
        request_answers(backend, ["b"])
    assert backend.received_inputs == ["b"] * 3


def test_a_dry_run_counts_cache_misses():
    request_answers(UppercaseBackend(), ["a"])
    backend = UppercaseBackend(known_origin=None)
    with Execution(Options(dry_run=True, max_calls=0)) as execution:
        assert request_in_execution(execution, backend, ["a", "four", "four", "by"]).answers == ["A", None, None, None]
        request_in_execution(execution, backend, ["a", "by"], predicate="other")
    assert (backend.received_inputs, backend.resolve_count) == ([], 0)
    assert (execution.stats.model_calls, execution.stats.models["uppercase"].input_tokens) == (2, 6)


def test_cached_only_refuses_a_miss():
    request_answers(UppercaseBackend(), ["a"])
    backend = UppercaseBackend(known_origin=None)
    with pytest.raises(ModelError, match=r"1 of the 2 inputs.*--cached-only.*\(b\)"):
        request_answers(backend, ["a", "b"], cached_only=True)
    assert (backend.received_inputs, backend.resolve_count) == ([], 0)


@pytest.mark.parametrize("backend_options", [{"batch_size": 4}, {"remote": True}])
def test_max_calls_stops_before_the_next_call_and_keeps_the_rest(backend_options):
    backend = UppercaseBackend(**backend_options)
    with pytest.raises(LimitError, match=r"needs 4 more calls.*limit of 6"):
        request_answers(backend, create_inputs(10), max_calls=6)
    assert sorted(backend.received_inputs) == create_inputs(6)
    request_answers(backend, create_inputs(10), max_calls=4)
    assert sorted(backend.received_inputs) == create_inputs(10)
    request_answers(backend, create_inputs(10), max_calls=0)


def test_max_calls_spans_the_predicates_of_a_run():
    backend = UppercaseBackend()
    with Execution(Options(max_calls=3)) as execution, pytest.raises(LimitError):
        request_in_execution(execution, backend, ["a", "b"])
        request_in_execution(execution, backend, ["c", "d"], predicate="other")
    assert backend.received_inputs == ["a", "b", "c"]


def test_a_remote_step_over_the_default_limit_sends_nothing():
    backend = UppercaseBackend(remote=True, batch_size=1000)
    with pytest.raises(LimitError, match=r"needs 10,001 more calls.*--max-calls 10001"):
        request_answers(backend, create_inputs(10_001))
    assert not backend.received_inputs
    assert len(request_answers(backend, create_inputs(10_001), max_calls=10_001).answers) == 10_001
    assert (
        len(request_answers(UppercaseBackend(batch_size=1000), create_inputs(10_001), task="local").answers) == 10_001
    )


def test_debug_shows_prompts_and_replies_as_plain_text(capsys):
    with Execution(Options(quiet=True)) as execution:
        request_in_execution(execution, UppercaseBackend(), ["a"], debug=lambda row: "Shout \x1b[31ma")
    assert capsys.readouterr().err == '[uppercase] prompt: Shout \\u{1b}[31ma\n[uppercase] reply (new): "A"\n'


def test_executions_of_one_database_share_answers():
    backend, database = UppercaseBackend(known_origin=None), Database()
    for _ in range(2):
        with Execution(Options(no_cache=True), database) as execution:
            assert request_in_execution(execution, backend, ["a"]).answers == ["A"]
    assert backend.received_inputs == ["a"]


def test_backend_may_opt_out_of_the_cache():
    class UncachedBackend(UppercaseBackend):
        cacheable = False

    for _ in range(2):
        with Execution(Options()) as execution:
            request_in_execution(execution, UncachedBackend(), ["a"])
        assert execution.stats.model_calls == 1


def test_the_cache_and_the_dispatcher_are_imported_on_first_use():
    request_answers(UppercaseBackend(), ["a"])
    script = """
import sys
from tests.gateway.doubles import UppercaseBackend, request_answers

for inputs in [], ["a"], ["b"]:
    if inputs:
        request_answers(UppercaseBackend(), inputs)
    print("sqlite3" in sys.modules, "neurodl.gateway.dispatch.dispatcher" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["False False", "True False", "True True"]
