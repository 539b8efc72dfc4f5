"""The IR that the front end produces for valid programs, and its robustness against mutated ones."""

import random
import re

import pytest

from benchmarks.compile import generate_conjunction, generate_rules
from neurodl.compiler.checks import check_source
from neurodl.diagnostics import CompileError
from neurodl.errors import Source
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.dependencies import find_components
from neurodl.ir.literals import Atom, PredicateCall, RuleEvent
from neurodl.ir.terms import get_variables
from neurodl.values.types import Type
from tests.diagnostics.test_messages import CASES_DIRECTORY
from tests.language.test_cases import load_cases
from tests.oracle.trials import get_seeds


def check_text(text, **options):
    return check_source(Source("test.ndl", text), **options)[0]


def get_rules(program, relation):
    return [rule for rule in program.rules if rule.relation == relation]


def test_input_types_apply_only_to_open_columns():
    text = "type a(u8) rel c(x, y, z) = a(x), b(x, y, z), z > 0"
    assert check_text(text).relations["b"].untyped_columns == (1, 2)
    input_types = {"b": [Type.I64, Type.STRING, Type.F32]}
    program, warnings = check_source(Source("test.ndl", text), inputs=input_types | {"a": None})
    assert program.relations["c"].types == (Type.U8, Type.STRING, Type.F32)
    assert warnings == []


def test_overloads_are_resolved_by_later_rules():
    program = check_text('rel gap(b - a) = at(a), at(b) rel twice(g * 2) = gap(g) rel at(x) = x == t"2030-01-02"')
    assert program.relations["twice"].types == (Type.DURATION,)


def test_a_large_literal_can_be_cast():
    assert check_text("rel a(5000000000 as i64)").rules[0].head[0].args[0].type is Type.I64


def test_columns_take_names_and_enum_members():
    program = check_text(
        "type Tone = SOFT | LOUD type Volume = Tone type bell(id: i32, Volume)"
        "rel tones(i, t) = bell(i, t) and t != SOFT rel picked = {LOUD}"
    )
    members = (("SOFT", 0), ("LOUD", 1))
    assert [(column.name, column.members) for column in program.relations["tones"].columns] == [
        ("i", ()),
        ("t", members),
    ]
    assert program.relations["picked"].columns[0].members == members
    computed = check_text("type Tone = SOFT | LOUD rel a = {LOUD} rel b(t + 1) = a(t)")
    assert computed.relations["b"].columns[0].members == ()


def test_evidence_and_query_can_be_names():
    program = check_text(
        "type evidence(query: i32) rel evidence(1) rel a(evidence) = evidence(evidence) evidence evidence(1)"
    )
    assert program.relations["evidence"].columns[0].name == "query"
    assert [evidence.text for evidence in program.evidence] == ["evidence(1)"]


def test_angle_brackets_are_distinguished_from_comparisons():
    program = check_text("rel a(x) = range<u8>(0, 4, x), range<u8>(0, 4, y), x < y, y > (x)")
    assert len(program.rules[0].body) == 4


def test_a_relation_may_be_called_chunks():
    assert check_text("rel chunks(1) rel a(x) = chunks(x)").relations["a"].types == (Type.I32,)


def test_separate_facts_are_one_set():
    (facts,) = check_text("rel a(1)\nrel 0.5::a(2.5)\nrel false::a(3)").facts
    assert (facts.columns, facts.weights) == (([1.0, 2.5, 3.0],), [None, 0.5, 0.0])
    assert [span.line for span in facts.spans] == [1, 2, 3]


def test_events_of_tagged_rules():
    program = check_text("rel p(1, 2) rel 0.5::a(y) and b(y) = p(y, x), p(_, _), not p(x, z)")
    first, second = (literal for rule in program.rules for literal in rule.body if isinstance(literal, RuleEvent))
    assert [variable.name for variable in first.key_variables] == ["x", "y"]
    assert first.event != second.event


def test_only_an_unbound_outermost_pattern_scans_its_table():
    prelude = "type T = E() | L(T) const C = L(L(E())) rel root(C) "
    (bound,) = get_rules(check_text(prelude + "rel a(r) = case e is L(L(r)), root(e)"), "a")
    (unbound,) = get_rules(check_text(prelude + "rel a(r) = case f is L(r), case e is L(f)"), "a")
    assert [type(literal) for literal in bound.body] == [PredicateCall, PredicateCall, Atom]
    assert [type(literal) for literal in unbound.body] == [PredicateCall, Atom]


