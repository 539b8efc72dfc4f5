"""The tables in docs/builtins.md must match the registries. Running this module as a script regenerates them."""

import json
import re
from pathlib import Path

from neurodl.library.aggregators import AGGREGATORS
from neurodl.library.builtins import BINARY, FUNCTIONS, PREDICATES, UNARY
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, Type

PAGE = Path(__file__).parents[3] / "docs" / "builtins.md"
TYPE_SET_NAMES = {ANY: "any", ANY - {Type.TENSOR}: "E", NUMBERS: "N", INTEGERS: "I", FLOATS: "F"}


def format_type_set(types):
    for members, letter in TYPE_SET_NAMES.items():
        if members <= types:
            return " | ".join([letter, *sorted(map(str, types - members))])
    return " | ".join(sorted(map(str, types)))


def format_parameter_type(type_):
    return str(type_) if isinstance(type_, Type) else format_type_set(type_.allowed_types)


def format_signature(signature):
    parameters = list(map(format_parameter_type, signature.parameters))
    required = len(parameters) - signature.optional
    parameters[required:] = [f"{parameter}?" for parameter in parameters[required:]]
    if signature.rest:
        parameters.append(f"{format_parameter_type(signature.rest)}...")
    return f"({', '.join(parameters)}) -> {format_parameter_type(signature.result)}"


def iter_function_rows(functions):
    for function in functions:
        yield (f"`{function.name}`", "<br>".join(f"`{format_signature(s)}`" for s in function.signatures), function.doc)


def iter_predicate_rows():
    for predicate in PREDICATES.values():
        columns = list(map(format_parameter_type, predicate.columns))
        count = sum(predicate.bound)
        name = predicate.name + (f"<{columns[0]}>" if predicate.type_parameters else "")
        inputs, outputs = (f"`{', '.join(group)}`" if group else "" for group in (columns[:count], columns[count:]))
        yield f"`{name}`", inputs, outputs, predicate.doc


def iter_aggregator_rows():
    for aggregator in AGGREGATORS.values():
        parameters = ", ".join(
            f"{parameter.name} = {json.dumps(parameter.default)}" for parameter in aggregator.parameters
        )
        variables = {1: "x", 2: "x, y"}.get(
            aggregator.var_count_range[1], "xs" if aggregator.var_count_range[0] else "xs?"
        )
        args = {"none": "", "optional": "[args?]", "required": "[args]"}[aggregator.args]
        args = "[a, b]" if aggregator.arg_count == 2 else args
        form = f"{aggregator.name}{f'<{parameters}>' if parameters else ''}{args}({variables}: ...)"
        names = {"vars": variables.rstrip("?")}
        results = ", ".join(names.get(result, str(result)) for result in aggregator.results)
        yield (
            f"`{form}`",
            f"`{format_type_set(aggregator.allowed_types)}`",
            f"`{results}`",
            "yes" * aggregator.over_worlds,
            aggregator.doc,
        )


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        f"| {' | '.join(cell.replace('|', chr(92) + '|').removesuffix('.') for cell in line)} |\n" for line in lines
    )


def render_page():
    tables = {
        "operators": format_table(
            ["Operator", "Types", "Result"], iter_function_rows([*BINARY.values(), *UNARY.values()])
        ),
        "functions": format_table(["Function", "Types", "Result"], iter_function_rows(FUNCTIONS.values())),
        "predicates": format_table(["Predicate", "Inputs", "Outputs", "Yields"], iter_predicate_rows()),
        "aggregators": format_table(
            ["Aggregator", "Variables", "Results", "Takes `!`", "Gives"], iter_aggregator_rows()
        ),
    }
    page = PAGE.read_text(encoding="utf-8")
    for name, text in tables.items():
        match = re.search(rf"(?s)<!-- {name} -->\n\n(.*?)\n<!-- end -->", page)
        page = page[: match.start(1)] + text + page[match.end(1) :]
    return page


def test_the_tables_are_current():
    assert PAGE.read_text(encoding="utf-8") == render_page(), (
        "run `python -m tests.library.builtins.test_reference_tables`"
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
