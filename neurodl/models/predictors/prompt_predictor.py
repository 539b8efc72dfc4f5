"""The predictor of language models: renders a prompt for each row, calls the model, and converts replies to arrays.

An input can take several calls: earlier turns of a conversation, a reasoning step, and samples for a majority vote.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.errors import DataError, ModelError
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.gateway import Backend, GatewayResults
from neurodl.models import hub
from neurodl.models.predictors.client import DEFAULT_LANGUAGE_MODEL, PROVIDER_PREFIXES, ValueBackend, get_shared_backend
from neurodl.models.predictors.known_answers import Row, get_output_columns
from neurodl.models.predictors.predictor import Predictor
from neurodl.models.prompts import local_format, prompt_format
from neurodl.models.prompts.flat_answers import ProbabilityInterval, flatten_scored_tuples, get_bounds, split_tuples
from neurodl.models.prompts.language_task import (
    NO_VISION_MESSAGE,
    FewShotExample,
    LanguageTask,
    OutputField,
    PromptRequest,
    ScoreMode,
)
from neurodl.models.prompts.prompt_spec import PromptSpec
from neurodl.models.prompts.templates import format_column
from neurodl.values.text import format_constant
from neurodl.values.types import Type

# One entry per row. None marks a row that an earlier call left without an answer.
type _Requests = Sequence[PromptRequest | None]
# The `fields` and `examples` of one row's request.
type RowVariant = tuple[tuple[OutputField, ...], tuple[FewShotExample, ...]]


class PromptPredictor(Predictor, frozen=True, kw_only=True):
    """If the predicate has no free column, the outcomes have one column with the model's yes/no verdict."""

    spec: PromptSpec
    # The prompts that precede `spec` in the same conversation.
    earlier_specs: tuple[PromptSpec, ...] = ()
    adapter: str | None = None
    top: int | None = None
    samples: int | None = None
    # Whether to warn that the provenance `unit` treats all outcomes as true.
    warns_under_unit: bool = False

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        [request] = self.spec.template.render_requests([[constant] for constant in constants])
        return prompt_format.format_named_prompt(self.spec.base_task, request)

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        task = (
            self.spec.resolve_task(self.client.name, self.client.span or call_site.span, tables) or self.spec.base_task
        )
        values_by_name = {field.name: field.values for field in task.fields}
        return [tuple(values_by_name[str(column.name)] for column in get_output_columns(self.spec.columns))] * len(rows)

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        if (task := self.spec.resolve_task(self.client.name, self.client.span or call_site.span, tables)) is None:
            return self._build_answers(call_site, self.spec.base_task, GatewayResults([], [], []))
        return self.answer_task(call_site, task, inputs)

    def answer_task(
        self, call_site: CallSite, task: LanguageTask, inputs: Sequence[Any], variants: Sequence[RowVariant | None] = ()
    ) -> Answers:
        """Answer the rows of the bound columns `inputs`. If there are `variants`, a row with None causes no call."""
        execution = call_site.run
        if self.warns_under_unit and execution.options.provenance == "unit":
            execution.progress.warn_once(
                f"{self.client.span or call_site.span}: warning: the provenance `unit` ignores probabilities, so every "
                f"answer of `{self.client.name}` holds, however unlikely; add `decide = true` to keep only the most "
                "probable"
            )
        types = [column.type for column in self.spec.template.inputs]
        batch = _ConversationBatch(self, call_site, list(map(execution.dictionary.to_constants, inputs, types)))
        return self._build_answers(call_site, task, batch.run_turns(task, variants))

    def _build_answers(self, call_site: CallSite, task: LanguageTask, results: GatewayResults) -> Answers:
        flat_answers = [answer or () for answer in results.answers]
        has_probabilities = task.has_probabilities or bool(self.samples)
        width = len(task.fields) + has_probabilities
        cells = list(itertools.chain.from_iterable(flat_answers))
        counts = np.fromiter(map(len, flat_answers), np.int64, len(flat_answers)) // width
        rows = np.arange(len(flat_answers)).repeat(counts)
        columns = {
            field.name: call_site.run.dictionary.from_constants(cells[index::width], field.type)
            for index, field in enumerate(task.fields)
        }
        names = [str(column.name) for column in self.spec.outputs] or columns
        answers = Answers(rows, [columns[name] for name in names], failures=results.failures)
        if has_probabilities:
            answers.probabilities, answers.bounds = _split_bounds(cells[width - 1 :: width])
            answers.exclusive, answers.identities = True, results.keys or None
        return keep_top_outcomes(answers, self.top)


