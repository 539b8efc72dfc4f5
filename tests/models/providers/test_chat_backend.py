"""With a mock server: the requests that are sent, the parsing of replies, and the outcome of each kind of error."""

import itertools
import json
import subprocess
import sys
import threading
from functools import partial

import pytest
from pytest import approx

import neurodl
from neurodl.models.providers.transport.endpoints import Endpoint
from tests.models.programs import build_source, get_error_message, get_probabilities

KEY = "sk-proj-0123456789abcdef"
PETS = 'choices = ["cat", "dog"]'


def test_request_body_follows_openai_protocol(server):
    server.set_replies(server.build_completion({"y": 425, "unit": "m"}))
    options = 'header = "Be exact.", examples = [("Erie", 64, "m")], top_p = 0.5, seed = 3, max_tokens = 9, stop = "#"'
    assert get_probabilities("y: u16, unit: String", f"{options}, frequency_penalty = 1") == {(425, "m"): 1}
    [body] = server.requests
    system, *turns = body.pop("messages")
    assert system["content"].startswith("Be exact.")
    assert [turn["content"] for turn in turns] == [
        "The depth of Erie is <y> metres",
        '{"y": 64, "unit": "m"}',
        "The depth of Como is <y> metres",
    ]
    assert body.pop("response_format")["json_schema"]["schema"]["properties"] == {
        "y": {"type": "integer", "minimum": 0, "maximum": 65535},
        "unit": {"type": "string"},
    }
    sampling = {"temperature": 0, "top_p": 0.5, "seed": 3, "frequency_penalty": 1}
    assert body == {"model": "m", "max_tokens": 9, "stop": ["#"], **sampling}


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n{"y": 1642}\n```',
        'Here it is: {"y": "1,642", "notes": [1]}.',
        '<think>{"y": 3}?</think>{"y": 1642.0}',
        "1,642",
        '{"y": 1641.5}',
    ],
)
def test_reply_format_variants_are_parsed(server, reply):
    server.set_replies(server.build_completion(reply))
    assert get_probabilities() == {(1642,): 1}
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        '{"y": "deep"}',
        '{"y": true}',
        '{"y": 99999999999}',
        '{"y": null}',
        "{}",
        '{"y": "1/5"}',
        "",
        '{"y": 1} or {"y": 2}',
        "1 or 2",
    ],
)
def test_ill_typed_reply_is_retried_up_to_limit(server, reply):
    server.set_replies(server.build_completion(reply))
    assert '("Como")' in get_error_message()
    assert len(server.requests) == 3
    server.set_replies(server.build_completion(reply), server.build_completion({"y": 7}))
    assert get_probabilities() == {(7,): 1}
    assert "The depth of Como" in server.prompts[-1]


def test_partial_date_is_not_completed_by_guessing(server):
    server.set_replies(*(server.build_completion({"y": date}) for date in ("1969", "20 July", "1969-07-20")))
    [(date,)] = get_probabilities("y: DateTime")
    assert (date.year, date.month, date.day) == (1969, 7, 20)


@pytest.mark.parametrize(
    ("columns", "options", "text", "tokens", "expected"),
    [
        (
            "y: bool",
            "",
            "True",
            [{"True": 0.5, " True": 0.1, "true": 0.1, "No": 0.1, "The": 0.2}],
            {True: 0.875, False: 0.125},
        ),
        (
            "y: String",
            PETS,
            "**Cat**.",
            [{"**": 1}, {"Cat": 0.75, "dog": 0.25}, {"**.": 1}],
            {"cat": 0.75, "dog": 0.25},
        ),
        (
            "y: String",
            PETS,
            '{"y": "dog"}',
            [{'{"': 1}, {"y": 1}, {'":': 1}, {' "dog': 0.6, ' "c': 0.4}, {'"}': 1}],
            {"cat": 0.4, "dog": 0.6},
        ),
        (
            "y: String",
            'choices = ["card", "card_lost", "card_late", "fee"]',
            "card_lost",
            [{"card": 0.6, "Card": 0.2, "fee": 0.2}, {"_l": 0.75, "<|end|>": 0.25}, {"ost": 2 / 3, "ate": 1 / 3}],
            {"card": 0.2, "card_lost": 0.4, "card_late": 0.2, "fee": 0.2},
        ),
        (
            "y: String",
            PETS,
            "dog",
            [{"cat": 1}, {" or": 1}, {" dog": 1}, {"</think>": 1}, {"\n": 1}, {"dog": 0.8, "cat": 0.2}, {"<|end|>": 1}],
            {"cat": 0.2, "dog": 0.8},
        ),
        ("y: i32", "choices = [1, 10]", "1", [{"1": 0.7, "10": 0.3}], {1: 0.7, 10: 0.3}),
        (
            "y: String",
            f"{PETS}, optional = true",
            "unknown",
            [{"unknown": 0.5, "cat": 0.4, "dog": 0.1}],
            {"cat": 0.4, "dog": 0.1},
        ),
    ],
)
def test_probabilities_sum_label_variants_and_follow_shared_tokens(server, columns, options, text, tokens, expected):
    server.set_replies(server.build_completion(text, tokens=tokens))
    assert get_probabilities(columns, options) == approx(
        {(value,): probability for value, probability in expected.items()}
    )
    assert [(body["logprobs"], body["top_logprobs"]) for body in server.requests] == [(True, 20)]


def test_yes_or_no(server):
    server.set_replies(
        server.build_completion("No, it is not.", tokens=[{"No": 0.7, "Yes": 0.2, "yes": 0.1}, {",": 1}])
    )
    assert get_probabilities("", prompt="Is {{x}} salty?") == approx({(): 0.3})


def test_closed_column_with_open_column(server):
    tokens = [{'{"why": "é true", "y":': 1}, {" false": 0.9, " true": 0.1}, {"}": 1}]
    server.set_replies(server.build_completion('{"why": "é true", "y": false}', tokens=tokens))
    assert get_probabilities("why: String, y: bool") == approx({("é true", False): 0.9, ("é true", True): 0.1})


def test_tied_choices_cause_follow_up_request(server):
    server.set_replies(
        server.build_completion("fee", tokens=[{"fee": 0.6, "card": 0.4}]),
        server.build_completion("card_lost", tokens=[{"card": 1}, {"_lost": 0.75, "_late": 0.25}]),
    )
    probabilities = get_probabilities("y: String", 'choices = ["card_lost", "card_late", "fee"]')
    assert probabilities == approx({("fee",): 0.6, ("card_lost",): 0.3, ("card_late",): 0.1})


@pytest.mark.parametrize("limit", [1, 2, 5, 12])
def test_follow_up_request_counts_as_call(server, limit):
    first = server.build_completion("fee", tokens=[{"fee": 0.6, "card": 0.4}])
    second = server.build_completion("card_lost", tokens=[{"card": 1}, {"_lost": 0.75, "_late": 0.25}])
    server.script = lambda _, body: first if "fee" in json.dumps(body) else second
    program = neurodl.compile(build_source("y: String", 'choices = ["card_lost", "card_late", "fee"]'))
    run_program = partial(program.run, {"row": list("abcdef")}, model="openai:m")
    if limit < 12:
        with pytest.raises(neurodl.LimitError, match="--max-calls"):
            run_program(max_calls=limit)
        assert len(server.requests) == limit
    assert run_program(max_calls=12).stats.model_calls == 12 - (limit < 12) * (limit // 2 * 2)


def test_oversized_response_is_error(server, monkeypatch):
    monkeypatch.setattr("neurodl.models.providers.transport.http_client.MAX_REPLY_BYTES", 1 << 20)
    for status in (200, 500):
        server.set_replies((status, b" " * (3 << 20), {}))
        assert "over the limit of 1 MB" in get_error_message()
    server.set_replies(server.build_completion("[" * 500_000))
    assert "not JSON" in get_error_message()


def test_invalid_choice_is_retried_with_schema(server):
    server.set_replies(
        server.build_completion("No idea", tokens=[{"No": 0.9, "Yes": 0.1}, {" idea": 1}]),
        server.build_completion({"answer": "yes"}, tokens=[{'{"answer": "': 1}, {"yes": 0.6, "no": 0.4}, {'"}': 1}]),
    )
    assert get_probabilities("", prompt="Is {{x}} salty?") == approx({(): 0.6})
    assert ["response_format" in body for body in server.requests] == [False, True]


def mock_reasoning_model(server, content):
    def respond_to_request(prompt, body):
        for name in ("temperature", "logprobs", "max_tokens"):
            if name in body:
                return server.build_error(
                    400, f"Unsupported parameter: '{name}'", param=name, code="unsupported_parameter"
                )
        return server.build_completion(content(body))

    server.script = respond_to_request


def test_reasoning_model_gets_only_supported_parameters(server):
    mock_reasoning_model(server, lambda body: {"y": body["max_completion_tokens"]})
    assert get_probabilities(options="max_tokens = 50", rows="abcdefghijklmnopqrstuvwxyz") == {(50,): 1}
    assert len(server.requests) <= 26 + 2 * 8


def test_without_probabilities_a_closed_column_needs_decide_or_samples(server):
    mock_reasoning_model(server, lambda body: "dog" if body.get("seed", 1) % 4 else "cat")
    message = get_error_message("y: String", f'{PETS}, on_error = "failed"')
    assert "`decide = true`" in message and "`samples" in message
    assert get_probabilities("y: String", f"{PETS}, decide = true") == {("dog",): 1}
    assert get_probabilities("y: String", f"{PETS}, samples = 8") == {("dog",): 0.75, ("cat",): 0.25}


