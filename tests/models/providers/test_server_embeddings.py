"""`@embed`, `@gpt_encoder` and `@gemini_encoder` against a scripted server."""

import pytest

import neurodl
from neurodl.errors import ModelError


def build_embeddings(texts, body):
    data = [{"index": index, "embedding": [len(text), 1.0]} for index, text in enumerate(texts)]
    return {"data": data[::-1], "usage": {"prompt_tokens": 200}}


def embed_texts(attribute, texts, **options):
    source = f"{attribute} type $v(String) -> Tensor\ntype text(String)\nrel out(t, $v(t)) = text(t)"
    return neurodl.compile(source, **options).run({"text": texts})


@pytest.mark.parametrize(
    ("attribute", "model"),
    [
        ("@gpt_encoder", "text-embedding-ada-002"),
        ('@gpt_encoder(model = "text-embedding-3-small")', "text-embedding-3-small"),
        ("@gemini_encoder", "gemini-embedding-001"),
        ('@embed(model = "ollama:tiny")', "tiny"),
    ],
)
def test_declared_remote_model_requires_permission(server, attribute, model):
    server.script = build_embeddings
    with pytest.raises(neurodl.Error, match="--allow remote"):
        embed_texts(attribute, ["a"])
    assert not server.requests
    embed_texts(attribute, ["a"], allow="remote")
    assert [request["model"] for request in server.requests] == [model]


def test_texts_are_batched_cached_and_ordered_by_index(server):
    server.script = build_embeddings
    texts = ["x" * length for length in range(1, 71)]
    for _ in range(2):
        result = embed_texts("@embed", texts, model={"v": "openai:m"})
        assert [round(v.array[0] / v.array[1]) for _, v in result["out"]] == list(range(1, 71))
    assert sorted(map(len, server.prompts)) == [6, 32, 32]


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "This model's maximum context length is 8192 tokens"), (500, "input is too large to process")],
)
def test_empty_or_too_long_text_is_rejected_individually(server, status, message):
    server.script = lambda texts, body: (
        server.build_error(status, message) if "long" in texts else build_embeddings(texts, body)
    )
    result = embed_texts('@gpt_encoder(on_error = "failed")', ["", "a", "b", "long"], allow="remote")
    assert [text for text, _ in result["out"]] == ["a", "b"]
    assert [text for text, _ in result["failed"]] == ["", "long"]
    assert not any("" in texts for texts in server.prompts)


def test_truncated_text_and_incomplete_response_are_errors(server):
    server.script = build_embeddings
    with pytest.raises(ModelError, match="the server cut"):
        embed_texts("@embed", ["word " * 900], model={"v": "ollama:m"})
    server.script = lambda texts, body: build_embeddings(texts[1:], body)
    with pytest.raises(ModelError, match="one embedding per text"):
        embed_texts("@embed", ["a", "b"], model={"v": "openai:m"})


def test_token_count_equal_to_context_size_is_not_truncation(server):
    def build_counting_script(context_size):
        return lambda texts, body: (
            build_embeddings(texts, body) | {"usage": {"prompt_tokens": min(len(texts[0].split()), context_size)}}
        )

    server.script = build_counting_script(8192)
    assert len(embed_texts("@embed", ["word " * 2048], model={"v": "ollama:m"})["out"]) == 1
    server.script = build_counting_script(2048)
    with pytest.raises(ModelError, match="the server cut"):
        embed_texts("@embed", ["word " * 2100], model={"v": "ollama:m"})


@pytest.mark.parametrize("model", ["ollama:m", "openai:m"])
@pytest.mark.parametrize("context_size", [256, 512])
def test_text_truncated_by_small_model_is_rejected(server, model, context_size):
    def respond_to_request(texts, body):
        token_count = sum(min(len(text.split()) + 2, context_size) for text in texts)
        return build_embeddings(texts, body) | {"usage": {"prompt_tokens": token_count}}

    server.script = respond_to_request
    complete_texts, truncated_text = ["short", "word " * (context_size - 4)], "word " * (context_size + 10)
    result = embed_texts('@embed(on_error = "failed")', [*complete_texts, truncated_text], model={"v": model})
    assert [text for text, _ in result["out"]] == complete_texts
    assert [text for text, _ in result["failed"]] == [truncated_text]


@pytest.mark.parametrize("message", ["Invalid 'input[2]': maximum input length is 8192 tokens", "Ungültig"])
def test_rejected_batch_names_the_text_that_caused_it(server, message):
    server.script = lambda texts, body: (
        server.build_error(400, message) if "c" in texts else build_embeddings(texts, body)
    )
    with pytest.raises(ModelError, match="for 'c'"):
        embed_texts("@embed", list("abcde"), model={"v": "openai:m"})


def test_rejected_encoding_format_is_omitted(server):
    server.script = lambda texts, body: (
        server.build_error(400, "encoding_format must be base64")
        if "encoding_format" in body
        else build_embeddings(texts, body)
    )
    assert len(embed_texts("@embed", ["a"], model={"v": "openai:m"})["out"]) == 1
