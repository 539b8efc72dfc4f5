"""`nearest_examples`, `max_choices` and per-row `choices` on `@gpt`. A mock server is the encoder."""

import pytest

import neurodl
from neurodl.testing import FakeModel

LABELS = ["fruit", "metal", "river", "tree"]
WORDS = {"fruit": ["fig", "pear"], "metal": ["tin", "zinc"], "river": ["nile", "po"], "tree": ["elm", "oak"]}
EXAMPLES = [(word, label) for label, words in WORDS.items() for word in words]


def embed_text(text):
    return [sum(word in (label, *WORDS[label]) for word in text.split()) + 0.01 * len(text) for label in LABELS]


@pytest.fixture
def run_program(server):
    """The server's language model gives 3/4 to the first choice that it is offered, and 1/4 to the second."""

    def build_reply(prompt, body):
        if "input" in body:
            return {"data": [{"index": index, "embedding": embed_text(text)} for index, text in enumerate(prompt)]}
        first, second, *_ = (label for label in LABELS if label in body["messages"][0]["content"])
        return server.build_completion(first, tokens=[{first: 0.75, second: 0.25}])

    def run(options, rows, model="openai:m", extra="", **keywords):
        server.script = build_reply
        options += ', encoder = "openai:e"' * ("nearest_examples" in options or "max_choices" in options)
        source = f"""
            @gpt("What is {{{{text}}}}?", {options}) type f(bound text: String, label: String)
            type known(String, String), row(String), label(String)
            rel out(x, y) = row(x) and f(x, y)  {extra}
        """
        program = neurodl.compile(source, model=model, allow=["remote"])
        return program.run({"known": EXAMPLES, "row": rows, "label": LABELS}, quiet=True, **keywords)

    return run


def get_conversations(server):
    conversations = [
        [message["content"] for message in body["messages"]] for body in server.requests if "messages" in body
    ]
    return {conversation[-1]: conversation[:-1] for conversation in conversations}


def test_prompt_has_the_nearest_examples(server, run_program):
    result = run_program('choices = "label", examples = "known", nearest_examples = 2', ["tin", "oak"])
    conversations = get_conversations(server)
    assert conversations["What is tin?"][1:] == ["What is zinc?", "metal", "What is tin?", "metal"]
    assert conversations["What is oak?"][1:] == ["What is elm?", "tree", "What is oak?", "tree"]
    assert "Example: 'zinc', 'metal'" in str(result.why('out("tin", "fruit")'))


def test_choices_that_are_not_offered_keep_the_probability_of_the_classifier(server, run_program):
    extra = """
        @classify(examples = "known", model = "openai:e") type g(bound String, String)
        rel prior(y) = row(x) and g(x, y)
    """
    result = run_program('choices = "label", examples = "known", max_choices = 2', ["zinc elm"], extra=extra)
    prior = {label: probability for (label,), probability in result["prior"].probabilities().items()}
    mass = prior["metal"] + prior["tree"]
    expected = prior | {"metal": 0.75 * mass, "tree": 0.25 * mass}
    assert result["out"].probabilities() == pytest.approx({("zinc elm", label): p for label, p in expected.items()})
    [system_message, *turns] = get_conversations(server)["What is zinc elm?"]
    assert system_message.endswith("metal or tree") and set(turns[1::2]) == {"metal", "tree"}


@pytest.mark.parametrize("option", ["top = 1", "decide = true"])
def test_max_choices_without_examples_goes_by_the_names(run_program, option):
    model = FakeModel(lambda text: {"fruit": 0.6, "metal": 0.1, "river": 0.3})
    result = run_program(f'choices = "label", max_choices = 2, {option}', ["tin nile"], model)
    assert list(result["out"].probabilities()) == [("tin nile", "river")]


def test_each_row_has_its_own_choices(server, run_program):
    extra = 'rel candidate = {("a", "tree"), ("a", "metal"), ("b", "fruit"), ("b", "river")}'
    result = run_program('choices = "candidate", examples = [("fig", "fruit")]', ["a", "b", "c"], extra=extra)
    expected = {("a", "metal"): 0.75, ("a", "tree"): 0.25, ("b", "fruit"): 0.75, ("b", "river"): 0.25}
    assert result["out"].probabilities() == pytest.approx(expected)
    conversations = get_conversations(server)
    assert conversations.keys() == {"What is a?", "What is b?"}
    assert conversations["What is a?"][1:] == ["What is fig?", "fruit"]


def test_choices_of_other_rows_do_not_change_a_cache_key(run_program, tmp_path):
    extra = 'rel candidate = {("a", "tree"), ("a", "metal")}'
    run_program('choices = "candidate"', ["a"], extra=extra, cache=tmp_path)
    result = run_program('choices = "candidate"', ["a"], extra=f'{extra} rel candidate("b", "fruit")', cache=tmp_path)
    assert result.stats.model_calls == 0 and len(result["out"]) == 2


def test_override_must_be_a_choice_of_its_row(run_program):
    extra = 'rel candidate = {("a", "tree"), ("a", "metal"), ("b", "fruit")}  rel fixes("a", "fruit")'
    with pytest.raises(neurodl.Error, match="not among the choices"):
        run_program('choices = "candidate", overrides = "fixes"', ["a"], extra=extra)


def test_dry_run_counts_the_prompts_without_embeddings(server, run_program):
    options = 'choices = "label", examples = "known", nearest_examples = 2, max_choices = 2'
    stats = run_program(options, ["a", "b", "c"], dry_run=True).stats
    assert stats.models["f"].calls == 3 and stats.models["f.encoder"].calls and not server.requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("nearest_examples = 2", "needs `examples`"),
        ("max_choices = 2", "needs exactly one free column"),
        ('choices = ["a", "b"], max_choices = 2, many = true', "no `many`"),
        ('encoder = "x"', "`encoder` needs `nearest_examples`"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(neurodl.Error) as raised:
        neurodl.compile(f'@gpt("What is {{{{text}}}}?", {options}) type f(bound text: String, label: String)')
    assert message in str(raised.value)


def test_max_choices_takes_the_members_of_an_enum(server):
    server.script = lambda texts, body: {
        "data": [{"index": i, "embedding": embed_text(t)} for i, t in enumerate(texts)]
    }
    source = """
        type Kind = fruit | metal | river | tree
        @gpt("What is {{text}}?", max_choices = 2, encoder = "openai:e", decide = true)
        type f(bound text: String, kind: Kind)
        rel out(kind as i32) = f("oak po", kind)
    """
    model = FakeModel(lambda text: {"fruit": 0.7, "river": 0.1, "tree": 0.2})
    assert list(neurodl.compile(source, model=model, allow=["remote"]).run()["out"]) == [(3,)]
