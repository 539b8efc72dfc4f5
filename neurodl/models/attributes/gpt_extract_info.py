"""`@gpt_extract_info`: fills several relations from one conversation about each input, with one prompt per relation."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from neurodl.foreign.attribute import Column, Declaration, Rejected
from neurodl.foreign.predicate import Predicate
from neurodl.models.attributes import prompt_declarations
from neurodl.models.attributes.declarations import RELATION, build_model_predicate
from neurodl.models.prompts.flat_answers import flatten_tuples
from neurodl.models.prompts.language_task import FORMAT_VERSION, FewShotExample, LanguageTask
from neurodl.models.prompts.prompt_spec import PromptSpec, build_fields, parse_column_constant
from neurodl.models.prompts.templates import find_placeholders, parse_template
from neurodl.runtime.option_table import STRING, OptionType, integer_range, is_list, parse_options
from neurodl.values.types import Type

_OPTIONS = {
    **prompt_declarations.LANGUAGE_OPTIONS,
    "prompts": OptionType(lambda value: is_list(value) and all(map(STRING.is_valid, value)), "a list of strings"),
    "examples": OptionType(is_list, "a list"),
    "cot": OptionType(
        lambda value: all(isinstance(flag, bool) for flag in (value if is_list(value) else [value])),
        "`true`, `false` or a list of them",
    ),
    "overrides": OptionType(
        lambda names: all(name == "" or RELATION.is_valid(name) for name in names),
        'a list with the name of a relation, or "", for each declared relation',
        convert=lambda value: value if is_list(value) else [value],
    ),
    "error_retry_limit": integer_range(0, 10),
    "error_retry_message": STRING,
}


def gpt_extract_info(declaration: Declaration, default_model: str | None = None) -> list[Predicate]:
    attribute, headers = f"`@{declaration.attribute}`", declaration.headers
    if declaration.arguments:
        raise Rejected(f"{attribute} takes its options by name", "as in `prompts = [...]`")
    options = {"prompts": (), "cot": False, **parse_options(declaration.options, _OPTIONS, attribute, Rejected)}
    if not is_list(options["cot"]):
        options["cot"] = [options["cot"]] * len(headers)
    options.setdefault("overrides", [""] * len(headers))
    for name in ("prompts", "cot", "overrides"):
        if len(options[name]) != len(headers):
            raise Rejected(f"`{name}` needs one entry for each relation: {len(headers)}, not {len(options[name])}")
    try:
        specs = _add_examples(_build_specs(declaration, options), options.get("examples", ()))
    except ValueError as error:
        raise Rejected(f"in `examples`: {error}") from None
    predicates = []
    for turn_count, header in enumerate(headers, 1):
        client = prompt_declarations.build_language_client(declaration, header.name, options, default_model)
        predictor = prompt_declarations.build_prompt_predictor(client, specs[:turn_count], options)
        predicates.append(build_model_predicate(predictor, header, {"overrides": options["overrides"][turn_count - 1]}))
    return predicates


def gemini_extract_info(declaration: Declaration) -> list[Predicate]:
    return gpt_extract_info(declaration, prompt_declarations.DEFAULT_GEMINI)


def _build_specs(declaration: Declaration, options: Mapping[str, Any]) -> list[PromptSpec]:
    headers, prompts = declaration.headers, list(options["prompts"])
    inputs, _ = prompt_declarations.split_columns(declaration, headers[0])
    if any(column.type is Type.TENSOR for column in inputs):
        raise Rejected(f"`@{declaration.attribute}` reads text, not images", "use `@gpt` with `many = true`")
    header_text, prompts[0] = prompt_declarations.inline_header(options.get("header", ""), prompts[0], inputs)
    # The conversation starts with the inputs that the first prompt does not mention.
    unused_inputs = [column.name for column in inputs if column.name not in find_placeholders(prompts[0])]
    prompts[0] = "".join(f"{name}: {{{{{name}}}}}\n\n" for name in unused_inputs) + prompts[0]
    specs = []
    for header, prompt, uses_cot in zip(headers, prompts, options["cot"], strict=True):
        bound_columns, outputs = prompt_declarations.split_columns(declaration, header)
        if bound_columns != inputs:
            raise Rejected(f"`{header.name}` must have the same bound columns as `{headers[0].name}`")
        if not outputs:
            raise Rejected(f"`{header.name}` needs a free column")
        template = parse_template(prompt, inputs, outputs)
        task = LanguageTask(
            format_version=FORMAT_VERSION,
            kind="many",
            fields=build_fields(outputs, template),
            header=header_text,
            retries=options.get("error_retry_limit", 1),
            retry_message=options.get("error_retry_message", ""),
            **prompt_declarations.get_decoding_options(options),
        )
        specs.append(PromptSpec(template, header.columns, task, uses_cot))
    return specs


def _add_examples(specs: Sequence[PromptSpec], examples: Sequence[Any]) -> list[PromptSpec]:
    """An example is a whole conversation. Each spec gets its own turn, with the earlier turns as history."""
    examples_by_spec: list[list[FewShotExample]] = [[] for _ in specs]
    for example in examples:
        if not (is_list(example) and len(example) == 2 and is_list(example[1]) and len(example[1]) == len(specs)):
            raise ValueError(f"an example is `([inputs], [tuples, ...])`, with {len(specs)} lists of tuples")
        inputs = _parse_example_row(example[0], specs[0].template.inputs)
        history: tuple[tuple[str, str], ...] = ()
        for spec, rows, spec_examples in zip(specs, example[1], examples_by_spec, strict=True):
            if not is_list(rows):
                raise ValueError(f"{rows!r} is not a list of tuples")
            [request] = spec.template.render_requests([[value] for value in inputs.values()])
            request = structs.replace(request, history=history)
            cells = [_parse_example_row(row, spec.outputs) for row in rows]
            tuples = tuple(tuple(row[field.name] for field in spec.base_task.fields) for row in cells)
            spec_examples.append(FewShotExample(request, tuples))
            history = spec.extend_history(request, flatten_tuples(tuples))
    return [
        structs.replace(spec, base_task=structs.replace(spec.base_task, examples=tuple(spec_examples)))
        for spec, spec_examples in zip(specs, examples_by_spec, strict=True)
    ]


def _parse_example_row(row: Any, columns: Sequence[Column]) -> dict[str | None, Any]:
    cells = row if is_list(row) else [row]
    if len(cells) != len(columns):
        raise ValueError(f"{row!r} must have {len(columns)} values, one for each column")
    return {column.name: parse_column_constant(cell, column) for cell, column in zip(cells, columns, strict=True)}
