"""`@gpt`, which computes a relation from a prompt template, and the built-ins `gpt`, `$gpt`, `gemini` and `$gemini`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.foreign.attribute import Column, Declaration, Header, Rejected
from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.models.attributes import prompt_declarations
from neurodl.models.attributes.declarations import build_client, build_model_predicate
from neurodl.models.predictors.candidates import TextEmbedder
from neurodl.models.predictors.client import ModelClient
from neurodl.models.predictors.prompt_predictor import PromptPredictor
from neurodl.models.prompts.language_task import FORMAT_VERSION, REPLY_FIELD, VERDICT_FIELD, LanguageTask, ScoreMode
from neurodl.models.prompts.prompt_spec import MAX_CHOICES, PromptSpec, build_field, build_fields
from neurodl.models.prompts.templates import PromptTemplate, find_placeholders, parse_template
from neurodl.runtime.option_table import BOOLEAN, NAME, OptionType, integer_range, parse_options
from neurodl.values.types import TEXTS, Type

_MINIMUM = OptionType(lambda value: type(value) in (int, float) and 0 < value <= 1, "a number above 0 and at most 1")
_CASCADE_OPTIONS = {
    **dict.fromkeys(("min_accuracy", "min_recall", "min_precision"), _MINIMUM),
    "confidence": OptionType(lambda value: type(value) is float and 0 < value < 1, "a number above 0 and below 1"),
    "proxy_model": NAME,
}
_OPTIONS = {
    **_CASCADE_OPTIONS,
    **prompt_declarations.LANGUAGE_OPTIONS,
    **dict.fromkeys(("decide", "many", "optional", "cot"), BOOLEAN),
    **dict.fromkeys(("top", "samples"), integer_range(1, 1000)),
    "prompt": NAME,
    **dict.fromkeys(("examples", "choices"), prompt_declarations.ROWS),
    "nearest_examples": integer_range(1, 1000),
    "max_choices": integer_range(2, MAX_CHOICES),
    "max_candidates": integer_range(1, 1_000_000),
    "encoder": NAME,
}


def gpt(declaration: Declaration) -> list[Predicate]:
    attribute, options = f"`@{declaration.attribute}`", dict(declaration.options)
    if len(declaration.arguments) + ("prompt" in options) != 1:
        example = f'@{declaration.attribute}("The capital of {{{{country}}}} is {{{{city}}}}")'
        raise Rejected(f"{attribute} takes one prompt, and its options by name", f"as in `{example}`")
    options.update(zip(["prompt"], declaration.arguments, strict=False))
    options = parse_options(options, _OPTIONS, attribute, Rejected)
    header, *other_headers = declaration.headers
    if other_headers:
        raise Rejected(f"{attribute} goes on the type of one relation", "for several, use `@gpt_extract_info`")
    spec = _build_spec(declaration, header, options)
    _check_option_conflicts(spec, options)
    try:
        # Literal choices and examples are validated now. Those of a relation are validated when the program runs.
        spec.build_task(*(() if isinstance(rows, str) else rows for rows in (spec.choices, spec.examples)))
    except ValueError as error:
        raise Rejected(str(error)) from None
    client = prompt_declarations.build_language_client(declaration, header.name, options)
    create_predictor = _select_predictor_class(declaration, spec, options)
    predictor = prompt_declarations.build_prompt_predictor(client, [spec], options, create_predictor)
    embed_texts = _build_pair_embedder(declaration, spec, options) if "max_candidates" in options else None
    wrap_cascade = None
    if _CASCADE_OPTIONS.keys() & options.keys():
        from neurodl.models.attributes.classify.cascade import build_cascade_wrapper

        encoder_client = _build_encoder_client(declaration, options)
        wrap_cascade = build_cascade_wrapper(declaration, predictor, encoder_client, options)
    return [build_model_predicate(predictor, header, options, embed_texts=embed_texts, wrap_cascade=wrap_cascade)]


def _build_encoder_client(declaration: Declaration, options: Mapping[str, Any]) -> ModelClient:
    client = build_client(declaration, {"model": options.get("encoder"), "on_error": options.get("on_error")}, None)
    return structs.replace(client, name=f"{client.name}.encoder")


def _build_pair_embedder(declaration: Declaration, spec: PromptSpec, options: Mapping[str, Any]) -> TextEmbedder:
    """Validate a declaration with `max_candidates`, and return the function that embeds the texts of its pairs."""
    from neurodl.models.attributes.classify.encoder import InputEncoder

    inputs = spec.template.inputs
    is_yes_no = [column.type for column in spec.outputs] in ([], [Type.BOOL]) and not options.get("many")
    if not (is_yes_no and len(inputs) == 2 and all(column.type in TEXTS for column in inputs)):
        hint = "as in `type same(bound a: String, bound b: String)`"
        raise Rejected("`max_candidates` needs a yes/no predicate with exactly two bound columns, both texts", hint)
    encoder = InputEncoder(structs.replace(_build_encoder_client(declaration, options), is_auxiliary=True), inputs[:1])

    def embed_texts(call_site: CallSite, texts: Sequence[str]) -> np.ndarray | None:
        blocks = encoder.encode_examples(call_site, list(zip(texts)))
        return np.asarray(blocks[0]) if blocks else None

    return embed_texts


def _select_predictor_class(
    declaration: Declaration, spec: PromptSpec, options: Mapping[str, Any]
) -> Callable[..., PromptPredictor]:
    """Return the constructor of the predictor, which depends on whether choices or examples can vary by row."""
    limits: dict[str, Any] = {name: options.get(name) for name in ("nearest_examples", "max_choices")}
    fits_proxy = _CASCADE_OPTIONS.keys() & options.keys() and "proxy_model" not in options
    if "encoder" in options and not (any(limits.values()) or "max_candidates" in options or fits_proxy):
        raise Rejected(
            "`encoder` needs `nearest_examples`, `max_choices` or `max_candidates`, or a cascade without `proxy_model`"
        )
    if not (any(limits.values()) or isinstance(spec.choices, str)):
        return PromptPredictor
    from neurodl.models.attributes.classify.encoder import InputEncoder, check_input_columns
    from neurodl.models.attributes.classify.row_prompts import RowPromptPredictor

    if limits["nearest_examples"] and not spec.examples:
        raise Rejected("`nearest_examples` needs `examples`")
    if limits["max_choices"] and not (len(spec.outputs) == 1 and spec.choice_name and spec.base_task.kind == "fill"):
        raise Rejected(
            "`max_choices` needs exactly one free column, which has `choices` or an enum type, and no `many`"
        )
    if any(limits.values()):
        check_input_columns(spec.columns, has_examples=bool(spec.examples))
    encoder = InputEncoder(_build_encoder_client(declaration, options), spec.template.inputs)
    return partial(RowPromptPredictor, encoder=encoder, **limits)


def _build_spec(declaration: Declaration, header: Header, options: Mapping[str, Any]) -> PromptSpec:
    inputs, outputs = prompt_declarations.split_columns(declaration, header)
    header_text, prompt = prompt_declarations.inline_header(options.get("header", ""), options["prompt"], inputs)
    template = parse_template(prompt, inputs, outputs)
    for column in inputs:
        if column.name not in find_placeholders(prompt):
            raise Rejected(
                f"the prompt never uses the bound column `{column.name}`",
                f"put `{{{{{column.name}}}}}` where its value belongs",
            )
    fields = build_fields(outputs, template) or (VERDICT_FIELD,)
    choices, examples = options.get("choices", ()), options.get("examples", ())
    if "max_choices" in options and "choices" not in options and len(outputs) == 1:
        choices = [name for name, _ in outputs[0].members]
    choice_name = _find_choice_column(outputs, choices).name if choices or "choices" in options else None
    closed_flags = [field.is_closed or field.name == choice_name for field in fields]
    has_single_reply = not (options.get("many") or "samples" in options)
    score_mode = ScoreMode.OPTIONAL if options.get("decide") else ScoreMode.REQUIRED
    task = LanguageTask(
        format_version=FORMAT_VERSION,
        kind="many" if options.get("many") else "fill",
        fields=fields,
        header=header_text,
        has_trailing_inputs=template.has_trailing_inputs,
        optional=options.get("optional", False),
        score_mode=score_mode if has_single_reply and any(closed_flags) else ScoreMode.NONE,
        beam_count=options.get("top", 0) if has_single_reply and not all(closed_flags) else 0,
        **prompt_declarations.get_decoding_options(options),
    )
    return PromptSpec(template, header.columns, task, options.get("cot", False), choice_name, choices, examples)


def _find_choice_column(outputs: Sequence[Column], choices: Sequence[Any]) -> Column:
    if not choices:
        raise Rejected("`choices` is empty")
    candidates = [column for column in outputs if not build_field(column).is_closed] or outputs
    if len(candidates) != 1:
        hint = "to restrict several columns, give them enum types" if candidates else None
        raise Rejected("`choices` needs exactly one free column to fill", hint)
    return candidates[0]


def _check_option_conflicts(spec: PromptSpec, options: Mapping[str, Any]) -> None:
    enabled_options = {name for name, value in options.items() if value}
    for first, second in (("many", "top"), ("many", "samples"), ("many", "decide"), ("decide", "top")):
        if {first, second} <= enabled_options:
            raise Rejected(f"`{first}` and `{second}` cannot be used together")
    for name in ("many", "top"):
        if name in enabled_options and not spec.outputs:
            raise Rejected(f"`{name}` needs a free column")
    if options.get("decide") and "samples" not in options and spec.base_task.score_mode is ScoreMode.NONE:
        raise Rejected(
            "there is nothing to `decide`: an open column has only one answer",
            "add `choices` or `samples`, or remove `decide`",
        )
    if spec.base_task.beam_count and spec.base_task.temperature:
        raise Rejected("`top` uses beam search, so it takes no `temperature`")


def _build_chat_builtins(name: str, default_model: str | None) -> tuple[Predicate, Function]:
    """Return the predicate `name(prompt, reply)` and the function `$name(prompt)`."""
    columns = (Column("prompt", Type.STRING, True), Column(REPLY_FIELD.name, Type.STRING, False))
    task = LanguageTask(format_version=FORMAT_VERSION, kind="chat", fields=(REPLY_FIELD,))
    spec = PromptSpec(PromptTemplate(columns[:1], ((0,), ())), columns, task)

    def build_predicate(client_name: str) -> Predicate:
        client = ModelClient(name=client_name, default_model=default_model, global_model_types=(object,))
        predictor = prompt_declarations.build_prompt_predictor(client, [spec], {})
        return predictor.build_predicate(Header(client_name, columns), "A language model's reply to a prompt.")

    kernel, signature = partial(_compute_replies, build_predicate(f"${name}")), Signature((Type.STRING,), Type.STRING)
    return build_predicate(name), Function(f"${name}", (signature,), kernel, "A language model's reply.", cost=1.0)


def _compute_replies(predicate: Predicate, call_site: CallSite, prompts: np.ndarray) -> KernelResult:
    answers = predicate.kernel(call_site, prompts)
    # Only a dry run leaves a prompt unanswered.
    replies, answered_mask = np.zeros(len(prompts), dtype=np.int64), np.zeros(len(prompts), dtype=bool)
    replies[answers.rows], answered_mask[answers.rows] = answers.columns[0], True
    return replies, None if answered_mask.all() else answered_mask


GPT, GPT_FUNCTION = _build_chat_builtins("gpt", None)
GEMINI, GEMINI_FUNCTION = _build_chat_builtins("gemini", prompt_declarations.DEFAULT_GEMINI)
