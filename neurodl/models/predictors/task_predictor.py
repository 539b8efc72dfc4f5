"""The predictor of models with one fixed `ModelTask`, such as embedding a text or detecting objects."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.errors import DataError, UsageError
from neurodl.foreign.attribute import Header
from neurodl.foreign.function import Function, KernelResult, RejectedRows
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.gateway import Backend, GatewayResults
from neurodl.library.builtins.kernels.distinct import encode_results, scatter_results
from neurodl.models.inference.task import ModelTask
from neurodl.models.inference.task_backend import LocalTaskBackend
from neurodl.models.predictors.client import PROVIDER_PREFIXES, ValueBackend, describe_values, get_shared_backend
from neurodl.models.predictors.predictor import Predictor
from neurodl.runtime.reporting.stats import ModelStats
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

type Row = tuple[Any, ...]


class TaskPredictor(Predictor, frozen=True, kw_only=True):
    """Each outcome is an independent event."""

    task: ModelTask
    # Maps the call site and a row's bound values to the task's input, or to None for no call. May raise `DataError`.
    build_input: Callable[..., Any] = lambda call_site, *values: values[0] if len(values) == 1 else values
    # Maps the call site, a row's bound values and its answer to outcomes `(probability, is_kept, *free_values)`.
    # An outcome that is not kept still has an event, which a predicate with another threshold or limit shares.
    build_outcomes: Callable[[CallSite, Row, Any], Iterable[Row]] = lambda call_site, row, answer: [(1.0, True, answer)]
    # Any option that changes the probabilities without changing the model's answer.
    identity_suffix: Hashable = None

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        dictionary = call_site.run.dictionary
        rows = list(zip(*map(dictionary.to_constants, arguments, call_site.types), strict=True))
        results = self.answer_rows(call_site, rows)
        outcomes_by_row = [
            [] if answer is None else list(self.build_outcomes(call_site, row, answer))
            for row, answer in zip(rows, results.answers, strict=True)
        ]
        outcomes = [outcome for row_outcomes in outcomes_by_row for outcome in row_outcomes]
        columns = [
            dictionary.from_constants([outcome[index] for outcome in outcomes], type_)
            for index, type_ in enumerate(call_site.types[len(arguments) :], 2)
        ]
        return Answers(
            np.arange(len(rows)).repeat(list(map(len, outcomes_by_row))),
            columns,
            np.array([outcome[0] for outcome in outcomes], dtype=np.float64),
            identities=[(key, self.identity_suffix) for key in results.keys],
            keep_mask=np.array([outcome[1] for outcome in outcomes], dtype=bool),
            failures=results.failures,
        )

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        return f"{self._get_backend(call_site)[0].name} was given {describe_values(constants)}"

    def build_function(self, header: Header, to_tensor: Callable[[Any], Tensor]) -> Function:
        """Return a function of one parameter, whose result is `to_tensor` of the model's answer."""
        [parameter_type], on_error = (column.type for column in header.columns), self.client.on_error

        def compute_tensors(call_site: CallSite, values: np.ndarray) -> KernelResult:
            dictionary = call_site.run.dictionary
            group_ids, first_row_indices = group_rows([values], len(values))
            distinct_values = values[first_row_indices]
            results = self.answer_rows(call_site, list(zip(dictionary.to_constants(distinct_values, parameter_type))))
            if results.failures and on_error:
                rows, reasons = zip(*results.failures, strict=True)
                rejected_rows = Table([distinct_values[list(rows)], dictionary.intern_objects(reasons)], len(rows))
                call_site.run.service(RejectedRows).setdefault(on_error, []).append(rejected_rows)
            tensors = [None if answer is None else to_tensor(answer) for answer in results.answers]
            return scatter_results(encode_results(call_site, tensors), group_ids)

        signature = Signature((parameter_type,), Type.TENSOR)
        return Function(header.name, (signature,), compute_tensors, cost=self.cost, on_error=on_error)

    def create_backend(self, call_site: CallSite, model: str) -> tuple[Backend, ModelTask]:
        """Return the backend of the name `model`, and the task to send to it."""
        if model.startswith(PROVIDER_PREFIXES):
            raise UsageError(
                f"{call_site.span}: `{self.client.name}` runs its model in this process, but {model} is remote"
            )
        return LocalTaskBackend(os.path.expanduser(model), self.task, call_site.run), self.task

    def _get_backend(self, call_site: CallSite) -> tuple[Backend, ModelTask]:
        if not isinstance(model := self.client.select_model(call_site), str):
            return model, self.task
        return get_shared_backend(call_site, (model, self.task), lambda: self.create_backend(call_site, model))

    def answer_rows(self, call_site: CallSite, rows: Sequence[Row]) -> GatewayResults:
        client, (backend, task) = self.client, self._get_backend(call_site)
        inputs, input_errors = [], []
        for index, row in enumerate(rows):
            try:
                inputs.append(row if isinstance(backend, ValueBackend) else self.build_input(call_site, *row))
            except DataError as error:
                if not client.on_error:
                    raise DataError(f"{call_site.span}: `{client.name}`: {error}") from None
                inputs.append(None)
                input_errors.append((index, str(error)))
                call_site.run.stats.models.setdefault(client.name, ModelStats()).failures += 1
        results = client.call_model(
            call_site, backend, task, inputs, lambda index: describe_values(rows[index]), task.answer_type
        )
        results.failures[:0] = input_errors
        for row, answer in zip(rows, results.answers, strict=True) if client.debug else ():
            if answer is not None:
                client.print_answer(call_site, row, self.task.format_answer(answer))
        return results
