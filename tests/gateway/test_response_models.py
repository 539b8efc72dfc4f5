"""A server that reports different models under one model name."""

import os
import time

import pytest

from neurodl.cli.dispatch import execute_command
from neurodl.errors import ModelError
from neurodl.gateway import Reply
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from tests.gateway.doubles import UppercaseBackend, create_inputs, request_answers, request_in_execution

CONFLICT_PATTERN = r"`uppercase` would mix.*'may'.*'june'.*--allow-mixed-models.*--response-model may"


def create_backend(response_model, **arguments):
    return UppercaseBackend(hook=lambda text, _: Reply(f"{text} {response_model}", 0, 0, response_model), **arguments)


def test_cached_and_new_answers_are_mixed_only_when_allowed():
    request_answers(create_backend("may"), ["a"])
    backend = create_backend("june")
    for _ in range(2):
        with pytest.raises(ModelError, match=CONFLICT_PATTERN):
            request_answers(backend, ["a", "b", "c"])
        assert backend.received_inputs == ["b"]
    assert request_answers(backend, ["a"]).answers == ["a may"] and request_answers(backend, ["b"]).answers == [
        "b june"
    ]
    assert request_answers(backend, ["a", "b", "c"], allow_mixed_models=True).answers == ["a may", "b june", "c june"]
    assert backend.received_inputs == ["b", "c"]


def test_clearing_the_older_response_model_resolves_the_conflict(capsys):
    request_answers(create_backend("may"), ["a"])
    request_answers(backend := create_backend("june"), ["b"])
    assert execute_command(["cache", "info"]) == 0 and "response model may: 1" in capsys.readouterr().out
    assert execute_command(["cache", "clear", "--response-model", "july"]) == 2
    assert execute_command(["cache", "clear", "--model", backend.name, "--response-model", "may"]) == 0
    assert request_answers(backend, ["a", "b"]).answers == ["a june", "b june"] and backend.received_inputs == [
        "b",
        "a",
    ]


def test_a_change_within_a_run_stops_it_and_keeps_the_answers_in_flight():
    def create_reply(text, attempt):
        time.sleep(0 if text == "w1" else 0.05)
        return Reply(text, response_model="may" if text == "w1" else "june")

    backend = UppercaseBackend(remote=True, hook=create_reply)
    with pytest.raises(ModelError, match="would mix"):
        request_answers(backend, create_inputs(500))
    assert len(backend.received_inputs) < 100
    assert (
        request_answers(backend, backend.received_inputs, cached_only=True, allow_mixed_models=True).answers
        == backend.received_inputs
    )


@pytest.mark.parametrize("no_cache", [False, True])
def test_different_tasks_of_one_run_conflict(no_cache):
    with Execution(Options(no_cache=no_cache)) as execution, pytest.raises(ModelError, match=CONFLICT_PATTERN):
        request_in_execution(execution, create_backend("may"), ["a"], task="first")
        request_in_execution(execution, create_backend("june"), ["a"], task="second")


def test_an_unknown_response_model_conflicts_with_no_other():
    request_answers(UppercaseBackend(), ["a"])
    assert request_answers(create_backend("june"), ["a", "b"]).answers == ["A", "b june"]


def test_an_export_keeps_the_response_models(tmp_path):
    request_answers(create_backend("may"), ["a"])
    request_answers(create_backend("june"), ["b"])
    export_path, cache_directory = os.fspath(tmp_path / "export"), os.fspath(tmp_path / "cache")
    assert execute_command(["cache", "export", export_path]) == 0
    assert execute_command(["cache", "import", export_path, "--cache", cache_directory]) == 0
    with pytest.raises(ModelError, match=CONFLICT_PATTERN):
        request_answers(UppercaseBackend(known_origin=None), ["a", "b"], cached_only=True, cache=cache_directory)
