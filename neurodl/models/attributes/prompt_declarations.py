"""The options, column checks and predictor construction that `@gpt` and `@gpt_extract_info` share."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import structs

from neurodl.foreign.attribute import Column, Declaration, Header, Rejected
from neurodl.models.attributes.declarations import MODEL_OPTIONS, SEED, build_client
from neurodl.models.predictors.client import ModelClient
from neurodl.models.predictors.prompt_predictor import PromptPredictor
from neurodl.models.prompts.prompt_spec import PromptSpec
from neurodl.models.prompts.templates import find_placeholders
from neurodl.runtime.option_table import (
    NAME,
    PROBABILITY,
    STRING,
    OptionType,
    integer_range,
    is_list,
    is_name,
    number_range,
)
from neurodl.values.types import Type

# Used only if the user chooses no model. Cache keys include this name, so it must not change.
DEFAULT_GEMINI = "gemini:gemini-2.5-flash"
_SECONDS_PER_CHOICE = 0.2
_SECONDS_PER_TEXT = 1.0
_SECONDS_PER_REASONING = 5.0

ROWS = OptionType(lambda value: is_list(value) or is_name(value), "a list, or the name of a relation")
LANGUAGE_OPTIONS = {
    **MODEL_OPTIONS,
    "header": STRING,
    "temperature": number_range(0, 2),
    "top_p": PROBABILITY,
    "seed": SEED,
    "max_tokens": integer_range(1, 1_000_000),
    "stop": OptionType(
        lambda sequences: all(isinstance(sequence, str) and sequence for sequence in sequences),
        "a string or a list of strings, none of them empty",
        convert=lambda value: tuple(value) if is_list(value) else (value,),
    ),
    "frequency_penalty": number_range(-2, 2),
    "adapter": NAME,
    "quantize": OptionType(
        lambda value: value in (True, False, 8, 4, "int8", "int4", "8bit", "4bit"),
        '`"int8"`, `"int4"`, `true` (which is `"int8"`) or `false`',
    ),
}


def get_decoding_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoding fields of a `LanguageTask`, normalized so that equivalent options have one cache key."""
    fields = {name: options[name] for name in ("seed", "max_tokens", "stop") if name in options}
    fields |= {name: float(options[name]) for name in ("top_p", "frequency_penalty") if name in options}
    fields["temperature"] = float(options.get("temperature", "samples" in options))
    if bits := options.get("quantize"):
        fields["quantize"] = 4 if "4" in str(bits) else 8
    return fields


def split_columns(declaration: Declaration, header: Header) -> tuple[list[Column], list[Column]]:
    """Validate the columns of `header`, and return the bound columns and the free columns."""
    attribute = f"`@{declaration.attribute}`"
    if header.result is not None:
        raise Rejected(f"{attribute} goes on the type of a relation", "for a function, use `$gpt(prompt)`")
    names = [column.name for column in header.columns]
    if None in names:
        raise Rejected(f"{attribute} needs a name for each column", "write them as `bound text: String`")
    if len(set(names)) < len(names):
        raise Rejected(f"two columns of `{header.name}` have the same name")
    outputs = [column for column in header.columns if not column.bound]
    for column in outputs:
        if column.type in (Type.TENSOR, Type.ENTITY):
            raise Rejected(
                f"a language model cannot answer with the {column.type} `{column.name}`",
                "mark the column `bound` if it is an input",
            )
    return [column for column in header.columns if column.bound], outputs


def inline_header(header_text: str, prompt: str, inputs: Sequence[Column]) -> tuple[str, str]:
    """Return the header and the prompt. A header that uses a bound column varies by row, so it joins the prompt."""
    if {column.name for column in inputs} & set(find_placeholders(header_text)):
        return "", f"{header_text.strip()}\n\n{prompt}"
    return header_text.strip(), prompt


def build_language_client(
    declaration: Declaration, name: str, options: Mapping[str, Any], default_model: str | None = None
) -> ModelClient:
    model = options.get("model")
    # Scallop programs name the models of OpenAI and Google without a provider prefix.
    if model and re.fullmatch(r"(gpt-[3-9]|o[1-9]\b)[\w.-]*", model):
        model = f"openai:{model}"
    elif model and re.fullmatch(r"gemini-[\w.-]+", model):
        model = f"gemini:{model}"
    client = build_client(declaration, options, default_model, (object,))
    unprefixed_model = None if model == client.declared_model else client.declared_model
    return structs.replace(
        client, name=name, declared_model=model, unprefixed_model=unprefixed_model, span=declaration.span
    )


def build_prompt_predictor(
    client: ModelClient,
    specs: Sequence[PromptSpec],
    options: Mapping[str, Any],
    create_predictor: Callable[..., PromptPredictor] = PromptPredictor,
) -> PromptPredictor:
    """Return the predictor for the last of `specs`, which are the prompts of one conversation."""
    *earlier_specs, spec = specs
    seconds = (_SECONDS_PER_CHOICE if spec.is_closed else _SECONDS_PER_TEXT) + _SECONDS_PER_REASONING * spec.uses_cot
    is_uncertain = spec.base_task.has_probabilities or "samples" in options
    return create_predictor(
        client=client,
        cost=(seconds + _SECONDS_PER_TEXT * len(earlier_specs)) * options.get("samples", 1),
        is_uncertain=is_uncertain,
        input_relations=spec.input_relations,
        is_multivalued=spec.base_task.kind == "many",
        spec=spec,
        earlier_specs=tuple(earlier_specs),
        warns_under_unit=is_uncertain and not options.get("decide"),
        **{name: options.get(name) for name in ("adapter", "top", "samples")},
    )
