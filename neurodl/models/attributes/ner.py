"""`@ner`: named-entity recognition with a token classification model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes.declarations import (
    build_client,
    build_task_predicates,
    check_relation_header,
    parse_model_options,
)
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import ModelTask
from neurodl.runtime.option_table import BOOLEAN, PROBABILITY
from neurodl.values.types import Type

DEFAULT_MODEL = "dslim/bert-base-NER"
# The entity's text, its kind and its score.
type Mention = tuple[str, str, float]


class NerTask(ModelTask, frozen=True, tag="Mentions"):
    answer_type = list[Mention]
    batch_size = 16
    cost = 0.05

    def load_model(self, directory: Path, target: Target) -> Any:
        from transformers import TokenClassificationPipeline

        from neurodl.models.inference.checkpoints import TextModel, load_pretrained

        model = load_pretrained("AutoModelForTokenClassification", directory, target, "find names")
        text_model = TextModel(model, directory)
        text_model.tokenizer.model_max_length = text_model.token_limit
        # A long text is processed in windows that overlap by `stride` tokens.
        return TokenClassificationPipeline(
            model=model,
            tokenizer=text_model.tokenizer,
            device=model.device,
            aggregation_strategy="first",
            stride=text_model.token_limit // 4,
        )

    def count_characters(self, model_input: str) -> int:
        return len(model_input)

    def run_model(self, model: Any, inputs: list[str]) -> Sequence[Any]:
        return [
            [
                (text[entity["start"] : entity["end"]].strip(), entity["entity_group"], float(entity["score"]))
                for entity in entities
            ]
            for text, entities in zip(inputs, model(inputs, batch_size=self.batch_size), strict=True)
        ]

    def convert_fake_answer(self, answer: Any) -> list[Any]:
        return [(*mention, 1.0)[:3] for mention in answer]


def ner(declaration: Declaration) -> list[Predicate]:
    options = parse_model_options(declaration, {"score_threshold": PROBABILITY, "decide": BOOLEAN})
    header = check_relation_header(declaration, {"text": Type.STRING}, [("entity", Type.STRING), ("kind", Type.STRING)])

    def build_outcomes(call_site: CallSite, row: tuple[Any, ...], mentions: list[Mention]) -> list[tuple[Any, ...]]:
        # Repeated mentions are not independent evidence, so an entity gets the score of its best mention.
        best_scores = {(name, kind): score for name, kind, score in sorted(mentions)}
        return [(score, score >= options.get("score_threshold", 0), *entity) for entity, score in best_scores.items()]

    client = build_client(declaration, options, DEFAULT_MODEL)
    return build_task_predicates(header, client, NerTask(), options, build_outcomes=build_outcomes)
