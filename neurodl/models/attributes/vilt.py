"""`@vilt`: visual question answering with ViLT, which scores a fixed vocabulary of short answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.predicate import Predicate
from neurodl.images import as_image
from neurodl.models import hub
from neurodl.models.attributes.declarations import (
    build_client,
    build_task_predicates,
    check_relation_header,
    parse_model_options,
)
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import MAX_DECODED_SIDE, ModelTask
from neurodl.runtime.option_table import BOOLEAN, NAME, PROBABILITY, integer_range
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

DEFAULT_MODEL = "dandelin/vilt-b32-finetuned-vqa"
# With a larger aspect ratio, the model's preprocessing would reduce the shorter side to 0 pixels.
_MAX_ASPECT_RATIO = 16


class VisualQuestionTask(ModelTask, frozen=True, tag="VisualQuestion"):
    """An answer is a list of the `top` best `(score, text)` pairs, in order of descending score."""

    top: int

    answer_type = list[tuple[float, str]]
    cost = 0.3

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.inference.checkpoints import load_pretrained, load_processor

        model = load_pretrained("ViltForQuestionAnswering", directory, target, "answer questions")
        return model, load_processor(directory)

    def decode_input(self, model_input: tuple[Tensor, str]) -> Any:
        image = as_image(model_input[0]).pil(MAX_DECODED_SIDE)
        min_side = max(image.size) // _MAX_ASPECT_RATIO
        return image.resize((max(image.width, min_side), max(image.height, min_side))), model_input[1]

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[Any]:
        from neurodl.models.inference.checkpoints import check_token_count

        (network, processor), [(image, question)] = model, inputs
        batch = processor(images=image, text=question, truncation=False, return_tensors="pt")
        check_token_count(batch["input_ids"].shape[1], network.config.max_position_embeddings, "the question")
        # ViLT shuffles the image's patches with torch's global generator.
        with hub.preserve_random_state():
            scores = network(**batch.to(network.device)).logits[0].sigmoid().tolist()
        return [self.convert_fake_answer({network.config.id2label[label]: score for label, score in enumerate(scores)})]

    def convert_fake_answer(self, answer: Mapping[str, float] | str) -> list[tuple[float, str]]:
        scores = {answer: 1.0} if isinstance(answer, str) else answer
        return [(scores[text], text) for text in sorted(scores, key=lambda text: -scores[text])[: self.top]]


def vilt(declaration: Declaration) -> list[Predicate]:
    table = {"question": NAME, "top": integer_range(1, 1000), "score_threshold": PROBABILITY, "decide": BOOLEAN}
    options = {"top": 5, "score_threshold": 0.1, "decide": False, **parse_model_options(declaration, table, "question")}
    fixed_question, threshold = options.get("question"), options["score_threshold"]
    inputs = {"img": Type.TENSOR} | ({} if fixed_question else {"question": Type.STRING})
    return build_task_predicates(
        check_relation_header(declaration, inputs, [("answer", Type.STRING)]),
        build_client(declaration, options, DEFAULT_MODEL),
        VisualQuestionTask(1 if options["decide"] else options["top"]),
        options,
        build_input=lambda call_site, image, question=fixed_question: (image, question),
        build_outcomes=lambda call_site, row, answers: [(score, score >= threshold, text) for score, text in answers],
    )
