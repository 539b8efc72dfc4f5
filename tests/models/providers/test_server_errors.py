"""Error responses: rejected parameters, errors of one row, rate limits and overload."""

import json
import re
import threading
import time

import pytest
from pytest import approx

import neurodl
from neurodl.gateway.dispatch import dispatcher
from neurodl.models.providers.connection import CONTROL_TEXT
from neurodl.models.providers.transport.endpoints import Endpoint
from tests.models.programs import get_error_message, get_probabilities, run_program

PETS = 'choices = ["cat", "dog"]'
PET_TOKENS = [{"cat": 0.75, "dog": 0.25}]
PET_PROBABILITIES = approx({("cat",): 0.75, ("dog",): 0.25})
MANY_ROWS = [f"lake {index}" for index in range(30)]


def reject_if(server, is_rejected, message, accepted_reply, status=400):
    server.script = lambda _, body: server.build_error(status, message) if is_rejected(body) else accepted_reply


def get_request_of_last_row(server):
    """The last row starts after the first success, so its request has only the necessary changes."""
    requests_by_row = {re.search(r"lake \d+", json.dumps(body))[0]: body for body in server.requests}
    return list(requests_by_row.values())[-1]


@pytest.fixture
def retried_errors(monkeypatch):
    """The errors that were retried. Retries are not delayed."""
    errors = []
    monkeypatch.setattr(dispatcher, "get_retry_delay", lambda error, _: errors.append(error) or 0)
    return errors


def test_error_in_a_200_response_has_the_status_that_it_names(server, retried_errors):
    top_level = server.build_completion(None) | {"error": {"code": 429, "message": "slow down"}}
    in_choice = server.build_completion("Li")
    in_choice["choices"][0]["error"] = {"code": "502", "message": "upstream disconnected"}
    without_code = {"error": {"type": "rate_limit_error", "message": "slow down"}}
    server.set_replies((200, top_level, {"Retry-After": 3}), in_choice, without_code, server.build_completion("Lima"))
    result = neurodl.compile('rel out($gpt("Capital of Peru?"))', model="openai:m").run()
    assert list(result["out"]) == [("Lima",)]
    assert [(error.throttled, error.retry_after) for error in retried_errors] == [
        (True, 3),
        (False, None),
        (True, None),
    ]


def test_401_in_a_200_response_stops_the_run(server):
    server.set_replies(server.build_completion({"y": 1}) | {"error": {"code": 401, "message": "bad key"}})
    assert "check the key" in get_error_message(options='on_error = "failed"')
    assert len(server.requests) == 1


RETRY_INFO = {"error": {"code": 429, "message": "quota", "details": [{"retryDelay": "37.5s"}]}}


@pytest.mark.parametrize(
    ("body", "headers", "expected_delay"),
    [
        (RETRY_INFO, {}, 37.5),
        ([RETRY_INFO], {}, 37.5),
        ({}, {"retry-after-ms": 1500, "Retry-After": 2}, 1.5),
        ({}, {"retry-after-ms": "soon", "Retry-After": 2}, 2),
        (b"Too many requests", {}, None),
    ],
)
def test_requested_retry_delay_is_parsed(server, retried_errors, body, headers, expected_delay):
    server.set_replies((429, body, headers), server.build_completion({"y": 1}))
    assert get_probabilities() == {(1,): 1}
    assert [error.retry_after for error in retried_errors] == [expected_delay]


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("temperature", "`temperature` is deprecated for this model."),
        ("temperature", "invalid temperature: only 1 is allowed for this model"),
        ("temperature", "Bad request"),
        ("top_p", "top_p 不合法"),
        ("seed", 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'),
        ("stop", "stop sequences must contain a visible character"),
        ("response_format", "JSON mode is not enabled for this model"),
    ],
)
def test_only_the_rejected_parameter_is_omitted(server, parameter, message):
    reject_if(server, lambda body: parameter in body, message, server.build_completion({"y": 1}))
    options = 'top_p = 0.5, seed = 1, stop = "#", max_tokens = 9'
    assert get_probabilities(options=options, rows=MANY_ROWS) == {(1,): 1}
    last_request = get_request_of_last_row(server)
    assert last_request["messages"][0]["role"] == "system" and last_request["max_tokens"] == 9
    assert ("response_format" in last_request) == (parameter != "response_format")
    assert ("top_p" in last_request) == (parameter != "top_p" and message != "Bad request")
    assert len(server.requests) <= len(MANY_ROWS) + 8 * 4


def test_omitting_a_sampling_parameter_is_reported(server):
    reject_if(server, lambda body: "temperature" in body, "no temperature", server.build_completion({"y": 1}))
    with pytest.warns(neurodl.NeurodlWarning, match="rejects `temperature`"):
        run_program(quiet=False)


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ("Range of top_logprobs should be [0, 5]", 5),
        ("top_logprobs exceeds the maximum", 5),
        ("Requested sample logprobs of 20, which is greater than max allowed: 8", 8),
    ],
)
def test_top_logprobs_is_lowered(server, message, limit):
    reject_if(
        server, lambda body: body["top_logprobs"] > limit, message, server.build_completion("cat", tokens=PET_TOKENS)
    )
    assert get_probabilities("y: String", PETS) == PET_PROBABILITIES
    assert [body["top_logprobs"] for body in server.requests] == [20, limit]


def test_max_tokens_is_lowered_to_the_limit_of_the_model(server):
    message = "max_tokens: 90000 > 8192, which is the maximum for model-3-5"
    reject_if(server, lambda body: body["max_tokens"] > 8192, message, server.build_completion({"y": 1}))
    assert get_probabilities(options="max_tokens = 90000") == {(1,): 1}
    assert server.requests[-1]["max_tokens"] == 8192


