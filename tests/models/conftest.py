"""Fixtures: a mock OpenAI-compatible server, and the parts of tiny checkpoints with random weights."""

import json
import math
import string
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from neurodl.gateway.dispatch import congestion_control


class ScriptedServer(ThreadingHTTPServer):
    """A loopback server that implements the OpenAI protocol.

    `script(prompt, body)` returns a completion or `(status, body, headers)`. A body that is an iterator is sent slowly.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = None
        self.requests, self.headers, self.prompts, self.queries = [], [], [], []

    def handle_error(self, request, address):
        """A client that has timed out has closed its connection before the response is written."""

    def set_replies(self, *replies):
        """Send one of `replies` for each request, and then repeat the last."""
        pending = list(replies)
        self.script = lambda prompt, body: pending.pop(0) if len(pending) > 1 else pending[0]

    @staticmethod
    def build_completion(content, *, tokens=None, finish_reason="stop", refusal=None, prompt_tokens=12):
        """`tokens` has a dict of probabilities for each position. Its first key is the generated token."""
        message = {"role": "assistant", "content": content, "refusal": refusal}
        if isinstance(content, dict | list):
            message["content"] = json.dumps(content)
        positions = [
            [
                {"token": token, "logprob": math.log(probability) if probability else -9999, "bytes": None}
                for token, probability in top.items()
            ]
            for top in tokens or ()
        ]
        logprobs = tokens and {"content": [{**top[0], "top_logprobs": top} for top in positions]}
        return {
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": logprobs}],
            "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 3},
        }

    @staticmethod
    def build_error(status, message, headers=None, **fields):
        return status, {"error": {"message": message, **fields}}, headers or {}


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path, _, query = self.path.partition("?")
        assert path == ("/v1/embeddings" if "input" in body else "/v1/chat/completions")
        self.server.queries.append(query)
        prompt = body["input"] if "input" in body else body["messages"][-1]["content"]
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        self.server.prompts.append(prompt)
        reply = self.server.script(prompt, body)
        status, payload, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        chunks = payload if isinstance(payload, Iterator) else ()
        data = b"" if chunks else payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        for chunk in chunks:
            self.wfile.write(chunk)
            time.sleep(0.02)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """The server of all three providers, with a short retry delay."""
    with ScriptedServer() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,), daemon=True).start()
        for variable in ("OPENAI_BASE_URL", "GEMINI_BASE_URL"):
            monkeypatch.setenv(variable, scripted.url)
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{scripted.server_port}")
        monkeypatch.setattr(congestion_control, "INITIAL_BACKOFF_SECONDS", 0.002)
        yield scripted
        scripted.shutdown()


SMALL_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture
def save(tmp_path, monkeypatch):
    """`save("name", model, ...)` writes the components to the directory `name` in a new working directory."""
    import torch

    torch.manual_seed(5)
    monkeypatch.chdir(tmp_path)

    def save_components(name, *components):
        for component in components:
            component.save_pretrained(tmp_path / name)
        return components[0].eval() if hasattr(components[0], "eval") else components[0]

    return save_components


@pytest.fixture
def small():
    return dict(SMALL_CONFIG)


@pytest.fixture
def letters():
    """A BERT tokenizer with a token for each letter."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "[", "]"]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


@pytest.fixture
def clip_letters():
    import transformers

    tokens = ["!", *string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase + "'")]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=20)