@pytest.mark.parametrize(("options", "message"), [("top = 2", "`samples = n`"), ("quantize = true", "local")])
def test_local_only_options_are_rejected_before_any_call(server, options, message):
    assert message in get_error_message(options=f"{options}, cot = true")
    assert message in get_error_message(options=options, dry_run=True)
    assert not server.requests


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"content": "", "finish_reason": "length"}, "max_tokens"),
        ({"content": {"y": 4}, "finish_reason": "length"}, "max_tokens"),
        ({"content": {"y": 4}, "finish_reason": "model_length"}, "max_tokens"),
        ({"content": None, "refusal": "I will not"}, "I will not"),
        ({"content": None, "finish_reason": "content_filter"}, "content filter"),
    ],
)
def test_truncated_or_refused_reply_names_row_and_is_not_cached(server, reply, message):
    server.script = lambda prompt, _: (
        server.build_completion(**reply) if "Como" in prompt else server.build_completion({"y": 1})
    )
    error = get_error_message(rows=["Como", "Erie"])
    assert message in error and '("Como")' in error
    assert get_probabilities(options='on_error = "failed"', rows=["Como", "Erie"]) == {(1,): 1}
    server.set_replies(server.build_completion({"y": 2}))
    server.prompts.clear()
    assert get_probabilities(rows=["Como", "Erie"]) == {(1,): 1, (2,): 1}
    assert server.prompts == ["The depth of Como is <y> metres"]


