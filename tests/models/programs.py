"""Helpers that run a program with one `@gpt` predicate on a remote model."""

import pytest

import neurodl

DEPTH_PROMPT = "The depth of {{x}} is {{y}} metres"


def build_source(columns="y: i32", options="", prompt=DEPTH_PROMPT):
    variables = ", ".join(f"v{index}" for index in range(columns.count(":")))
    return f"""
        @gpt("{prompt}", {options}) type f(bound x: String, {columns})
        type row(String)
        rel out({variables}) = row(x) and f(x, {variables})
    """


def run_program(columns="y: i32", options="", rows=("Como",), prompt=DEPTH_PROMPT, model="openai:m", **keywords):
    program = neurodl.compile(build_source(columns, options, prompt), model=model)
    return program.run({"row": list(rows)}, **{"quiet": True} | keywords)


def get_probabilities(*arguments, **keywords):
    return run_program(*arguments, **keywords)["out"].probabilities()


def get_error_message(*arguments, **keywords):
    with pytest.raises(neurodl.Error) as raised:
        run_program(*arguments, **keywords)
    assert raised.value.exit_status == 3
    return str(raised.value)