def test_alternatives_share_an_aggregation():
    program = check_text("rel p(1) rel a(n) = n := uniform(x: p(x)) and (n > 1 or n < 0)")
    assert (len(get_rules(program, "a")), len(program.aggregations)) == (2, 1)


def test_imports_are_loaded_once_and_first():
    files = {"left.ndl": 'import "base.ndl"', "base.ndl": "const K = 4 rel a(K)"}
    read_paths = []
    program = check_text(
        'rel b(K) import "left.ndl" import "./base.ndl"',
        read_import=lambda path: read_paths.append(path) or files[path.name],
    )
    assert [facts.columns for facts in program.facts] == [([4],), ([4],)]
    assert len(read_paths) == 2


def test_long_programs_need_no_deep_recursion():
    assert len(check_text(generate_conjunction(3000)).rules[0].body) == 3001
    assert len(check_text(generate_rules(1500)).rules) == 1500
    assert len(check_text("rel p(1) rel a() = " + " or ".join(["p(1)"] * 3000)).rules) == 3000
    aliases = "".join(f"type T{n} = T{n + 1} " for n in range(3000))
    assert check_text(aliases + "type T3000 = u8 type a(T0)").relations["a"].types == (Type.U8,)


def test_components_agree_with_reachability():
    for seed in range(200):
        rng = random.Random(seed)
        graph = {name: rng.sample("abcdefgh", rng.randint(0, 2)) for name in "abcdefgh"}
        reachable = {name: {name} for name in graph}
        for _ in graph:
            reachable = {name: {name}.union(*(reachable[dependency] for dependency in graph[name])) for name in graph}
        index = {name: index for index, component in enumerate(find_components(graph)) for name in component}
        for name in graph:
            assert all(index[other] <= index[name] for other in reachable[name])
            component_members = {other for other in reachable[name] if name in reachable[other]}
            assert {other for other in graph if index[other] == index[name]} == component_members


def test_mutated_programs_give_a_safe_program_or_diagnostics():
    texts = [case.values[0] for case in load_cases()] + [
        path.read_text("utf-8") for path in CASES_DIRECTORY.glob("*.ndl")
    ]
    programs = [re.findall(r'"[^"\n]*"|[$@]?[\w.]+|[^\w\s()]+|\S', re.sub("//.*", "", text)) for text in texts]
    vocabulary = [token for program in programs for token in program]
    valid_count = 0
    for seed in get_seeds(2000):
        rng = random.Random(seed)
        tokens = rng.choice(programs)[:]
        for _ in range(rng.randint(1, 3)):
            index, donor = rng.randrange(len(tokens)), rng.choice([tokens, vocabulary])
            start = rng.randrange(len(donor))
            tokens[index : index + rng.choice([0, 1, 1, 1, 4])] = donor[start : start + rng.choice([0, 1, 1, 1, 4])]
            tokens = tokens or ["rel"]
        try:
            program = check_text(" ".join(tokens), read_import=lambda path: "")
        except CompileError as error:
            assert str(error).count("error[E") >= 1
            continue
        valid_count += 1
        for rule in program.rules:
            relation = program.relations[rule.relation]
            inputs = get_variables(
                *(arg for arg, bound in zip(rule.head, relation.demand or (), strict=False) if bound)
            )
            bound_variables, blocked = propagate_bindings(rule.body, inputs)
            assert not blocked and bound_variables >= set(get_variables(*rule.head)), seed
            assert tuple(arg.type for arg in rule.head) == relation.types, seed
    assert valid_count > 20


@pytest.mark.parametrize("arguments", ["", '"a"', '"a", 3', "3, true", '"a", "b", 1.5, "c", "d"', '"a", "b", "c", 4'])
@pytest.mark.parametrize("name", ["$regex_match", "$regex_extract", "$regex_replace", "$date_trunc", "$date_diff"])
def test_constant_arguments_that_fit_no_signature_give_a_diagnostic(name, arguments):
    with pytest.raises(CompileError):
        check_text(f"rel out({name}({arguments}))")
