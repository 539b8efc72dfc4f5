"""Successful responses: reasoning, truncated prompts, and the probabilities of choices."""

import json
import re

import pytest
from pytest import approx

import neurodl
from neurodl.gateway import Reply
from neurodl.models.providers.chat import ChatBackend
from tests.models.programs import get_error_message, get_probabilities, run_program

FRUITS = 'choices = ["苹果", "香蕉"]'


@pytest.mark.parametrize(
    "template",
    [
        "{}</think>\n\n{}",
        "<thought>{}</thought>{}",
        "<seed:think>{}</seed:think>{}",
        "[THINK]{}[/THINK]{}",
        "<think></think>{}</think>{}",
        "<deliberation>{}</deliberation> {}",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    ],
)
def test_only_the_text_after_the_reasoning_is_read(server, template):
    server.set_replies(server.build_completion(template.format('```json\n{"y": 8}\n``` No, add 2.', '{"y": 10}')))
    assert get_probabilities() == {(10,): 1}
    opening, closing, _ = template.split("{}")
    tokens = [{opening: 1}, {"No": 0.9, "Yes": 0.1}, {", wait.": 1}, {closing: 1}, {"yes": 0.8, "no": 0.2}]
    server.set_replies(server.build_completion(template.format("No, wait.", "yes"), tokens=tokens))
    assert get_probabilities("", prompt="Is {{x}} salty?") == approx({(): 0.8})


def get_chat_reply(prompt):
    [(reply,)] = neurodl.compile(f"rel out($gpt({json.dumps(prompt)}))", model="openai:m").run()["out"]
    return reply


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("Capital?", "Cusco? No.</think> Lima", "Lima"),
        ("Copy: a </think> b", "a </think> b", "a </think> b"),
        ("Copy: a </think> b", "<think>Easy.</think>a </think> b", "a </think> b"),
        ("Write HTML", "<h1>a</h1> <p>b</p>", "<h1>a</h1> <p>b</p>"),
    ],
)
def test_tags_that_belong_to_the_answer_are_kept(server, prompt, text, expected):
    server.set_replies(server.build_completion(text))
    assert get_chat_reply(prompt) == expected


def test_reasoning_in_a_content_part_is_ignored(server):
    response = server.build_completion(None)
    parts = [{"type": "reasoning", "text": "Cusco?"}, {"type": "text", "text": "Lima"}]
    response["choices"][0]["message"]["content"] = parts
    server.set_replies(response)
    assert get_chat_reply("Capital?") == "Lima"


def test_reasoning_without_an_end_is_no_answer(server):
    server.set_replies(server.build_completion('<think>Perhaps {"y": 8}'))
    assert "inside the model's reasoning" in get_error_message()


