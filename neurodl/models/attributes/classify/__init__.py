"""`@classify`: a small classifier over texts, images and numbers, fitted to examples or built from label names."""

from msgspec import structs

from neurodl.foreign.attribute import Declaration, Header, Rejected
from neurodl.foreign.predicate import Predicate
from neurodl.models.attributes.classify.encoder import InputEncoder, check_input_columns
from neurodl.models.attributes.classify.predictor import ClassifyPredictor
from neurodl.models.attributes.declarations import build_client, build_model_predicate, parse_model_options
from neurodl.models.attributes.prompt_declarations import ROWS
from neurodl.models.predictors.client import ValueBackend
from neurodl.runtime.option_table import BOOLEAN, integer_range
from neurodl.values.types import Type

_SECONDS_PER_INPUT = 0.01
_OPTIONS = {"examples": ROWS, "choices": ROWS, "top": integer_range(1, 1000), "decide": BOOLEAN, "optional": BOOLEAN}


def classify(declaration: Declaration) -> list[Predicate]:
    options = parse_model_options(declaration, _OPTIONS, "choices")
    header = _check_header(declaration)
    examples, choices = options.get("examples", ()), options.get("choices", ())
    if options.get("decide") and "top" in options:
        raise Rejected("`decide` and `top` cannot be used together")
    if all(column.bound for column in header.columns) and (choices or "top" in options):
        raise Rejected(f"`{'choices' if choices else 'top'}` needs a free column")
    if not (examples or choices or any(column.members for column in header.columns if not column.bound)):
        raise Rejected("`@classify` needs `examples` or `choices`", 'as in `@classify(examples = "labelled")`')
    check_input_columns(header.columns, has_examples=bool(examples))
    # A fake for all predicates replaces any model, so the declared model is passed as the default.
    model = options.pop("model", None)
    client = build_client(declaration, options, model, (ValueBackend,))
    predictor = ClassifyPredictor(
        client=client,
        cost=_SECONDS_PER_INPUT,
        input_relations=tuple(rows for rows in (choices, examples) if isinstance(rows, str)),
        columns=header.columns,
        encoder=InputEncoder(client, tuple(column for column in header.columns if column.bound)),
        choices=choices,
        examples=examples,
        top=options.get("top"),
        is_optional=options.get("optional", False),
    )
    if not predictor.input_relations:
        try:
            predictor.parse_labels(())
        except ValueError as error:
            raise Rejected(str(error)) from None
    return [build_model_predicate(predictor, header, options)]


def _check_header(declaration: Declaration) -> Header:
    """Return the header with a name for each column. If no column is marked, the last one is free."""
    header, *other_headers = declaration.headers
    has_marks = any(column.bound for column in header.columns)
    columns = tuple(
        structs.replace(
            column,
            name=column.name or str(index + 1),
            bound=bool(column.bound) if has_marks else column.bound is None and index < len(header.columns) - 1,
        )
        for index, column in enumerate(header.columns)
    )
    outputs = [column for column in columns if not column.bound]
    if other_headers or header.result is not None or len(outputs) > 1 or len(outputs) == len(columns):
        hint = "as in `type intent(bound text: String, free intent: String)`"
        raise Rejected("`@classify` goes on one relation with bound columns and at most one free column", hint)
    if outputs and outputs[0].type in (Type.TENSOR, Type.ENTITY):
        raise Rejected(f"the label `{outputs[0].name}` cannot be a {outputs[0].type}", "mark an input as `bound`")
    return Header(header.name, columns)
