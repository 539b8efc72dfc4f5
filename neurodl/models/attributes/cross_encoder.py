"""`@cross_encoder`: scores the relevance of a passage to a query with a model that reads both together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.predicate import Predicate
from neurodl.models.attributes.declarations import (
    build_client,
    build_task_predicates,
    check_relation_header,
    parse_model_options,
)
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import ModelTask
from neurodl.values.types import Type

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


class RelevanceTask(ModelTask, frozen=True, tag="Relevance"):
    """An answer is the log-odds that the passage is relevant."""

    answer_type = float
    batch_size = 256
    cost = 0.02
    has_variable_precision = True

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.inference.checkpoints import TextModel, load_pretrained

        model = load_pretrained("AutoModelForSequenceClassification", directory, target, "score pairs of texts")
        if model.config.num_labels > 2:
            raise ValueError(f"expected 1 or 2 output labels, got {model.config.num_labels}")
        return TextModel(model, directory)

    def count_characters(self, model_input: tuple[str, str]) -> int:
        return sum(map(len, model_input))

    def run_model(self, model: Any, inputs: list[tuple[str, str]]) -> Sequence[Any]:
        def read_scores(output: Any, mask: Any) -> list[float]:
            logits = output.logits.float()
            return (logits if logits.shape[1] == 1 else logits.diff(dim=1))[:, 0].tolist()

        return model.run_batch(read_scores, *zip(*inputs, strict=True))


def cross_encoder(declaration: Declaration) -> list[Predicate]:
    options = parse_model_options(declaration)
    client = build_client(declaration, options, DEFAULT_MODEL)
    header = check_relation_header(declaration, {"query": Type.STRING, "passage": Type.STRING}, [("score", Type.F64)])
    return build_task_predicates(header, client, RelevanceTask(), options | {"decide": True})
