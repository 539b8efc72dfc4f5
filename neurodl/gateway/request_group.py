"""`RequestGroup`: the distinct requests of one `Gateway.ask` call, and the answers collected for them so far."""

from shlex import quote
from typing import Any

import msgspec
from msgspec import Struct

from neurodl.errors import DataError, Error, ModelError
from neurodl.gateway.backend import Backend, Origin
from neurodl.gateway.faults import BadInput, RowFault
from neurodl.gateway.questions import AnswersByModel, GatewayResults, Questions, compute_digests
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.stats import ModelStats
from neurodl.values.escapes import escape_controls


class TaskMemo(Struct):
    """The outcomes of one task that the cache does not store, by input key."""

    # Empty unless the cache is disabled or read-only.
    answers: AnswersByModel = {}
    row_errors: dict[bytes, RowFault] = {}


class ModelMemo(Struct):
    """A value of `Database.model_answers`. Executions that share it never repeat each other's requests."""

    # By origin and task digest.
    tasks: dict[tuple[Origin | None, bytes], TaskMemo] = {}
    # An ordered set of the response models whose answers have been used, the earliest first.
    response_models: dict[str, None] = {}


class RequestGroup:
    """Identifies each input by its *key*, a hash of its content, so that equal inputs share one request."""

    def __init__(self, execution: Execution, backend: Backend, questions: Questions, stats: ModelStats) -> None:
        self.execution, self.backend, self.questions, self.stats = execution, backend, questions, stats
        self.location = f"{questions.span}: `{questions.predicate}`"
        # Looked up on the class, because the public list `FakeModel.calls` shadows the method on an instance.
        self.calls_per_input = type(backend).calls(backend, questions.task)
        self.answer_version = version = backend.get_answer_version(questions.task)
        self.precision = backend.get_precision(questions.task)
        versioned_task = (questions.task, version) if version else questions.task
        self.float32_task_digest, reduced_digest = compute_digests([versioned_task, (versioned_task, self.precision)])
        self.task_digest = self.float32_task_digest if self.precision == "float32" else reduced_digest
        self._keys = keys = compute_digests(questions.inputs)
        # Reversed, so that each key maps to its first row.
        self.row_by_key = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
        self.memo: ModelMemo = execution.database.model_answers.setdefault(backend.model_key, ModelMemo())
        # Set by the cache lookup. It stays None only if no request is sent.
        self.origin: Origin | None = None
        # JSON, by key.
        self.answers: dict[bytes, bytes] = {}

    @property
    def task_memo(self) -> TaskMemo:
        return self.memo.tasks.setdefault((self.origin, self.task_digest), TaskMemo())

    @property
    def scope_digest(self) -> bytes:
        """A hash of the model, origin and task. Together with a key, it identifies a request."""
        return compute_digests([(self.backend.name, self.origin, self.task_digest)])[0]

    @property
    def has_model_conflict(self) -> bool:
        """Whether the server has reported several response models, and the options forbid mixing them."""
        return len(self.memo.response_models) > 1 and not self.execution.options.allow_mixed_models

    def get_input(self, key: bytes) -> Any:
        return self.questions.inputs[self.row_by_key[key]]

    def add_answers(self, answers_by_model: AnswersByModel, source: str) -> None:
        """Record answers, and print them under `debug = true` with `source`, which is "cached" or "new"."""
        for response_model, answers in answers_by_model.items():
            self.answers.update(answers)
            # An empty name is unknown, and conflicts with no other.
            if response_model:
                self.memo.response_models.setdefault(response_model)
            if format_prompt := self.questions.debug:
                prefix = f"[{self.questions.predicate}]"
                for row, answer in sorted((self.row_by_key[key], answer) for key, answer in answers.items()):
                    message = f"{prefix} prompt: {format_prompt(row)}\n{prefix} reply ({source}): {answer.decode()}"
                    self.execution.progress.print_message(message)

    def get_missing_keys(self) -> list[bytes]:
        """Return the keys that have neither an answer nor a row error, in row order.

        Raise on a response model conflict, and on an earlier row error unless `questions.keep_going` is set.
        """
        self._check_model_conflict()
        if len(self.answers) == len(self.row_by_key):
            return []
        keys = sorted(self.row_by_key.keys() - self.answers.keys(), key=self.row_by_key.__getitem__)
        row_errors = self.task_memo.row_errors
        if not self.questions.keep_going and (failed_key := next(filter(row_errors.__contains__, keys), None)):
            raise self.create_row_error(failed_key, row_errors[failed_key])
        return [key for key in keys if key not in row_errors]

    def _check_model_conflict(self) -> None:
        if self.has_model_conflict:
            first_name, second_name, *_ = self.memo.response_models
            message = (
                f"{self.location} would mix answers of different models: the server for {self.backend.name} "
                f"reported the model {first_name!r} for some and {second_name!r} for others; "
                "accept both with `--allow-mixed-models`, or delete one model's answers with "
                f"`neurodl cache clear --model {quote(self.backend.name)} --response-model {quote(first_name)}`"
            )
            raise ModelError(escape_controls(message))

    def create_row_error(self, key: bytes, cause: ModelError) -> Error:
        """Return an error for the user that names the row of `key`."""
        row = self.questions.describe(self.row_by_key[key])
        if isinstance(cause, BadInput):
            return DataError(escape_controls(f"{self.location} cannot take {row}: {cause}", keep_layout=True))
        message = f"{self.location} got no answer from {self.backend.name} for {row}: {cause}"
        return ModelError(escape_controls(message, keep_layout=True))

    def build_results(self) -> GatewayResults:
        """Decode the answers, and scatter them to the rows of `questions.inputs`."""
        questions, keys, scope_digest = self.questions, self._keys, self.scope_digest
        answer_type = questions.answer_type
        array = b"[%b]" % b",".join([self.answers.get(key, b"null") for key in keys])
        try:
            answers = msgspec.json.decode(array, type=list[answer_type | None])  # type: ignore[valid-type]
            # A stray comma would give each later row its neighbour's answer.
            if len(answers) != len(keys):
                raise ValueError("it is not one JSON value")
            if questions.check:
                questions.check(answers)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ModelError(
                f"{questions.span}: an answer for `{questions.predicate}` has the wrong form ({error}); "
                "if the cache is corrupt, run with `--no-cache` or empty it with `neurodl cache clear`"
            ) from None
        errors = self.task_memo.row_errors
        failed_keys = (errors.keys() & self.row_by_key.keys()).difference(self.answers)
        failures = [(row, str(errors[key])) for row, key in enumerate(keys) if key in failed_keys] if errors else []
        return GatewayResults(answers, [scope_digest + key for key in keys], failures)
