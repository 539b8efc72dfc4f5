"""`FakeModel`: a model backend for tests, which answers from a dict or a function and records its calls."""

import datetime
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from numbers import Real
from pathlib import PurePath
from typing import Any, override

from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.gateway import Origin, Reply, RowFault
from neurodl.models.inference.task import ModelTask
from neurodl.models.predictors.client import ValueBackend
from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.flat_answers import FlatAnswer, flatten_scored_tuples, flatten_tuples
from neurodl.models.prompts.language_task import VERDICT_FIELD, LanguageTask, OutputField, PromptRequest
from neurodl.models.prompts.reply_parsing import parse_field_value
from neurodl.values.types import Type

__all__ = ["Call", "FakeModel"]

_MISSING: Any = object()


class Call(Struct, frozen=True):
    """One call that a `FakeModel` received."""

    # The values of the bound columns.
    inputs: tuple[Any, ...]
    # The rendered prompt, with each free column as `<column>`. It is empty unless the attribute uses a language model.
    prompt: str


class FakeModel(ValueBackend):
    """A replacement for any model. Pass it as `model=`, and inspect `calls` afterwards.

    `answers` is a dict or a function. A key of the dict is the bound value, a tuple of several bound values, the
    prompt, a phrase of the prompt, or an image's file name; `default` answers all other inputs. A function receives
    the bound values, or the prompt if its only parameter is named `prompt`.

    An answer is a value, a tuple with one value per free column, or a dict by column name. It may also be a dict from
    such answers to probabilities, a bool or a probability (with no free column), a list of answers (under `many`), or
    None for "unknown". A returned or raised exception fails the row, and a `ModelError` stops the run.

    For `@classify`, a fake that answers with lists of numbers replaces only the encoder.

    Answers are cached as for any model. Two fakes share cached answers only if they have the same `name`.
    """

    name = "fake"

    def __init__(
        self, answers: Mapping[Any, Any] | Callable[..., Any], *, default: Any = _MISSING, name: str | None = None
    ) -> None:
        if not (callable(answers) or isinstance(answers, Mapping)):
            raise TypeError(f"the answers of a FakeModel must be a dict or a function, not {answers!r}")
        self._answers = answers
        # A tuple, because `_MISSING` would lose its identity if the fake were pickled.
        self._defaults = () if default is _MISSING else (default,)
        self._revision = name or os.urandom(12).hex()
        self.calls: list[Call] = []  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"FakeModel(name={self._revision!r})"

    @override
    def origin(self) -> Origin:
        return Origin(revision=self._revision)

    def returns_vector(self, value: Any) -> bool:
        try:
            answer = _to_json_value(self._compute_answer(Call((value,), "")))
        except Exception:
            return False
        return isinstance(answer, list | tuple) and all(isinstance(cell, Real) for cell in answer)

    def estimate_tokens(self, task: Any, inputs: Sequence[Any]) -> int:
        return prompt_format.estimate_tokens(task, inputs) if isinstance(task, LanguageTask) else 0

    def answer(self, task: Any, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        [model_input] = inputs
        try:
            if isinstance(task, LanguageTask):
                return [Reply(self._answer_prompt(task, model_input))]
            if isinstance(task, ModelTask):
                return [Reply(task.convert_fake_answer(self._get_answer(Call(model_input, ""))))]
            return [Reply(self._score_labels(*model_input))]
        except RowFault as error:
            return [error]
        except ModelError:
            raise
        except Exception as error:
            return [RowFault(str(error) or type(error).__name__)]

    def _answer_prompt(self, task: LanguageTask, request: PromptRequest) -> FlatAnswer:
        has_own_choices = bool(request.fields)
        task, request = task.specialize_request(request)
        answer = self._get_answer(Call(request.bound_values, prompt_format.format_named_prompt(task, request)))
        if task.kind == "many":
            answers = answer if isinstance(answer, list | set) else [] if answer is None else [answer]
            return flatten_tuples(_to_tuple(item, task.fields) for item in answers)
        if has_own_choices and task.is_single_choice and isinstance(answer, Mapping):
            # Like a real model, the fake scores only the choices that the row is offered.
            offered = {*task.fields[0].labels, *task.fields[0].values, None}
            answer = {key: score for key, score in answer.items() if key in offered} or answer
        distribution = _to_distribution(answer, task.fields, task.optional)
        if task.has_probabilities:
            return flatten_scored_tuples(distribution.items())
        if task.temperature:
            # The van der Corput sequence 0, 1/2, 1/4, 3/4, ... gives accurate frequencies from few samples.
            quantile = int(f"{request.sample_index:016b}"[::-1], 2) / 2**16
            cumulative = zip(distribution, accumulate(distribution.values()), strict=True)
            selected = next((values for values, total in cumulative if total > quantile), (None,))
        else:
            selected = max(distribution, key=distribution.__getitem__)
        if task.kind == "chat":
            return [selected[0].strip()]
        return [] if None in selected else selected

    def _score_labels(self, image: Any, labels: tuple[str, ...]) -> list[float]:
        field = OutputField("label", Type.STRING, labels, labels)
        distribution = _to_distribution(self._get_answer(Call((image,), "")), (field,), optional=False)
        return [distribution.get((label,), 0.0) for label in labels]

    def _get_answer(self, call: Call) -> Any:
        self.calls.append(call)
        return self._compute_answer(call)

    def _compute_answer(self, call: Call) -> Any:
        answers = self._answers
        answer = self._look_up_answer(answers, call) if isinstance(answers, Mapping) else _call_function(answers, call)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _look_up_answer(self, answers: Mapping[Any, Any], call: Call) -> Any:
        # The key of an image is the image itself, or the path, name or stem of its file.
        for to_key in (lambda path: None, str, PurePath, lambda path: path.name, lambda path: path.stem):
            inputs = tuple(to_key(item.path) or item if getattr(item, "path", None) else item for item in call.inputs)
            for key in (inputs, inputs[0] if len(inputs) == 1 else inputs, call.prompt):
                if key in answers:
                    return answers[key]
        if phrases := [key for key in answers if isinstance(key, str) and _contains_phrase(call.prompt, key)]:
            return answers[max(phrases, key=len)]
        if not self._defaults:
            raise RowFault("the FakeModel has no answer for this input")
        return self._defaults[0]


def _contains_phrase(prompt: str, phrase: str) -> bool:
    return phrase in prompt and bool(re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", prompt))


def _call_function(function: Callable[..., Any], call: Call) -> Any:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return function(*call.inputs)
    try:
        signature.bind(*call.inputs)
    except TypeError:
        return function(call.prompt)
    # Only calls to language models have a prompt. For other calls, `prompt` is an ordinary parameter name.
    takes_prompt = call.prompt and list(signature.parameters) == ["prompt"]
    return function(call.prompt) if takes_prompt else function(*call.inputs)


def _to_distribution(answer: Any, fields: Sequence[OutputField], optional: bool) -> dict[tuple[Any, ...], float]:
    """Return the probability of each tuple of free values that `answer` specifies."""
    answer = _to_json_value(answer)
    if type(answer) in (int, float) and [field.type for field in fields] == [VERDICT_FIELD.type]:
        answer = {True: answer, False: 1 - answer}
    elif not isinstance(answer, Mapping) or set(answer) == {field.name for field in fields}:
        [inner] = answer.values() if isinstance(answer, Mapping) and len(fields) == 1 else [None]
        if isinstance(_to_json_value(inner), Mapping | float) and fields[0].is_closed:
            return _to_distribution(inner, fields, optional)
        return {(None,) if answer is None and optional else _to_tuple(answer, fields): 1.0}
    if min(answer.values()) < 0 or not sum(answer.values()) > 0:
        raise ValueError(f"{dict(answer)} are not probabilities")
    # As with a real model, closed columns are normalized, while open answers may sum to less than 1.
    total = sum(answer.values())
    total = total if all(field.is_closed for field in fields) else max(total, 1)
    return {
        (None,) if key is None and optional else _to_tuple(key, fields): probability / total
        for key, probability in answer.items()
    }


def _to_tuple(answer: Any, fields: Sequence[OutputField]) -> tuple[Any, ...]:
    if isinstance(answer, Mapping):
        answer = [answer[field.name] for field in fields]
    cells = answer if isinstance(answer, tuple | list) else [answer]
    if len(cells) != len(fields):
        raise ValueError(f"{answer!r} does not have one value for each of the {len(fields)} free columns")
    return tuple(parse_field_value(_to_json_value(cell), field) for cell, field in zip(cells, fields, strict=True))


def _to_json_value(cell: Any) -> Any:
    """Convert a Python or NumPy value to the form that it would have in a JSON reply."""
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    if isinstance(cell, datetime.timedelta):
        return f"{cell.total_seconds():f} seconds"
    return cell.tolist() if hasattr(cell, "dtype") else cell