def test_schema_is_relaxed_before_it_is_omitted(server):
    message = "For 'integer' type, properties maximum, minimum are not supported"
    reject_if(
        server, lambda body: '"minimum"' in json.dumps(body), message, server.build_completion({"y": 1, "format": "a"})
    )
    assert get_probabilities("y: u8, format: String") == {(1, "a"): 1}
    properties = server.requests[-1]["response_format"]["json_schema"]["schema"]["properties"]
    assert properties == {"y": {"type": "integer"}, "format": {"type": "string"}}


@pytest.mark.parametrize("rejection_status", [400, 403, None])
def test_reasoning_is_disabled_to_get_logprobs(server, rejection_status):
    def respond_to_request(prompt, body):
        if body.get("reasoning_effort") == "none":
            return server.build_completion("cat", tokens=PET_TOKENS)
        if rejection_status and "logprobs" in body:
            return server.build_error(rejection_status, "logprobs are not supported with reasoning models")
        return server.build_completion("dog")

    server.script = respond_to_request
    assert get_probabilities("y: String", PETS, MANY_ROWS[:1]) == PET_PROBABILITIES
    assert len(server.requests) == 2
    # `decide` needs no probabilities, so the model may reason.
    assert get_probabilities("y: String", f"{PETS}, decide = true") == {("dog",): 1}


def test_model_without_system_role_or_json_mode_gets_minimal_request(server):
    def is_rejected(body):
        return "response_format" in body or body["messages"][0]["role"] == "system"

    reject_if(server, is_rejected, "Not enabled for this model", server.build_completion({"y": 1}))
    assert get_probabilities(options='header = "Be exact."', rows=MANY_ROWS) == {(1,): 1}
    [message] = get_request_of_last_row(server)["messages"]
    assert message["content"].startswith("Be exact.") and "The depth of lake" in message["content"]
    assert get_request_of_last_row(server)["temperature"] == 0


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (403, "This model requires moderation. Your input was flagged for violence"),
        (403, "Zugriff verweigert"),
        (400, "Could not finish the message because max_tokens was reached. Try again with higher max_tokens."),
        (400, "max_tokens ran out"),
        (422, "Eingabe ungültig"),
    ],
)
def test_input_error_rejects_only_its_row(server, status, message):
    reject_if(server, lambda body: "Como" in json.dumps(body), message, server.build_completion({"y": 1}), status)
    # In the second run, no other row needs a request.
    for _ in range(2):
        result = run_program(options='max_tokens = 9, on_error = "failed"', rows=["Como", *MANY_ROWS])
        [(row, reason)] = result["failed"]
        assert row == "Como" and message in reason
    other_requests = [body for body in server.requests if "lake" in json.dumps(body)]
    assert len(other_requests) == len(MANY_ROWS)
    assert all({"max_tokens", "temperature", "response_format"} <= body.keys() for body in other_requests)
    assert '("Como")' in get_error_message(options="max_tokens = 9", rows=["Erie", "Como"])


@pytest.mark.parametrize("status", [400, 403])
def test_account_that_fails_during_the_run_stops_it(server, status):
    reject_if(server, lambda _: len(server.requests) > 10, "balance too low", server.build_completion({"y": 1}), status)
    rows = [f"lake {index}" for index in range(300)]
    assert "balance too low" in get_error_message(options='on_error = "failed"', rows=rows)
    assert any(prompt == CONTROL_TEXT for prompt in server.prompts) and len(server.requests) < len(rows)


def test_repeated_server_errors_lower_the_concurrency(server):
    active_requests, lock = [], threading.Lock()

    def respond_to_request(prompt, body):
        """As in llama-server, all requests that overlap in the shared context fail."""
        request = {"overlaps": False}
        with lock:
            active_requests.append(request)
            for active_request in active_requests:
                active_request["overlaps"] |= len(active_requests) > 1
        time.sleep(0.03)
        with lock:
            active_requests.remove(request)
        if request["overlaps"]:
            return server.build_error(500, "Context size has been exceeded.")
        return server.build_completion({"y": int(prompt.split()[4])})

    server.script = respond_to_request
    assert len(get_probabilities(rows=MANY_ROWS)) == len(MANY_ROWS)


@pytest.mark.parametrize(
    ("host", "expected_url", "expected_address"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434/v1", "http://0.0.0.0:11434/v1"),
        ("http://0.0.0.0:80", "http://127.0.0.1:80/v1", "http://0.0.0.0:80/v1"),
        ("[::]:99", "http://[::1]:99/v1", "http://[::]:99/v1"),
    ],
)
def test_wildcard_host_means_loopback_and_keeps_its_cache_key(monkeypatch, host, expected_url, expected_address):
    monkeypatch.setenv("OLLAMA_HOST", host)
    endpoint = Endpoint("ollama:m")
    assert (endpoint.url, endpoint.address) == (expected_url, expected_address)


def test_gemini_attributes_use_user_selected_model(server):
    source = """
        @gemini_extract_info(prompts = ["Who is in {{story}}?"]) type person(bound story: String, name: String)
        rel names(n) = person("Bo ran", n)
        rel greeting($gemini("hi"))
    """
    server.set_replies(server.build_completion({"items": []}))
    neurodl.compile(source, model="gemini:chosen").run()
    assert [body["model"] for body in server.requests] == ["chosen", "chosen"]
    server.set_replies(server.build_error(404, "this model is retired"))
    with pytest.raises(neurodl.Error, match="choose another model with `--model`"):
        neurodl.compile(source, allow=["remote"]).run()