@pytest.mark.parametrize(
    ("model", "context_size"), [("ollama:m", 4096), ("ollama:m", 3333), ("ollama:m", 512), ("openai:m", 4096)]
)
def test_prompt_truncated_to_half_the_context_fails(server, model, context_size):
    def respond_to_request(prompt, body):
        count = sum(len(re.findall(r"[a-zA-Z]+|\S", message["content"])) for message in body["messages"])
        return server.build_completion(
            {"y": 1}, prompt_tokens=count if count <= context_size else context_size // 2 + 2
        )

    server.script = respond_to_request
    line = "2031-05-06,1234.56;"
    assert "cut a prompt" in get_error_message(rows=[line * (context_size // len(line) + 1)], model=model)
    complete_rows = [line * (context_size // 2 // len(line) - 3) + "1" * extra for extra in range(30)]
    assert get_probabilities(rows=complete_rows, model=model) == {(1,): 1}


def test_only_a_plausible_truncation_costs_a_second_request(server):
    def reply_with_count(prompt, body):
        if body.get("max_tokens") == 1:
            return server.build_error(400, "Please try again with higher max_tokens")
        return server.build_completion({"y": 1}, prompt_tokens=prompt.count("word") + 32)

    server.script = reply_with_count
    assert get_probabilities(rows=["word " * (count - 32) for count in (128, 256, 512, 1000, 2048)]) == {(1,): 1}
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("choices", "text", "tokens", "expected"),
    [
        ([1, 2, 10], "10", [{"10": 0.6, "1": 0.3, "2": 0.1}], [0.3, 0.1, 0.6]),
        ([1, 2, 10], "2", [{"2": 0.6, "1": 0.39, "10": 0.01}], [0.39, 0.6, 0.01]),
        ([1, 2, 10], "10", [{"1": 0.9, "2": 0.1}, {"0": 2 / 3, "<|end|>": 1 / 3}], [0.3, 0.1, 0.6]),
        ([1, 10, 100], "100", [{"100": 0.5, "10": 0.3, "1": 0.2}], [0.2, 0.3, 0.5]),
        (["billing", "bills"], "billing", [{"billing": 0.6, "bill": 0.4}], [0.6, 0.4]),
        (["cat", "cow"], "cat", [{"cat": 0.72, "cow": 0.24, "c": 0.04}], [0.75, 0.25]),
        (["苹果", "香蕉"], "「苹果」。", [{"「": 1}, {"苹果": 0.6, "香蕉。": 0.4}, {"」。": 1}], [0.6, 0.4]),
    ],
)
def test_token_that_is_a_prefix_of_another_keeps_its_probability(server, choices, text, tokens, expected):
    server.set_replies(server.build_completion(text, tokens=tokens))
    column = "y: i32" if isinstance(choices[0], int) else "y: String"
    probabilities = get_probabilities(column, f"choices = {json.dumps(choices, ensure_ascii=False)}")
    assert [probabilities[choice,] for choice in choices] == approx(expected)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "text", ["billing, delivery", "billing\ndelivery", "Billing (or Delivery)", "billing. Maybe delivery too"]
)
def test_reply_with_two_choices_is_requested_again(server, text):
    server.set_replies(server.build_completion(text), server.build_completion({"y": "delivery"}))
    options = 'choices = ["billing", "delivery"], decide = true'
    assert get_probabilities("y: String", options) == {("delivery",): 1}


@pytest.mark.parametrize(
    ("column", "options", "text", "expected"),
    [
        ("y: String", f"{FRUITS}, ", "苹果。", "苹果"),
        ("y: String", f"{FRUITS}, ", "“香蕉”，因为它是黄色的", "香蕉"),
        ("y: String", 'choices = ["card", "card lost"], ', "card lost. It says card lost.", "card lost"),
        ("y: String", 'choices = ["A", "B"], ', "B. It is a dog", "B"),
        ("y: bool", "", "Yes, there is no doubt.", True),
    ],
)
def test_punctuation_or_an_explanation_may_follow_a_choice(server, column, options, text, expected):
    server.set_replies(server.build_completion(text))
    assert get_probabilities(column, f"{options}decide = true") == {(expected,): 1}
    assert len(server.requests) == 1


@pytest.mark.parametrize("first_token", [{"�": 0.6, "��": 0.4}, {"苹果": 0.6, "�": 0.4}])
def test_choices_with_unreadable_tokens_are_offered_under_keys(server, first_token):
    def respond_to_request(prompt, body):
        if "A: 苹果\nB: 香蕉" in body["messages"][0]["content"]:
            return server.build_completion("A", tokens=[{"A": 0.6, "B": 0.4}])
        return server.build_completion("苹果", tokens=[first_token])

    server.script = respond_to_request
    assert get_probabilities("y: String", f"{FRUITS}, decide = true") == {("苹果",): 1}
    assert len(server.requests) == 1
    options = f'{FRUITS}, examples = [("Erie", "香蕉")]'
    assert get_probabilities("y: String", options) == approx({("苹果",): 0.6, ("香蕉",): 0.4})
    assert server.requests[-1]["messages"][2] == {"role": "assistant", "content": "B"}


def test_unreadable_tokens_are_no_answer_if_the_keys_are_ignored(server):
    server.set_replies(server.build_completion("苹果", tokens=[{"�": 0.6, "��": 0.4}]))
    assert "not one of the choices" in get_error_message("y: String", FRUITS)


@pytest.mark.parametrize(
    ("keywords", "released_answer", "is_valid"),
    [
        ({"options": "choices = [1, 2, 10]"}, [10, 0.9, 2, 0.1, 1, 1e-9], False),
        ({"options": "choices = [1, 2, 10]"}, [10, 0.6, 1, 0.3, 2, 0.1], True),
        ({"options": f"choices = {list(range(20, 50))}"}, [20, 1.0], False),
        ({"options": f"choices = {list(range(20, 50))}, decide = true"}, [20, 1.0], True),
        ({"model": "ollama:m", "rows": ["1" * 5000]}, [1], False),
        ({"model": "ollama:m"}, [1], True),
    ],
)
def test_only_possibly_wrong_answers_of_0_2_0_are_discarded(server, monkeypatch, keywords, released_answer, is_valid):
    with monkeypatch.context() as released:
        released.setattr(ChatBackend, "get_answer_version", lambda *_: 0)
        released.setattr(ChatBackend, "answer", lambda *_: [Reply(released_answer)])
        run_program(**keywords)
    assert run_program(**keywords, dry_run=True).stats.model_calls == (not is_valid)


@pytest.mark.parametrize("choices", [[1, 10], [1, 2, 10]])
def test_reply_without_an_end_token_shares_its_probability_with_longer_choices(server, choices):
    first_reply = server.build_completion("1", tokens=[{"1": 1.0}])
    server.set_replies(first_reply, server.build_completion("A", tokens=[{"A": 0.7, "B": 0.3}]))
    assert get_probabilities("y: i32", f"choices = {choices}") == approx({(1,): 0.7, (10,): 0.3})
    server.set_replies(first_reply)
    program = neurodl.compile(
        f'@gpt("{{{{x}}}} {{{{y}}}}", choices = {choices}) type f(bound x: i32, free y: i32) rel r(y) = f(0, y)',
        model="openai:other",
    )
    assert program.run()["r"].bounds() == {(1,): approx((0.5, 1)), (10,): approx((0, 0.5))}


def test_long_prompt_fails_if_ollama_reports_no_usage(server):
    server.set_replies(server.build_completion({"y": 1}, prompt_tokens=None))
    assert "no `usage`" in get_error_message(rows=["word " * 3000], model="ollama:m")
    assert get_probabilities(rows=["word " * 1000], model="ollama:m") == {(1,): 1}
