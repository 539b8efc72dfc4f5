"""`LanguageTask` and `PromptRequest`: the shared and the per-row part of a request to a language model.

The JSON of these structs is hashed into cache keys, so their serialized names, field order and defaults are fixed.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from neurodl.errors import DataError
from neurodl.gateway import BadInput
from neurodl.models.prompts.flat_answers import FlatAnswer, ProbabilityInterval
from neurodl.values.tensor import Tensor
from neurodl.values.types import FLOATS, TEXTS, Type

# Increase this when the prompt format or the decoding changes, to invalidate all cached answers.
FORMAT_VERSION = 1
NO_VISION_MESSAGE = (
    "the model cannot see images; choose a vision-language model, as in "
    "`--model HuggingFaceTB/SmolVLM-256M-Instruct`, `--model ollama:NAME` or `--model openai:NAME`"
)
# Models and servers would downscale a larger image themselves.
_MAX_IMAGE_SIDE = 2048
# The constants of all other types are integers.
_PYTHON_TYPES = {Type.BOOL: bool} | dict.fromkeys(TEXTS, str) | dict.fromkeys(FLOATS, float)


class ScoreMode(enum.Enum):
    """Whether the choices of closed fields get probabilities."""

    NONE = "none"
    # Under `decide`: a reply without logprobs is accepted.
    OPTIONAL = "wanted"
    REQUIRED = "needed"


class OutputField(Struct, frozen=True):
    """A free column. It is closed if it has choices: `labels` are their texts, and `values` their constants."""

    name: str
    type: Type
    labels: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()

    @property
    def is_closed(self) -> bool:
        return bool(self.labels)


REPLY_FIELD = OutputField("reply", Type.STRING)
# The only field of a predicate that has no free column.
VERDICT_FIELD = OutputField("answer", Type.BOOL, ("yes", "no"), (True, False))


class PromptRequest(Struct, frozen=True, omit_defaults=True, gc=False):
    """The prompt of one row, with the bound values inserted."""

    # The text before the sentence of the first field, that sentence up to the field, and the text after each field.
    segments: tuple[str, ...] = msgspec.field(name="parts")
    images: tuple[Tensor, ...] = ()
    # The earlier prompts of the conversation, each with its reply.
    history: tuple[tuple[str, str], ...] = ()
    # Under `cot`: the model's reply to the reasoning request.
    reasoning: str = ""
    sample_index: int = msgspec.field(default=0, name="draw")
    # Set only for a `ValueBackend`.
    bound_values: tuple[Any, ...] = msgspec.field(default=(), name="values")
    # The row's own choices and examples, which replace those of the task. See `LanguageTask.specialize_request`.
    fields: tuple[OutputField, ...] = ()
    examples: tuple[FewShotExample, ...] = ()

    def load_images(self) -> list[Any]:
        """Return the images as PIL images. Raise `BadInput` if one cannot be decoded."""
        from neurodl.images import as_image

        try:
            images = [as_image(tensor).pil(_MAX_IMAGE_SIDE) for tensor in self.images]
        except DataError as error:
            raise BadInput(str(error)) from None
        for image in images:
            image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
        return images


class FewShotExample(Struct, frozen=True):
    request: PromptRequest
    tuples: tuple[tuple[Any, ...], ...]


class LanguageTask(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The output fields, examples and decoding options that all requests of one predicate share."""

    format_version: int = msgspec.field(name="format")
    # "chat" yields free text, "fill" one value for each field, and "many" any number of tuples.
    kind: Literal["chat", "fill", "many"]
    # The fields that the prompt mentions come first, in the order of the prompt.
    fields: tuple[OutputField, ...] = msgspec.field(name="blanks")
    header: str = ""
    examples: tuple[FewShotExample, ...] = ()
    # Whether a bound column follows the first field, so that the text before that field omits an input.
    has_trailing_inputs: bool = msgspec.field(default=False, name="inputs_follow")
    optional: bool = False
    score_mode: ScoreMode = msgspec.field(default=ScoreMode.NONE, name="scores")
    # The number of answers that beam search returns for open fields, or 0 for no beam search.
    beam_count: int = msgspec.field(default=0, name="beams")
    temperature: float = 0.0
    top_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    frequency_penalty: float | None = None
    # A digest of the adapter's files.
    adapter: str | None = None
    quantize: int | None = None
    retries: int = 2
    retry_message: str = ""

    @property
    def has_probabilities(self) -> bool:
        return self.score_mode is not ScoreMode.NONE or self.beam_count > 0

    @property
    def candidate_count(self) -> int:
        """The number of values to keep for a field. "Unknown" yields no tuple, so it needs an extra candidate."""
        return self.beam_count + self.optional if self.beam_count else 1

    @property
    def is_single_choice(self) -> bool:
        return self.kind == "fill" and len(self.fields) == 1 and self.fields[0].is_closed

    def specialize_request(self, request: PromptRequest) -> tuple[LanguageTask, PromptRequest]:
        """Move the `fields` and `examples` of `request` into the task. A backend must do so before it answers."""
        if not (request.fields or request.examples):
            return self, request
        task = structs.replace(self, fields=request.fields or self.fields, examples=request.examples or self.examples)
        return task, structs.replace(request, fields=(), examples=())

    def to_reasoning_task(self) -> LanguageTask:
        """Return the task of the first call under `cot`: free text, with the same header and decoding options."""
        task = structs.replace(self, kind="chat", fields=(REPLY_FIELD,), examples=(), has_trailing_inputs=False)
        return structs.replace(task, optional=False, score_mode=ScoreMode.NONE, beam_count=0)

    def validate_answers(self, answers: Sequence[FlatAnswer | None]) -> None:
        """Check the length and cell types of cached `answers`. One extra cell would shift all later rows."""
        cell_types: list[Any] = [_PYTHON_TYPES.get(field.type, int) for field in self.fields]
        cell_types += [float | ProbabilityInterval] * self.has_probabilities
        nonempty_answers = list(filter(None, answers))
        if any(length % len(cell_types) for length in set(map(len, nonempty_answers))):
            raise ValueError(f"its length is not a multiple of {len(cell_types)}")
        cells = list(itertools.chain.from_iterable(nonempty_answers))
        for index, cell_type in enumerate(cell_types):
            msgspec.convert(cells[index :: len(cell_types)], list[cell_type])  # type: ignore[valid-type]