def test_transient_errors_are_retried(server):
    rate_limit_error = server.build_error(429, "slow down", {"Retry-After": "0.01"})
    broken = (200, b"<html>", {}), server.build_completion("1", finish_reason="error")
    server.set_replies(rate_limit_error, server.build_error(503, "busy"), *broken, server.build_completion({"y": 3}))
    assert get_probabilities() == {(3,): 1}
    assert len(server.requests) == 5


def test_timeout_is_retried(server, monkeypatch):
    monkeypatch.setenv("NEURODL_REQUEST_TIMEOUT", "1")
    released = threading.Event()

    def respond_to_request(prompt, body):
        if len(server.requests) == 1:
            released.wait(30)
        return server.build_completion({"y": 3})

    server.script = respond_to_request
    assert get_probabilities() == {(3,): 1}
    released.set()
    assert len(server.requests) >= 2


def test_endless_response_body_times_out(server, monkeypatch):
    monkeypatch.setenv("NEURODL_REQUEST_TIMEOUT", "0.5")
    server.set_replies((200, itertools.repeat(b" "), {"Content-Length": 10**9}), server.build_completion({"y": 3}))
    assert get_probabilities() == {(3,): 1}


def test_persistent_5xx_shows_server_message(server):
    server.set_replies(server.build_error(500, "input is too large to process"))
    assert "input is too large to process" in get_error_message()
    assert 1 < len(server.requests) < 10


