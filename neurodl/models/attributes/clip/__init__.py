"""`@clip` and `@plip`: zero-shot classification of an image with a CLIP model."""

from neurodl.foreign.attribute import Declaration, Header, Rejected
from neurodl.foreign.predicate import Predicate
from neurodl.models.attributes.clip.backend import DEFAULT_MODEL
from neurodl.models.attributes.clip.classifier import LABEL_PLACEHOLDER, ClipPredictor
from neurodl.models.attributes.clip.tasks import ClipImageTask
from neurodl.models.attributes.declarations import (
    build_client,
    build_model_predicate,
    check_relation_header,
    parse_model_options,
)
from neurodl.models.predictors.client import ValueBackend
from neurodl.runtime.option_table import BOOLEAN, NAME, PROBABILITY, STRING, OptionType, is_list
from neurodl.values.types import Type

_OPTIONS = {
    "labels": OptionType(
        lambda value: bool(value) and all(isinstance(label, str) for label in (value if is_list(value) else [value])),
        "a list of one or more strings, or the name of a relation",
    ),
    "prompt": STRING,
    "score_threshold": PROBABILITY,
    "unknown_class": STRING,
    "decide": BOOLEAN,
    "adapter": NAME,
}


def clip(declaration: Declaration, default_model: str = DEFAULT_MODEL) -> list[Predicate]:
    if len(declaration.arguments) + ("labels" in declaration.options) > 1:
        raise Rejected(f"`@{declaration.attribute}` takes one list of labels", 'write them as `["cat", "dog"]`')
    options = parse_model_options(declaration, _OPTIONS, "labels")
    labels, prompt = options.get("labels", ()), options.get("prompt", LABEL_PLACEHOLDER)
    if LABEL_PLACEHOLDER not in prompt:
        raise Rejected(
            f"`prompt` has no `{LABEL_PLACEHOLDER}`, so every label would get the same text",
            f'mark the position of the label, as in "a photo of a {LABEL_PLACEHOLDER}"',
        )
    header = _check_header(declaration, has_labels=bool(labels))
    # A fake for all predicates replaces any CLIP model, so the declared model is passed as the default.
    model = options.pop("model", default_model)
    classifier = ClipPredictor(
        client=build_client(declaration, options, model, (ValueBackend,)),
        cost=ClipImageTask.cost,
        input_relations=(labels,) if isinstance(labels, str) else (),
        labels=tuple(labels) if is_list(labels) else (),
        prompt=prompt,
        adapter=options.get("adapter"),
    )
    return [build_model_predicate(classifier, header, {"score_threshold": 0.0, "unknown_class": "?", **options})]


def plip(declaration: Declaration) -> list[Predicate]:
    """PLIP is CLIP fine-tuned on pathology images."""
    return clip(declaration, "vinid/plip")


def _check_header(declaration: Declaration, *, has_labels: bool) -> Header:
    attribute, inputs = declaration.attribute, {"img": Type.TENSOR}
    if has_labels:
        error = Rejected(f"`@{attribute}` with labels needs the columns `(bound Tensor, String)`")
    else:
        inputs["labels"] = Type.STRING
        error = Rejected(
            f"`@{attribute}` without labels needs the columns `(bound Tensor, bound String, String)`",
            f'give labels, as in `@{attribute}(["cat", "dog"])`, or pass them in the second column, joined by `;`',
        )
    return check_relation_header(declaration, inputs, [("label", Type.STRING)], error)
