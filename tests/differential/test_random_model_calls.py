"""On random programs whose input relations pass through models, early stopping changes no result."""

import random
from dataclasses import replace

import pytest

import neurodl
from neurodl.testing import FakeModel
from tests.oracle.generator import generate_program
from tests.oracle.naive import Evaluation, UnsupportedProgramError
from tests.oracle.source import SourceWriter
from tests.oracle.trials import check_seeds, get_seeds


def format_model_rules(program, relation, rng, is_uncertain):
    """Return rules that derive `relation` from its candidates: a model tests each, or computes its last column."""
    type_names = {int: program.integer, str: "String", float: "f64", bool: "bool"}
    name, variables = relation.name, [f"x{index}" for index in range(len(relation.types))]
    columns = [
        f"bound {variable}: {type_names[type_]}" for variable, type_ in zip(variables, relation.types, strict=True)
    ]
    prompt, row = " ".join("{{" + variable + "}}" for variable in variables), ", ".join(variables)
    options, candidate, negation = "" if is_uncertain else ", decide = true", row, "not " * (rng.random() < 0.2)
    if len(variables) > 1 and relation.types[-1] is bool:
        columns[-1], candidate, negation = columns[-1].replace("bound", "free"), ", ".join([*variables[:-1], "_"]), ""
    return f"""
        @gpt("{name}: {prompt}"{options}) type {name}_model({", ".join(columns)})
        rel {name}({row}) = {name}_input({candidate}) and {negation}{name}_model({row})
    """


def format_reader(relation, rng, index):
    """Return a query of `relation` that has a stop condition."""
    variables = [f"x{column}" for column in range(len(relation.types))]
    atom = f"{relation.name}({', '.join(variables)})"
    rng.shuffle(variables)
    split = rng.randrange(len(variables))
    keys, values, k = variables[:split], ", ".join(variables[split:]), rng.randint(0, 3)
    operator, direction = rng.choice(["<", "<=", "==", "!=", ">", ">="]), rng.choice(["", " desc"])
    head, body = rng.choice([
        (keys, atom),
        (keys, f"n := count({values}: {atom}) and n {operator} {k}"),
        ([*keys, f"{k} {operator} n"], f"n := count({values}: {atom})"),
        (variables, f"({values}) := {rng.choice(['min', 'max', f'any<{k}>'])}({values}: {atom})"),
        (variables, atom),
    ])  # fmt: skip
    clauses = ["", f"limit {k}", f"order by {variables[0]}{direction} limit {k}"]
    return f"rel out{index}({', '.join(head)}) = {body} query out{index} {rng.choice(clauses) * (head == variables)}\n"


def format_source(program, seed):
    rng, is_uncertain = random.Random(seed), seed % 3 == 0
    input_names = {facts.relation for facts in program.facts}
    relations = [relation for relation in program.relations if relation.types and not relation.bound]
    inputs = [relation for relation in relations if relation.name in input_names and rng.random() < 0.8]
    renamed = {relation.name: f"{relation.name}_input" for relation in inputs}
    # A relation that is not queried may be finite only below `min` or `max`.
    queried = input_names | {query for query in program.queries if isinstance(query, str)}
    readable = [relation for relation in relations if relation.name in queried]
    readers = [format_reader(rng.choice(readable), rng, index) for index in range(2 if readable else 0)]
    program = replace(
        program,
        relations=(*program.relations, *(replace(relation, name=renamed[relation.name]) for relation in inputs)),
        facts=tuple(replace(facts, relation=renamed.get(facts.relation, facts.relation)) for facts in program.facts),
        queries=program.queries[: seed % 2 if readers else None],
    )
    rules = [format_model_rules(program, relation, rng, is_uncertain) for relation in inputs]
    return "\n".join([SourceWriter().format_program(program), *rules, *readers])


def answer_prompt(prompt):
    return random.Random(prompt).choice([0.0, 0.0, 0.25, 1.0, 1.0, 1.0, 1.0])


def test_early_stopping_changes_no_result():
    call_counts = []

    def run_source(source, **options):
        model = FakeModel(answer_prompt)
        result = neurodl.compile(source, model=model, quiet=True, no_cache=True).run(timeout=60, **options)
        return {name: result[name].probabilities() for name in result}, len(model.calls)

    def compare_with_eager_run(program, seed):
        # The oracle rejects the programs that do not terminate.
        Evaluation(program).get_answers(program.queries)
        source = format_source(program, seed)
        try:
            expected, eager_count = run_source(source, no_early_stopping=True)
        except neurodl.DataError:
            raise UnsupportedProgramError from None
        actual, lazy_count = run_source(source)
        assert actual == {name: pytest.approx(rows, abs=1e-9) for name, rows in expected.items()}, source
        call_counts.append((lazy_count, eager_count))

    check_seeds(get_seeds(40), lambda seed: generate_program(seed, uncertain=seed % 3 == 0), compare_with_eager_run)
    lazy_total, eager_total = map(sum, zip(*call_counts, strict=True))
    print(f"{lazy_total} calls instead of {eager_total}")
    assert lazy_total < eager_total