@pytest.mark.parametrize(("status", "code"), [(429, "insufficient_quota"), *((s, None) for s in (400, 401, 403, 404))])
def test_key_or_server_error_stops_run_and_redacts_key(server, monkeypatch, status, code):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.set_replies(server.build_error(status, f"no good: {KEY}", code=code))
    message = get_error_message(options='on_error = "failed"')
    assert "no good" in message and KEY[8:] not in message
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    # A 400 or 403 may depend on the parameters or the input, so variants are sent, but no request is repeated.
    assert len(server.requests) == len(set(map(json.dumps, server.requests))) == {400: 6, 403: 2}.get(status, 1)


def test_prompt_longer_than_context_is_row_error(server):
    server.set_replies(server.build_error(400, "maximum context length is 8192 tokens", code="context_length_exceeded"))
    assert "too long" in get_error_message()
    assert get_probabilities(options='on_error = "failed"') == {}


def mock_ollama(server, context_size):
    """Count two tokens per word. Drop the earliest turns until the rest fit in `context_size`, and then truncate."""

    def respond_to_request(prompt, body):
        system, *sizes = (2 * len(turn["content"].split()) for turn in body["messages"])
        while system + sum(sizes) > context_size and len(sizes) > 1:
            del sizes[0]
        return server.build_completion({"y": 1}, prompt_tokens=min(system + sum(sizes), context_size))

    server.script = respond_to_request


def test_prompt_truncated_by_ollama_fails(server):
    mock_ollama(server, 2048)
    assert get_probabilities(rows=["wordy " * 800], model="ollama:m") == {(1,): 1}
    assert len(server.requests) == 1
    for word_count in (1030, 3000):
        assert "cut a prompt" in get_error_message(rows=["wordy " * word_count], model="ollama:m")
    examples = f'examples = [("{"wordy " * 300}", 2)]'
    assert "cut a prompt" in get_error_message(options=examples, rows=["wordy " * 800], model="ollama:m")


def test_prompt_length_equal_to_context_size_is_not_truncation(server):
    mock_ollama(server, 8192)
    assert get_probabilities(rows=["wordy " * word_count for word_count in range(980, 1024)], model="ollama:m") == {
        (1,): 1
    }
    assert any(body.get("max_tokens") == 1 for body in server.requests)


def test_stop_sequence_truncates_values_and_not_json(server):
    def respond_to_request(prompt, body):
        text = json.dumps({"y": "Deep. Cold\nBlue", "z": "a\nb"})
        return server.build_completion(text.partition(".")[0] if "." in body.get("stop", ()) else text)

    server.script = respond_to_request
    assert get_probabilities("y: String, z: String", 'stop = [".", "1", "2", "3", "\\n"]') == {("Deep", "a"): 1}
    assert len(server.requests[0]["stop"]) == 4