def keep_top_outcomes(answers: Answers, top: int | None) -> Answers:
    """Mask all but the first `top` outcomes of each input. They are not removed, so no event depends on `top`."""
    if top:
        answers.keep_mask = np.arange(len(answers.rows)) - answers.rows.searchsorted(answers.rows) < top
    return answers


def _split_bounds(cells: list[Any]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the probabilities or their estimates, and `Answers.bounds` if any cell is an interval."""
    try:
        return np.fromiter(cells, np.float64, len(cells)), None
    except ValueError, TypeError:
        table = np.array([ProbabilityInterval(*cell) if isinstance(cell, list) else get_bounds(cell) for cell in cells])
        return table[:, 0], table[:, 1:]


def _create_backend(call_site: CallSite, model: str, adapter: Path | None) -> Backend:
    if model.startswith(PROVIDER_PREFIXES):
        from neurodl.models.providers.chat import ChatBackend

        return ChatBackend(model, call_site.run)
    from neurodl.models.inference.language.backend import LocalLanguageBackend

    return LocalLanguageBackend(model, adapter, call_site.run)


class _ConversationBatch:
    """The model calls for one batch of rows, step by step. Each step is cached and counted separately."""

    def __init__(self, predictor: PromptPredictor, call_site: CallSite, columns: list[list[Any]]) -> None:
        self._predictor, self._call_site, self._columns = predictor, call_site, columns
        self._failures: dict[int, str] = {}
        self._adapter_revision: str | None = None
        model = predictor.client.select_model(call_site)
        self._backend = self._get_named_backend(model) if isinstance(model, str) else model

    def _get_named_backend(self, model: str) -> Backend:
        """Raise `ModelError` if the backend of `model` does not support the predicate's options or columns."""
        predictor, call_site, adapter = self._predictor, self._call_site, None
        task, span = predictor.spec.base_task, predictor.client.span or call_site.span
        if predictor.adapter:
            adapter = call_site.run.policy.find_input(predictor.adapter, Path(span.source.name).parent)
            if not (adapter / "adapter_config.json").is_file():
                raise DataError(f"{span}: {adapter} is not a PEFT directory: it has no adapter_config.json")
            self._adapter_revision = hub.get_revision(str(adapter))
        backend = get_shared_backend(call_site, (model, adapter), lambda: _create_backend(call_site, model, adapter))
        location = f"{span}: `{predictor.client.name}`"
        # For any other model, this check needs the downloaded configuration.
        if model == DEFAULT_LANGUAGE_MODEL and any(column.type is Type.TENSOR for column in predictor.spec.columns):
            raise ModelError(f"{location} calls {model}, but {NO_VISION_MESSAGE}")
        if backend.remote and task.beam_count:
            raise ModelError(
                f"{location}: `top` on an open column needs beam search, which the remote model {model} does not "
                "offer; add `samples = n` to rank the answers by frequency, or use a local model"
            )
        if backend.remote and (adapter or task.quantize):
            raise ModelError(f"{location}: `adapter` and `quantize` need a local model, but {model} is remote")
        return backend

    def run_turns(self, task: LanguageTask, variants: Sequence[RowVariant | None]) -> GatewayResults:
        spec = self._predictor.spec
        if isinstance(self._backend, ValueBackend):
            requests, uses_cot = self._render_value_requests(), False
        else:
            requests, uses_cot = self._run_earlier_turns(), spec.uses_cot
        if variants:
            requests = [
                request and variant and structs.replace(request, fields=variant[0], examples=variant[1])
                for request, variant in zip(requests, variants, strict=True)
            ]
        if samples := self._predictor.samples:
            results = self._collect_votes(task, requests, uses_cot, samples)
        else:
            results = self._run_turn(task, requests, uses_cot)
        results.failures = sorted(self._failures.items())
        return results

    def _render_value_requests(self) -> _Requests:
        """Attach the bound values to each request. Enum members, dates and durations are passed as text."""
        template = self._predictor.spec.template
        columns = [
            format_column(values, column) if column.members or column.type in (Type.DATETIME, Type.DURATION) else values
            for values, column in zip(self._columns, template.inputs, strict=True)
        ]
        requests = template.render_requests(self._columns)
        # The requests are new, and updating them in place is several times as fast as copying them.
        for request, values in zip(requests, zip(*columns, strict=True), strict=False):
            structs.force_setattr(request, "bound_values", values)
        return requests

    def _run_earlier_turns(self) -> _Requests:
        """Return the requests of the last turn, each with the prompts and replies of the earlier turns as history."""
        specs = [*self._predictor.earlier_specs, self._predictor.spec]
        requests: _Requests = specs[0].template.render_requests(self._columns)
        for spec, next_spec in itertools.pairwise(specs):
            answers = self._run_turn(spec.base_task, requests, spec.uses_cot).answers
            next_requests = next_spec.template.render_requests(self._columns)
            requests = [
                structs.replace(next_request, history=spec.extend_history(request, answer))
                if request and answer is not None
                else None
                for request, answer, next_request in zip(requests, answers, next_requests, strict=True)
            ]
        return requests

    def _collect_votes(self, task: LanguageTask, requests: _Requests, uses_cot: bool, samples: int) -> GatewayResults:
        """Sample each request `samples` times, and return the relative frequencies of the replies."""
        sample_requests = [
            request and structs.replace(request, sample_index=index) for request in requests for index in range(samples)
        ]
        results = self._run_turn(task, sample_requests, uses_cot, samples)
        answers, keys = [], []
        for start in range(0, len(sample_requests), samples):
            votes = results.answers[start : start + samples]
            vote_counts = Counter(values for vote in votes if vote for values in split_tuples(vote, len(task.fields)))
            frequencies = flatten_scored_tuples((values, count / samples) for values, count in vote_counts.items())
            answers.append(None if None in votes else frequencies)
            keys.append(b"".join(results.keys[start : start + samples]))
        return GatewayResults(answers, keys, [])

    def _run_turn(self, task: LanguageTask, requests: _Requests, uses_cot: bool, samples: int = 1) -> GatewayResults:
        """Answer `requests`, of which each row has `samples`. With `uses_cot`, a first call generates the reasoning."""
        seed = self._call_site.run.options.seed if task.seed is None and task.temperature else task.seed
        task = structs.replace(task, seed=seed, adapter=self._adapter_revision)
        # A local model always computes probabilities, so both modes share one cache key.
        if task.score_mode is ScoreMode.OPTIONAL and not self._backend.remote:
            task = structs.replace(task, score_mode=ScoreMode.REQUIRED)
        if uses_cot:
            prompts = [request and prompt_format.to_reasoning_request(task, request) for request in requests]
            reasonings = self._send_requests(task.to_reasoning_task(), prompts, samples).answers
            # The final answer is greedy, so samples with the same reasoning share one call.
            requests = [
                request and reasoning and structs.replace(request, reasoning=reasoning[0], sample_index=0)
                for request, reasoning in zip(requests, reasonings, strict=True)
            ]
            task = structs.replace(task, temperature=0.0, top_p=None, seed=None)
        return self._send_requests(task, requests, samples)

    def _send_requests(self, task: LanguageTask, requests: Sequence[Any], samples: int) -> GatewayResults:
        build_turns = prompt_format.build_server_turns if self._backend.remote else local_format.build_local_turns
        results = self._predictor.client.call_model(
            self._call_site,
            self._backend,
            task,
            requests,
            describe_input=lambda index: self._describe_row(index // samples),
            answer_type=tuple,
            validate_answers=task.validate_answers,
            format_prompt=lambda index: prompt_format.format_transcript(
                build_turns(*task.specialize_request(requests[index]))
            ),
        )
        for index, reason in results.failures:
            self._failures.setdefault(index // samples, reason)
        return results

    def _describe_row(self, row: int) -> str:
        columns = zip(self._columns, self._predictor.spec.template.inputs, strict=True)
        cells = [format_constant(values[row], column.type) for values, column in columns]
        return f"({', '.join(cell if len(cell) <= 120 else f'{cell[:120]}...' for cell in cells)})"
