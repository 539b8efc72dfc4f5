"""With a local model that generates a fixed text, a value is either parsed completely or fails its row."""

from datetime import UTC, datetime, timedelta

import pytest

import neurodl
from neurodl.gateway import Reply
from neurodl.models.inference.language import field_filling
from neurodl.models.inference.language.backend import LocalLanguageBackend


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A chat model with a token for each byte."""
    import tokenizers
    import transformers

    directory = tmp_path_factory.mktemp("bytes")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: index for index, token in enumerate(byte_level.alphabet())}, [])
    )
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    ).save_pretrained(directory)
    config = transformers.GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1, eos_token_id=256)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    return directory


@pytest.fixture
def read_replies(model_directory, monkeypatch):
    """A function that returns the rows of a predicate whose model generates one of `replies` for each field."""
    import torch

    from neurodl.models.inference.language.engine.packed_runner import PackedRunner

    def run_with_replies(columns, *replies, prompt="It is {{y}}.", options=""):
        pending_replies, script = list(replies), []

        def run_scripted_step(runner, queries):
            [query] = queries
            if not query.continuation:
                script[:] = [*runner._model.vocabulary.encode_text(pending_replies.pop(0)), 256]
            assert list(query.continuation) == script[: len(query.continuation)], "the constraint rejected a token"
            return queries, 20 * torch.eye(257)[[script[len(query.continuation)]]]

        monkeypatch.setattr(PackedRunner, "run_step", run_scripted_step)
        variables = ", ".join(column.partition(":")[0] for column in columns.split(", "))
        source = f'@gpt("{prompt}", {options}) type f({columns})  rel out({variables}) = f({variables})'
        return list(neurodl.compile(source, model=model_directory, no_cache=True).run()["out"])

    return run_with_replies


@pytest.mark.parametrize("ending", ["", ".", " or so", ", 12 people say", ".\n2"])
@pytest.mark.parametrize(
    ("type_", "reply", "expected"),
    [
        ("f64", "3,75", 3.75),
        ("f64", "1.234,5", 1234.5),
        ("f64", "0,125", 0.125),
        ("f64", ".5", 0.5),
        ("f64", "−2.5e-3", -0.0025),
        ("f64", "2.5M", 2_500_000),
        ("i64", "3bn", 3_000_000_000),
        ("i32", "12k", 12_000),
        ("i32", "2.5 Million", 2_500_000),
        ("i32", "8 848", 8848),
        ("i32", "8\u202f848 m", 8848),
        ("i32", "8'848", 8848),
        ("i32", "1,23,456", 123_456),
        ("i32", "12kg", 12),
        ("i32", "3 millimetres", 3),
        ("i32", "0.99", 1),
        ("DateTime", "2031-05-06T14:00:00+09:00", datetime(2031, 5, 6, 5, tzinfo=UTC)),
        ("DateTime", "2031-05-06T14:00:00.250Z", datetime(2031, 5, 6, 14, 0, 0, 250_000, tzinfo=UTC)),
        ("DateTime", "2031-05-06 03:30 PM", datetime(2031, 5, 6, 15, 30, tzinfo=UTC)),
        ("DateTime", "2031-05-06 3:30pm EST", datetime(2031, 5, 6, 20, 30, tzinfo=UTC)),
        ("DateTime", "2031-05-06 14:00 UTC +2", datetime(2031, 5, 6, 12, tzinfo=UTC)),
        ("DateTime", "2031-05-06 14:00 -0500", datetime(2031, 5, 6, 19, tzinfo=UTC)),
        ("DateTime", "May 6, 2031 at 3 p.m. (CET)", datetime(2031, 5, 6, 14, tzinfo=UTC)),
        ("DateTime", "6th of Sept 2031, 9:05", datetime(2031, 9, 6, 9, 5, tzinfo=UTC)),
        ("DateTime", "06.05.2031", datetime(2031, 5, 6, tzinfo=UTC)),
        ("DateTime", "May 6, 2031 at home", datetime(2031, 5, 6, tzinfo=UTC)),
        ("Duration", "10000 days", timedelta(10_000)),
        ("Duration", "2 hours and 30 minutes", timedelta(minutes=150)),
        ("Duration", "1 week, 1 day, 1 hour, 1 minute", timedelta(8, 3660)),
        ("Duration", "2h30m", timedelta(minutes=150)),
        ("Duration", "500 milliseconds", timedelta(seconds=0.5)),
        ("Duration", "1:30:00", timedelta(minutes=90)),
    ],
)
def test_value_is_parsed_completely(read_replies, type_, reply, expected, ending):
    assert read_replies(f"y: {type_}", f" {reply}{ending}") == [(expected,)]


@pytest.mark.parametrize(
    ("type_", "reply"),
    [
        *(("f64", reply) for reply in ("1/2", "2 1/2", "3-4", "3 to 4", "5:30", "1.2.3", "10^6", "10²")),
        *(("f64", reply) for reply in ("2.5m", "2.5 M", "3 dozen", "5 x 10^3", "3万", "2 and a half")),
        ("DateTime", "06/05/2031"),
        ("DateTime", "2031-05-06 14:00 IST"),
        ("DateTime", "2031-05-06 14:00 Pacific Time"),
        ("DateTime", "2031-05-06 14:00 Asia/Tokyo"),
        ("DateTime", "May 6, 2031 at 3:30 in the afternoon"),
        ("Duration", "2 hours and a half"),
    ],
)
def test_unreadable_value_fails_its_row(read_replies, type_, reply):
    with pytest.raises(neurodl.ModelError, match=f"does not fit {type_}"):
        read_replies(f"y: {type_}", f" {reply}.")


def test_prompt_text_is_excluded_from_value(read_replies):
    assert read_replies("y: f64", " 2.5 million.", prompt="It has {{y}} million people") == [(2.5,)]
    assert read_replies("y: f64", " 2.5 billion.", prompt="It has {{y}} people") == [(2.5e9,)]
    assert read_replies("a: i32, b: i32", " 3-4", "4.", prompt="It is {{a}}-{{b}}.") == [(3, 4)]
    assert read_replies("a: i32, b: i32", " 3 to 4", " 4", prompt="From {{a}} to {{b}}") == [(3, 4)]


def test_list_values_are_parsed_completely(read_replies):
    reply = """[
      {"n": 8,848, "note": "1,5 \\" 2k", "day": "2031-05-06 03:30 PM", "size": 2.5M, "ok": true},
      {"n": 0.99,"note": "é/ü", "day": "2031-05-06T14:00:00+09:00", "size": 3,75, "ok": false}
    ]"""
    columns = "n: i32, note: String, day: DateTime, size: f64, ok: bool"
    assert read_replies(columns, reply, prompt="List them", options="many = true") == [
        (1, "é/ü", datetime(2031, 5, 6, 5, tzinfo=UTC), 3.75, False),
        (8848, '1,5 " 2k', datetime(2031, 5, 6, 15, 30, tzinfo=UTC), 2.5e6, True),
    ]


def test_choices_in_a_list_are_literal_text(read_replies):
    options = r'many = true, choices = ["a/b (c)", "d.*\\/ [e]"]'
    rows = read_replies("y: String", r'[{"y": "a/b (c)"}, {"y": "d.*\\/ [e]"}]', prompt="List", options=options)
    assert rows == [("a/b (c)",), ("d.*\\/ [e]",)]


@pytest.mark.parametrize(
    ("generation_prompt", "final_turn", "expected_prefix"),
    [
        ("<bot>", "<bot>", "<bot>"),
        ("Bot:", "Bot: ", "Bot:"),
        ("<bot><think>\n", "<bot>", "<bot>"),
        ("<bot><think>\n", "<bot><think>\n\n</think>\n", "<bot><think>\n\n</think>\n"),
        ("<bot><think>\n", "<bot><think>\n", "<bot><think>\n\n</think>\n\n"),
        ("<bot><think></think>", "<bot>", "<bot><think></think>"),
        ("<|start|>bot", "<|start|>bot<|channel|>final<|message|>", "<|start|>bot<|channel|>final<|message|>"),
    ],
)
def test_reply_starts_after_reasoning_block(model_directory, generation_prompt, final_turn, expected_prefix):
    import transformers

    from neurodl.models.inference.language.vocabulary import Vocabulary

    template = (
        "{% for m in messages %}{{ FINAL if m.role == 'assistant' else '<user>' }}{{ m.content }}{% endfor %}"
        "{{ PROMPT if add_generation_prompt }}"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.chat_template = template.replace("FINAL", repr(final_turn)).replace("PROMPT", repr(generation_prompt))
    tokens = Vocabulary(tokenizer, len(tokenizer), []).encode_chat([("user", "Hi"), ("assistant", "Yes")])
    assert tokenizer.decode(tokens) == f"<user>Hi{expected_prefix}Yes"


def test_only_possibly_truncated_version_0_values_are_recomputed(model_directory, monkeypatch):
    def count_calls(columns, options):
        source = f'@gpt("It is {{{{y}}}}", {options}) type f({columns})  rel out(y) = f(y)'
        return neurodl.compile(source, model=model_directory).run().stats.model_calls

    monkeypatch.setattr(
        field_filling, "answer_requests", lambda model, task, *_: [{0: Reply([7, 1.0][: 1 + task.has_probabilities])}]
    )
    declarations = [("y: i32", "choices = [7, 8]"), ("y: i32", "")]
    with monkeypatch.context() as patch:
        patch.setattr(LocalLanguageBackend, "get_answer_version", lambda *_: 0)
        patch.setattr(LocalLanguageBackend, "get_precision", lambda *_: "float32")
        assert [count_calls(*declaration) for declaration in declarations] == [1, 1]
    assert [count_calls(*declaration) for declaration in declarations * 2] == [0, 1, 0, 0]
