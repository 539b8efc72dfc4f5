"""Named endpoints: the configuration file, prices, `--max-cost` and rate limits."""

import re

import pytest
from pytest import approx

import neurodl
from neurodl.api.session import Session
from neurodl.errors import Source
from neurodl.gateway import UsageTerms
from neurodl.gateway.dispatch import dispatcher
from neurodl.models.hub import download
from neurodl.models.providers.transport.usage import read_token_counts

KEY = "k3y-of-the-user"
PROGRAM = """
@gpt("Describe {{n}}: {{text}}", model = "big") type describe(bound n: i32, text: String)
rel out(n, text) = n in 0..20 and describe(n, text)
query out
"""
# A reply has 1,000 input tokens and 3 output tokens, and so costs one cent.
PRICES = "input_price = 9.7\noutput_price = 100"


@pytest.fixture
def configure(server, tmp_path, monkeypatch):
    server.set_replies(server.build_completion({"text": "even"}, prompt_tokens=1000))
    monkeypatch.setenv("BIG_KEY", KEY)

    def write_configuration(lines="", name="big"):
        path = tmp_path / "settings.toml"
        path.write_text(f'[endpoints.{name}]\nbase_url = "{server.url}"\nmodel = "m"\napi_key_env = "BIG_KEY"\n{lines}')
        return path

    return write_configuration


def run_program(config, source=PROGRAM, **options):
    return neurodl.compile(source).run(config=config, **{"allow": "remote"} | options)


def test_endpoint_sends_its_headers_query_and_fields(server, configure, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "another-account")
    lines = 'api_key_header = "api-key"\nextra_query = {api-version = "1"}\nextra_headers = {x-team = "ops"}\n'
    assert len(run_program(configure(lines + "extra_body = {store = false}"))["out"]) == 20
    headers, body = server.headers[0], server.requests[0]
    assert (headers["api-key"], headers["x-team"], server.queries[0]) == (KEY, "ops", "api-version=1")
    assert "Authorization" not in headers and "another-account" not in str(headers)
    assert (body["model"], body["store"]) == ("m", False)


def test_cache_follows_the_model_and_not_the_name(server, configure):
    run_program(configure())
    assert run_program(configure(PRICES, "other"), model={"describe": "other"}).stats.model_calls == 0
    assert run_program(None, model={"describe": "openai:m"}).stats.model_calls == 0
    assert run_program(configure("extra_body = {reasoning_effort = 'high'}")).stats.model_calls == 20


def test_program_needs_permission_and_cannot_read_the_configuration(server, configure):
    config = configure()
    with pytest.raises(neurodl.Error, match="--allow remote"):
        run_program(config, allow=())
    with pytest.raises(neurodl.DataError, match="may not read credentials"):
        run_program(config, f'@files("{config}") type stolen(path: String, text: String)\nquery stolen')
    assert not server.requests
    assert len(run_program(config, allow=(), model="big")["out"]) == 20


def test_configuration_beside_the_program_is_ignored(server, configure, cli, tmp_path):
    configure().rename(tmp_path / "config.toml")
    (tmp_path / "p.ndl").write_text(PROGRAM.replace('"big"', '"endpoint:big"'))
    outcome = cli("run", "p.ndl", "--allow", "remote", env={"NEURODL_CONFIG": "", "XDG_CONFIG_HOME": "/nonexistent"})
    assert "has no table `[endpoints.big]`" in outcome.stderr and not server.requests


@pytest.mark.parametrize(
    ("lines", "line_number", "cause"),
    [
        ("input_price = ", 5, "invalid TOML"),
        ("\n# input_price\ninput_price = '3'", 7, "`input_price` must be a number"),
        ("input_price = nan", 5, "`input_price` must be a number"),
        (f"api_key = '{KEY}'", 5, "has no option `api_key`"),
        (f"[endpoints.b]\nmodel = 'm'\napi_key_env = '{KEY}'", 7, "not the key itself"),
        ("[endpoints.b]\nbase_url = 'http://h'\nmodel = 3", 7, "`model` must be a string"),
        ("[endpoints.b]\nmodel = 'm'", 5, "needs `base_url`"),
        ("extra_headers = {a = 1}", 5, "`extra_headers` must be"),
        ("[endpoint.b]", 5, "did you mean `endpoints`"),
    ],
)
def test_malformed_configuration_names_its_line(configure, lines, line_number, cause):
    with pytest.raises(neurodl.UsageError, match=rf"settings.toml:{line_number}:.*{re.escape(cause)}") as caught:
        run_program(configure(lines))
    assert KEY not in str(caught.value)


def test_key_is_required_and_never_shown(server, configure, monkeypatch):
    server.set_replies(server.build_error(401, f"{KEY} is wrong"))
    with pytest.raises(neurodl.ModelError, match=r"\[hidden\] is wrong; check the key in BIG_KEY"):
        run_program(configure())
    monkeypatch.delenv("BIG_KEY")
    with pytest.raises(neurodl.ModelError, match="needs a key in BIG_KEY"):
        run_program(configure())


