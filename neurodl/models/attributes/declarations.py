"""Validates the options and columns of a model attribute's declaration, and builds its `ModelClient` and predictor."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from neurodl.foreign.attribute import Column, Declaration, Header, Rejected
from neurodl.foreign.predicate import Predicate
from neurodl.models.inference.task import ModelTask
from neurodl.models.predictors.calibration import CalibrationPredictor
from neurodl.models.predictors.candidates import CandidatePredictor, TextEmbedder
from neurodl.models.predictors.client import ModelClient
from neurodl.models.predictors.overrides import OverridePredictor
from neurodl.models.predictors.predictor import DecisionPredictor, Predictor, UnknownClassPredictor, VerdictPredictor
from neurodl.models.predictors.task_predictor import TaskPredictor
from neurodl.runtime.option_table import BOOLEAN, NAME, OptionTable, OptionType, integer_range, is_name, parse_options
from neurodl.values.types import Type

SEED = integer_range(0, 2**62)
RELATION = OptionType(lambda value: is_name(value) and value.replace(".", "_").isidentifier(), "the name of a relation")
# The options of every model attribute.
MODEL_OPTIONS = {
    "model": NAME,
    "on_error": RELATION,
    "debug": BOOLEAN,
    "overrides": RELATION,
    "calibration_data": RELATION,
}


def parse_model_options(
    declaration: Declaration, table: OptionTable = MODEL_OPTIONS, positional: str = ""
) -> dict[str, Any]:
    """Parse the options in `MODEL_OPTIONS` and `table`. The option `positional` may be written without its name."""
    options, attribute = dict(declaration.options), f"`@{declaration.attribute}`"
    if declaration.arguments:
        if not positional or len(declaration.arguments) > 1 or positional in options:
            exception = f" other than `{positional}`" if positional else ""
            raise Rejected(f"the options of {attribute}{exception} need their names", 'as in `model = "NAME"`')
        options[positional] = declaration.arguments[0]
    return parse_options(options, {**MODEL_OPTIONS, **table}, attribute, Rejected, {"checkpoint": "model"})


def check_relation_header(
    declaration: Declaration,
    inputs: Mapping[str, Type],
    outputs: Sequence[tuple[str, Type]],
    error: Rejected | None = None,
) -> Header:
    """Return the header of the one declared relation, with `inputs` marked as bound and `outputs` as free.

    Only the types must match: the program may use other column names, and may omit `bound` and `free`.
    """
    header, *other_headers = declaration.headers
    expected = [Column(*column, True) for column in inputs.items()] + [Column(*column, False) for column in outputs]
    is_match = len(header.columns) == len(expected) and all(
        column.type is expected_column.type and column.bound in (expected_column.bound, None)
        for column, expected_column in zip(header.columns, expected, strict=True)
    )
    if other_headers or header.result is not None or not is_match:
        columns = ", ".join(f"{'bound ' if column.bound else ''}{column.name}: {column.type}" for column in expected)
        raise error or Rejected(f"`@{declaration.attribute}` goes on one relation with the columns `({columns})`")
    return structs.replace(header, columns=tuple(expected))


def check_function_header(declaration: Declaration, *parameter_types: Type) -> Header:
    """Return the header of the declared function, which must map one of `parameter_types` to a tensor."""
    header = declaration.headers[0]
    if header.result is not Type.TENSOR or len(header.columns) != 1 or header.columns[0].type not in parameter_types:
        signatures = " or ".join(f"`type $f({type_}) -> Tensor`" for type_ in parameter_types)
        raise Rejected(f"`@{declaration.attribute}` goes on {signatures}")
    for name in {"overrides", "calibration_data"} & declaration.options.keys():
        raise Rejected(f"`{name}` applies to the rows of a relation, but `{header.name}` is a function")
    return header


def build_client(
    declaration: Declaration, options: Mapping[str, Any], default_model: str | None, global_types: tuple[type, ...] = ()
) -> ModelClient:
    return ModelClient(
        name=declaration.headers[0].name,
        declared_model=options.get("model"),
        default_model=default_model,
        global_model_types=global_types,
        directory=Path(declaration.span.source.name).parent,
        on_error=options.get("on_error"),
        debug=options.get("debug", False),
    )


def build_task_predicates(
    header: Header, client: ModelClient, task: ModelTask, options: Mapping[str, Any], **fields: Any
) -> list[Predicate]:
    """Return the predicate of a `TaskPredictor` that has `fields`, in the list that an attribute returns."""
    is_multivalued = "build_outcomes" in fields
    predictor = TaskPredictor(client=client, cost=task.cost, task=task, is_multivalued=is_multivalued, **fields)
    return [build_model_predicate(predictor, header, options)]


def build_model_predicate(
    predictor: Predictor,
    header: Header,
    options: Mapping[str, Any],
    doc: str = "",
    embed_texts: TextEmbedder | None = None,
    wrap_cascade: Callable[[Predictor], Predictor] | None = None,
) -> Predicate:
    """Apply the wrappers that `options` select, innermost first, and return the predicate of any model attribute.

    If `header` has no free column, the outcomes of `predictor` must have one `bool` column, the verdict.
    The option `max_candidates` needs `embed_texts`.
    """
    has_verdict = all(column.bound for column in header.columns)
    if relation := options.get("calibration_data"):
        if predictor.is_multivalued or not (predictor.is_uncertain or options.get("decide")):
            hint = "give the free column `choices`, or the type `bool` or an enum"
            raise Rejected(
                f"`calibration_data` needs a closed column with one correct value, but `{header.name}` has none", hint
            )
        relations = (*predictor.input_relations, relation)
        predictor = CalibrationPredictor.wrap_predictor(
            predictor,
            input_relations=relations,
            columns=header.columns,
            top=options.get("top"),
            is_calibrated=True,
            is_truncated=any(map(options.get, ("top", "optional", "score_threshold"))),
        )
    if options.get("decide"):
        # With no free column, the tuple holds only if "yes" is strictly more probable than "no".
        predictor = DecisionPredictor.wrap_predictor(predictor, is_uncertain=False, drops_ties=has_verdict)
    if "unknown_class" in options:
        predictor = UnknownClassPredictor.wrap_predictor(
            predictor, min_probability=options["score_threshold"], unknown_class=options["unknown_class"]
        )
    if wrap_cascade:
        predictor = wrap_cascade(predictor)
    if relation := options.get("overrides"):
        relations = (*predictor.input_relations, relation)
        predictor = OverridePredictor.wrap_predictor(predictor, input_relations=relations, columns=header.columns)
    if embed_texts and (count := options.get("max_candidates")):
        predictor = CandidatePredictor.wrap_predictor(
            predictor,
            needs_all_inputs=True,
            max_candidates=count,
            embed_texts=embed_texts,
            has_free_verdict=not has_verdict,
        )
    return (VerdictPredictor.wrap_predictor(predictor) if has_verdict else predictor).build_predicate(header, doc)
