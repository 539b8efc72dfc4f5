"""An execution that reuses strata gives the same result as a new one, and computes only what an edit affects."""

import random
from pathlib import Path

import pytest
from PIL import Image

from neurodl.api.program import Program
from neurodl.api.session import Session
from neurodl.compiler.syntax.parser import parse_source
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import Error, Source
from neurodl.testing import FakeModel
from tests.oracle.generator import generate_program
from tests.oracle.source import SourceWriter
from tests.oracle.trials import get_seeds


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_rows_or_error(run_program):
    try:
        result = run_program()
    except Error as error:
        return type(error)
    return {(name, row): p for name, rows in result.items() for row, p in rows.probabilities().items()}


class EditingSession:
    def __init__(self, **options):
        self.session = Session({"quiet": True, **options})
        self.reused_count = 0

    def check_program(self, text):
        """Run `text` with and without the cache, assert that both agree, and return the rows or the error class."""
        source, session = Source("p.ndl", text), self.session
        actual = get_rows_or_error(lambda: session.run(session.compile(source).create_job()))
        expected = get_rows_or_error(lambda: Program(source, (), session.options).run())
        assert actual == (pytest.approx(expected) if isinstance(expected, dict) else expected), text
        cache = session.stratum_cache
        self.reused_count += sum(
            entry.computed_in < entry.last_used_in == cache.run_count for entry in cache.entries.values()
        )
        return actual

    def get_computed_names(self, text):
        assert isinstance(self.check_program(text), dict)
        return set(self.session.stratum_cache.computed_names)


ROADS = """
@file("road.csv") type road(i32, i32)
rel town = {1, 2}
rel towns = count(t: town(t))
rel route(a, b) = road(a, b) or (route(a, m) and road(m, b))
rel 0.5::open(t) = town(t)
rel trips(t, n) = open(t) and n := count(b: route(t, b))
"""


def test_only_what_an_edit_affects_is_computed():
    editor = EditingSession()
    Path("road.csv").write_text("1,2\n2,3\n")
    assert editor.get_computed_names(ROADS) == {"road", "town", "towns", "route", "open", "trips"}
    assert editor.get_computed_names(ROADS) == set()
    assert editor.get_computed_names("// note\nrel 0.1::first(n) = n := max(t: town(t))" + ROADS) == {"first"}
    assert editor.get_computed_names(ROADS.replace("0.5", "0.25")) == {"open", "trips"}
    assert editor.get_computed_names(ROADS + "query towns") == set()
    assert editor.get_computed_names(ROADS.replace("{1, 2}", "{2}")) == {"town", "towns", "open", "trips"}
    Path("road.csv").write_text("1,2\n2,4\n4,5\n")
    assert editor.get_computed_names(ROADS.replace("{1, 2}", "{2}")) == {"road", "route", "trips"}


def test_a_failed_run_keeps_certain_strata():
    editor = EditingSession()
    Path("road.csv").write_text("1,2\n")
    editor.check_program(ROADS)
    assert isinstance(editor.check_program(ROADS + "rel big(t * 2000000000) = town(t)"), type)
    assert editor.get_computed_names(ROADS) == {"open", "trips"}


def test_a_function_that_reads_a_file_sees_it_change():
    editor, text = (EditingSession(), 'rel name = {"a.png", "b.png"} rel n = count(i: name(p) and i == $load_image(p))')
    for name in ("a.png", "b.png"):
        Image.new("RGB", (2, 2), "red").save(name)
    assert editor.check_program(text)["n", (1,)]
    assert editor.get_computed_names(text) == set()
    Image.new("RGB", (3, 3), "blue").save("b.png")
    assert editor.check_program(text)["n", (2,)]


def test_a_renamed_image_is_read_from_its_new_path():
    editor = EditingSession()
    text = '@file("in") @hidden type photo(Tensor) rel out($save_image(i, "out.png")) = photo(i)'
    Path("in").mkdir()
    Image.new("RGB", (2, 2), "red").save("in/a.png")
    editor.get_computed_names(text)
    Path("in/a.png").rename("in/b.png")
    editor.get_computed_names(text)
    Path("out.png").unlink()
    assert editor.get_computed_names(text) == {"out"}


def test_no_request_is_repeated_without_a_model_cache():
    model = FakeModel(lambda word: 0.5)
    session = Session({"model": model, "no_cache": True})
    for words in ('"a"', '"a", "b"'):
        text = f'@gpt("Is {{{{w}}}} rare?") type rare(bound w: String) rel word = {{{words}}}\n'
        session.run(session.compile(Source("p.ndl", text + "rel r(w) = word(w), rare(w)")).create_job())
    assert [call.inputs for call in model.calls] == [("a",), ("b",)]