def test_openai_key_is_not_sent_to_other_providers(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: org-private\nauthorization: org-private")
    monkeypatch.setenv("GEMINI_API_KEY", "google-key")
    server.set_replies(server.build_completion("fine"))
    neurodl.compile('rel a($gpt("hi")) rel b($gemini("hi"))', model={"gpt": "ollama:m"}, allow=["remote"]).run()
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer none", "Bearer google-key"}
    assert not any("org-private" in str(headers) for headers in server.headers)
    assert [body["messages"] for body in server.requests] == [[{"role": "user", "content": "hi"}]] * 2


def test_redirect_is_not_followed(server):
    server.set_replies(
        (307, b"", {"Location": f"{server.url}/chat/completions?moved"}), server.build_completion({"y": 1})
    )
    assert "redirects to" in get_error_message()
    assert len(server.requests) == 1


def test_loopback_server_bypasses_proxy(server, monkeypatch):
    with type(server)() as proxy:
        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NEURODL_REQUEST_TIMEOUT", "1")
        server.set_replies(server.build_completion({"y": 1}))
        assert get_probabilities() == {(1,): 1}
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    assert "proxies" in get_error_message(rows=["Erie"])


def test_url_query_is_sent_with_each_request(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}?api-version=1")
    server.set_replies(server.build_completion({"y": 1}))
    assert get_probabilities() == {(1,): 1}
    assert server.queries == ["api-version=1"]


@pytest.mark.parametrize("name", ["openai:m", "ollama:m", "gpt-4o"])
def test_declared_remote_model_requires_permission(server, name):
    server.set_replies(server.build_completion({"y": 1}))
    with pytest.raises(neurodl.Error, match="--allow remote"):
        get_probabilities(options=f'model = "{name}"', model="openai:other")
    with pytest.raises(neurodl.Error, match="--allow remote"):
        neurodl.compile('rel a(r) = gemini("hi", r)').run()
    assert not server.requests
    get_probabilities(options=f'model = "{name}"', model="openai:other", allow=["remote"])
    get_probabilities(options=f'model = "{name}"', model={"f": "openai:mine"})
    assert [body["model"] for body in server.requests] == [name.split(":")[-1], "mine"]


def test_f32_choice_is_parsed_exactly(server):
    server.set_replies(server.build_completion({"items": [{"y": 0.1}]}))
    [(value,)] = get_probabilities("y: f32", "choices = [0.1, 0.2], many = true")
    assert value == approx(0.1)


def test_many_and_optional(server):
    server.set_replies(server.build_completion({"items": [{"y": 1}, {"y": 2}]}), server.build_completion({"y": None}))
    assert get_probabilities(options="many = true") == {(1,): 1, (2,): 1}
    assert get_probabilities(options="optional = true") == {}


def test_reasoning_comes_first_and_debug_shows_it(server, capsys):
    server.script = lambda _, body: server.build_completion({"y": 6} if "response_format" in body else "2 times 3")
    assert get_probabilities(options="cot = true, debug = true") == {(6,): 1}
    assert server.requests[1]["messages"][-2] == {"role": "assistant", "content": "2 times 3"}
    assert "The depth of Como" in server.prompts[1]
    assert "2 times 3" in capsys.readouterr().err


def test_examples_and_choices_from_relations(server):
    server.set_replies(server.build_completion("cat", tokens=[{"cat": 0.9, "dog": 0.1}]))
    rules = 'rel shown = {("Rex", "dog")}\nrel label(l) = shown(_, l) or l == "cat"'
    text = build_source("y: String", 'examples = "shown", choices = "label"', "What is {{x}}?") + rules
    assert len(neurodl.compile(text, model="openai:m").run({"row": ["Tom"]})["out"]) == 2
    assert [turn["content"] for turn in server.requests[0]["messages"][1:]] == ["What is Rex?", "dog", "What is Tom?"]


EXTRACT = """
    @gpt_extract_info(
        header = "Read closely.", prompts = ["Who is in {{text}}?", "How old are they?"], cot = [false, false],
        examples = [(["Al is 3"], [["Al"], [("Al", 3)]])], error_retry_message = "JSON, please."
    )
    type person(bound text: String, name: String), age(bound text: String, name: String, years: u8)
    rel people(n) = person("Bo, 7, met Cy", n)
    rel ages(n, y) = age("Bo, 7, met Cy", n, y)
"""


def test_extraction_is_one_conversation(server):
    server.set_replies(
        *map(server.build_completion, ([{"name": "Bo"}, {"name": "Cy"}], {"name": "Bo"}, {"name": "Bo", "years": 7}))
    )
    result = neurodl.compile(EXTRACT, model="openai:m").run()
    assert (list(result["people"]), list(result["ages"])) == ([("Bo",), ("Cy",)], [("Bo", 7)])
    assert [turn["content"] for turn in server.requests[-1]["messages"][1:]] == [
        "Who is in Al is 3?",
        '{"items": [{"name": "Al"}]}',
        "How old are they?",
        '{"items": [{"name": "Al", "years": 3}]}',
        "Who is in Bo, 7, met Cy?",
        '{"items": [{"name": "Bo"}, {"name": "Cy"}]}',
        "How old are they?\n\nJSON, please.",
    ]
    assert len(server.requests) == 3


def test_extraction_stops_at_its_retry_limit(server):
    server.set_replies(server.build_completion("nobody"))
    with pytest.raises(neurodl.Error, match="not JSON"):
        neurodl.compile(EXTRACT, model="openai:m").run()
    assert len(server.requests) == 2


def test_image_is_sent_to_server(server):
    from PIL import Image

    server.set_replies(server.build_completion({"colour": "red"}))
    text = """
        @gpt("The colour of {{img}} is {{colour}}") type f(bound img: Tensor, colour: String)
        type photo(Tensor)
        rel out(c) = photo(p) and f(p, c)
    """
    result = neurodl.compile(text, model="openai:m").run({"photo": [Image.new("RGB", (4, 4), "red")]})
    assert list(result["out"]) == [("red",)]
    [(text_part, image_part)] = server.prompts
    assert text_part["text"] == "The colour of [image 1] is <colour>"
    assert image_part["image_url"]["url"].startswith("data:image/png;base64,")


def test_warm_run_needs_no_server_and_no_heavy_import(server, monkeypatch):
    server.set_replies(server.build_completion({"y": 425}))
    get_probabilities()
    monkeypatch.delenv("OPENAI_BASE_URL")
    respond_to_request = f"""
import sys, neurodl
result = neurodl.compile({build_source()!r}, model="openai:m").run({{"row": ["Como"]}}, cached_only=True)
print(list(result["out"]), {{"torch", "transformers", "openai", "llguidance"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", respond_to_request], text=True) == "[(425,)] set()\n"


def test_cli_prints_no_partial_result_and_exits_with_status_3(server, cli):
    server.script = lambda prompt, _: (
        server.build_completion(None, refusal="no") if "Como" in prompt else server.build_completion({"y": 1})
    )
    outcome = cli("run", "-", "--model", "openai:m", stdin=build_source() + 'rel row = {"Como", "Erie"}')
    assert (outcome.status, outcome.stdout) == (3, "")
    assert '("Como")' in outcome.stderr and "Traceback" not in outcome.stderr


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("box", "http://box:11434/v1"),
        ("::1", "http://[::1]:11434/v1"),
        ('"box:1"', "http://box:1/v1"),
        (":99", "http://127.0.0.1:99/v1"),
        ("https://me:secret@box/api/", "https://box/api/v1"),
    ],
)
def test_ollama_host_formats(monkeypatch, host, address):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert Endpoint("ollama:m").address == address


def test_missing_key_is_named():
    with pytest.raises(neurodl.Error, match="OPENAI_API_KEY"):
        Endpoint("openai:m").resolve_origin()