def test_max_cost_stops_within_the_budget_and_caches_its_answers(server, configure):
    config = configure(PRICES)
    with pytest.raises(neurodl.LimitError, match=r"needs 13 more calls.*spent \$0.07.*limit of \$0.075"):
        run_program(config, max_cost=0.075)
    assert len(server.requests) == 7
    stats = run_program(config, max_cost="$0.13").stats
    assert (stats.cost, stats.model_calls) == (approx(0.13), 13)
    assert str(stats).endswith("$0.13")
    assert len(run_program(config, max_cost=0)["out"]) == 20


def test_max_cost_does_not_predict_one_prompt_from_another(server, configure):
    source = """
    @gpt("Name {{n}}: {{text}}", model = "big") type name(bound n: i32, text: String)
    @gpt("Describe {{n}} {{s}}: {{text}}", model = "big") type describe(bound n: i32, bound s: String, text: String)
    rel out(n, text) = n in 0..20 and name(n, short) and describe(n, short, text)
    query out
    """
    server.script = lambda prompt, _: server.build_completion(
        {"text": "even"}, prompt_tokens=10_000 if "Describe" in prompt else 50
    )
    with pytest.raises(neurodl.LimitError, match=r"spent \$0.21,"):
        run_program(configure("input_price = 10"), source, max_cost=0.25)


def test_max_cost_allows_a_run_that_a_sequential_search_finishes(server, configure):
    source = """
    @gpt("Is {{n}} lucky?", model = "big", decide = true) type lucky(bound n: i32)
    rel out() = n in 0..100 and lucky(n)
    query out
    """
    server.script = lambda *_: server.build_completion("yes" if len(server.requests) > 25 else "no", prompt_tokens=1000)
    assert list(run_program(configure(PRICES), source, max_cost=0.3)["out"]) == [()]


def test_max_cost_splits_a_batch_of_embeddings(server, configure):
    source = """
    @gpt_encoder(model = "big") type $embed(text: String) -> Tensor
    rel out(n, $embed($format("a text with the number {}", n))) = n in 100..120
    query out
    """
    server.script = lambda texts, _: {
        "data": [{"index": index, "embedding": [1.0, 0.0]} for index in range(len(texts))],
        "usage": {"prompt_tokens": 7 * len(texts)},
    }
    with pytest.raises(neurodl.LimitError, match="needs 13 more calls"):
        run_program(configure("input_price = 1_000_000"), source, max_cost=50)
    assert run_program(configure("input_price = 1_000_000"), source).stats.cost == approx(13 * 7)
    assert {request["model"] for request in server.requests} == {"m"}


def test_reasoning_tokens_outside_completion_tokens_are_counted():
    assert read_token_counts(b'{"usage": {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 97}}') == (5, 92)


def test_endpoint_takes_precedence_over_a_provider_model_name(server, configure):
    run_program(configure(name="gpt-4o"), PROGRAM.replace('"big"', '"gpt-4o"'))
    assert {request["model"] for request in server.requests} == {"m"}


def test_unknown_model_error_mentions_endpoints():
    assert "`[endpoints.big]`" in str(download._build_download_error("big", OSError("offline")))


@pytest.mark.parametrize("no_cache", [False, True])
def test_session_detects_a_changed_configuration(server, configure, no_cache):
    config = configure()
    server.script = lambda _, body: server.build_completion({"text": body["model"]}) | {"model": body["model"]}
    session = Session({"config": config, "allow": "remote", "no_cache": no_cache, "quiet": True})
    for model in "m", "second":
        config.write_text(config.read_text().replace('"m"', f'"{model}"'))
        result = session.run(session.compile(Source("p.ndl", PROGRAM)).create_job())
        assert {text for _, text in result["out"]} == {model}
    assert config in session.stratum_cache.file_stamps


def test_credential_in_extra_body_is_never_shown(server, configure):
    server.set_replies(server.build_error(401, "token-in-the-body is wrong"))
    with pytest.raises(neurodl.ModelError, match=r"\[hidden\] is wrong"):
        run_program(configure("extra_body = {api_key = 'token-in-the-body'}"))


def test_unusable_replies_are_charged(server, configure):
    server.set_replies(server.build_completion("...", finish_reason="length", prompt_tokens=1000))
    result = run_program(configure(PRICES), PROGRAM.replace('"big"', '"big", on_error = "failed"'))
    assert result.stats.cost == approx(0.2)


def test_max_cost_refuses_a_remote_model_without_a_price(server, configure):
    with pytest.raises(neurodl.UsageError, match="whose price `--max-cost` does not know"):
        run_program(configure(), max_cost=1)
    assert not server.requests


def test_dry_run_estimates_the_cost(server, configure, cli):
    outcome = cli("run", "-", "--dry-run", "--config", configure("input_price = 0\noutput_price = 50"), stdin=PROGRAM)
    assert "for about $0.10" in outcome.stdout and not server.requests


def test_rate_limits_space_the_requests(server, configure, monkeypatch):
    assert UsageTerms(requests_per_minute=600, tokens_per_minute=6000).compute_interval(1, 50) == approx(0.5)
    send_times, start_batch = [], dispatcher.Dispatcher._start_batch

    def record_send_time(self, batch):
        send_times.append(self._limiter.resume_time)
        start_batch(self, batch)

    monkeypatch.setattr(dispatcher.Dispatcher, "_start_batch", record_send_time)
    run_program(configure("requests_per_minute = 3000"))
    assert send_times[-1] - send_times[0] >= 19 * 0.02 - 1e-6