# Each list holds the variants of one statement of the program.
STATEMENT_VARIANTS = [
    ["const P = 0.5", "const P = 0.25"],
    ["rel n = {1, 2}", "rel n = {1, 2, 3}", "rel n = {0.5::1, 2}", "rel n = {0.3::1; 0.6::3}"],
    ["rel twin = {0.5::1, 2}", "rel twin = {1}"],
    ["rel both(x) = n(x) and twin(x)", ""],
    ["rel {P::heads(x); 0.5::tails(x)} = n(x)", "rel {P::heads(x), 0.5::tails(x)} = n(x)"],
    ["rel heads(9)", ""],
    ["rel tails(x) = twin(x)", "", ""],
    ["rel edge(x) = heads(x) and tails(x)", "rel edge(x) = heads(x) and not tails(x)"],
    ["rel 0.5::noise(x) = twin(x)", ""],
    ["evidence heads(1)", "evidence not tails(1)", "evidence n(3)", "", "", ""],
    ["rel odds(p, x) = (p, x) := probability(x: edge(x))", "rel odds(p, x) = (p, x) := probability(x: n(x))"],
    ["type half(bound x: i32, y: i32)"],
    ["rel 0.5::half(x, x / 2) = x > 0", "rel half(x, x / 2) = x > 1"],
    ["rel near(x, y) = n(x) and half(x, y)", "rel near(x, y) = twin(x) and half(x + 1, y)"],
    ["rel far(x, y) = twin(x) and half(x, y)", "rel far(x, y) = twin(x) and half(x * 5, y)"],
    ["rel same(x) = near(x, _) and far(x, _)"],
    ["type Tree = Leaf(i32) | Fork(Tree, Tree)"],
    ["const T = Fork(Leaf(7), Leaf(8))", "const T = Leaf(6)"],
    ["rel made(new Leaf(x)) = twin(x)", "rel made(new Leaf(x + 1)) = twin(x)"],
    ["rel leaves(x) = case t is Leaf(x)", "rel leaves(x) = made(t) and case t is Leaf(x)"],
    ["rel opened(x) = made(t) and case t is Leaf(x)", "rel opened(x) = case T is Leaf(x)"],
    ['rel word = {"ab", "c"}', 'rel word = {"c", "", "def"}'],
    [f'@gpt("Is {{{{w}}}} {trait}?", on_error = "refused") type rare(bound w: String)' for trait in ("rare", "odd")],
    ['@gpt("Is {{w}} rare?", on_error = "declined") type scarce(bound w: String)'],
    ["rel one(w) = word(w) and rare(w)", 'rel one(w) = word(w) and w != "" and rare(w)'],
    ["rel two(w) = word(w) and scarce(w)", "rel two(w) = word(w) and rare(w)", 'rel two("c") = scarce("c")'],
    ["rel agree(w) = one(w) and two(w)"],
    ["rel soft(x) = twin(x) and soft_eq<f32>(x as f32, 2.0)", "rel soft(x) = n(x) and soft_eq<f32>(x as f32, 2.0)"],
    [
        "rel softer(x) = soft(x) and soft_eq<f32>(x as f32, 2.0)",
        "rel softer(x) = soft(x), soft_eq<f32>(x as f32, 2.0), x > 0",
    ],
    [
        f'@file("sale.csv", on_error = "bad"{extra_options}) type sale({columns})'
        for extra_options, columns in [
            ("", "a: i32, b: i32"),
            ("", "b: i32, a: i32"),
            (', missing = [("b", 0)]', "a: i32, b: i32"),
        ]
    ],
    ["rel total = sum(b: sale(a, b))", "rel total = max(b: sale(_, b))", "rel total = max(b: sale(_, b))"],
    ["", "", "", "query agree query same query edge", "query half query refused query leaves query total"],
]
SALES = ["a,b\n1,2\n3,4\n", "a,b\n1,5\nx,4\n2,\n", "a,b\n1,2\n1,7\n", "a,b\n1,2\n1,2\n"]


def get_rarity(prompt):
    if prompt.startswith("Is  "):
        raise ValueError("there is no word")
    return 1 / (len(prompt) - 6)


def test_random_edits_of_a_program_that_shares_state_in_every_way():
    success_count = reused_count = 0
    for seed in get_seeds(4):
        rng = random.Random(seed)
        editor = EditingSession(model=FakeModel(get_rarity), no_cache=True)
        statements = [variants[0] for variants in STATEMENT_VARIANTS]
        Path("sale.csv").write_text(SALES[0])
        for _ in range(20):
            success_count += isinstance(editor.check_program("\n".join(statements)), dict)
            for index in rng.sample(range(len(STATEMENT_VARIANTS)), rng.choice([1, 2, 4])):
                statements[index] = rng.choice(STATEMENT_VARIANTS[index])
            if rng.random() < 0.2:
                Path("next.csv").write_text(rng.choice(SALES))
                Path("next.csv").replace("sale.csv")
        reused_count += editor.reused_count
    assert success_count > 40 and reused_count > 10 * success_count


def test_random_edits_of_random_programs():
    reused_count = 0
    for seed in get_seeds(24):
        rng = random.Random(seed)
        provenance = rng.choice(["exact"] * 4 + ["unit", "minmaxprob", "topkproofs", "sample", "mpe"])
        editor = EditingSession(provenance=provenance)
        text = SourceWriter().format_program(generate_program(seed, uncertain=seed % 3 > 0))
        items, removed = ([item.span.text for item in parse_source(Source("", text), DiagnosticReport()).items], [])
        for _ in range(6):
            editor.check_program("\n".join(items))
            removable = [item for item in items if item.startswith(("rel", "query", "evidence"))]
            if removable and (not removed or rng.random() < 0.5):
                items.remove(item := rng.choice(removable))
                removed.append(item)
            if removed and rng.random() < 0.5:
                items.insert(rng.randint(0, len(items)), removed.pop(rng.randrange(len(removed))))
        reused_count += editor.reused_count
    assert reused_count > 100


def test_a_reused_rule_still_reports_its_rejected_rows():
    editor = EditingSession(model=FakeModel(get_rarity), no_cache=True)
    text = """@gpt("Is {{w}} rare?", decide = true, on_error = "refused") type rare(bound w: String)
    rel word = {"", "ab"}
    rel one(w) = word(w) and rare(w)
    """
    editor.get_computed_names(text + "query one")
    assert [name for name, _ in editor.check_program(text + "query refused")] == ["refused"]
