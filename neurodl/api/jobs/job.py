"""`Job`: a program checked against one call's options and inputs. It binds each input relation to a row source."""

import copy
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import combinations, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from neurodl.api.jobs.compilation import CachingCompiler, CheckedProgram
from neurodl.api.jobs.settings import create_settings, parse_keywords
from neurodl.diagnostics import CompileError
from neurodl.errors import DataError, UsageError
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.foreign.provenance import Provenance
from neurodl.foreign.rows import InputRows
from neurodl.io.read.snapshots import DatabaseSnapshots
from neurodl.io.write import get_extension
from neurodl.ir.dependencies import find_calibrated_inputs
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.probability import get_provenance_class
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import FLOATS, INTEGERS, Type

if TYPE_CHECKING:
    from neurodl.io.read.source import FileSource
    from neurodl.plan import Plan

type ExecutionFactory = Callable[[Options], Execution]
type _TypeHints = dict[str, tuple[Type | None, ...]]

# The options of `@file` that depend on the file's format. An `--input` of another format does not inherit them.
_FORMAT_SPECIFIC_OPTIONS = ("deliminator", "encoding", "comment", "footer", "sheet", "table", "format")


class InputSource(Protocol):
    """The rows of one input relation: a file, Python facts or a command-line argument."""

    def get_type_hints(self, relation: TypedRelation, execution: Execution) -> list[Type | None]: ...

    def read_rows(self, relation: TypedRelation, execution: Execution) -> InputRows: ...


class Job:
    """Creating a job validates the options and inputs and infers column types, but evaluates no rule.

    `keywords` are parsed options. `create_execution` provides the execution in which inputs are read for their types.
    """

    # Set to plan the job for a provenance that `options.provenance` cannot name.
    custom_provenance_class: type[Provenance] | None = None

    def __init__(
        self, compiler: CachingCompiler, keywords: dict[str, Any], facts: object, create_execution: ExecutionFactory
    ) -> None:
        if not isinstance(facts, Mapping):
            raise UsageError(f"`facts` must be a dict from relation names to rows, not {type(facts).__name__}")
        self._compiler, self.source, self.imports = compiler, compiler.source, compiler.imports
        self._apply_keywords(keywords)
        self._supplied = sorted(map(str, {*self.settings.input, *facts}))
        relations = self._check_with_hints({}).program.relations
        _check_relation_names("facts or an input", [*self.settings.input, *facts], relations)
        _check_relation_names("--sample", self.options.sample, relations)
        self._inputs = {
            name: self._create_file_source(relations[name], path) for name, path in self.settings.input.items()
        } | {name: self._create_source(relations[name], rows) for name, rows in facts.items()}
        self._type_hints = self._infer_types(relations, create_execution)
        self._check_program()
        for relation in self._checked.file_relations:
            if relation.name not in self._inputs:
                self._inputs[relation.name] = self._create_file_source(relation)
        if self._checked.argument_relations or self.settings.args:
            from neurodl.api.jobs.program_arguments import create_argument_sources

            self._inputs = create_argument_sources(self.settings.args, self._checked.argument_relations) | self._inputs

    def _apply_keywords(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        self.settings = create_settings(keywords, os.environ.get("NEURODL_MODEL"))
        self.options = self.settings.options

    def _check_program(self) -> None:
        self._checked = self._check_with_hints(self._type_hints)
        self.program, self.warnings = self._checked.program, self._checked.warnings
        self.error_sources = self._checked.error_sources
        for name in self.options.model:
            predicate_name = name and name.removesuffix(".encoder").removesuffix(".proxy")
            if name is not None and not {name, predicate_name, f"${name}"} & self._checked.expensive_names:
                hint = suggest_name(name, self._checked.expensive_names)
                raise UsageError(f"--model: no rule calls a model through `{name}`; {hint}")

    def with_options(self, **options: Any) -> Job:
        """Return a job with the same program and inputs, in which `options` override those of this one."""
        job = copy.copy(self)
        job._apply_keywords(parse_keywords(options, self._keywords))
        job._check_program()
        return job

    @property
    def plan(self) -> Plan:
        provenance_class = self.custom_provenance_class or get_provenance_class(self.options.provenance)
        return self._checked.get_plan(self.options, provenance_class)

    def get_file_inputs(self) -> dict[str, FileSource]:
        from neurodl.io.read.source import FileSource

        return {name: source for name, source in self._inputs.items() if isinstance(source, FileSource)}

    def create_loaders(self, execution: Execution) -> dict[str, Callable[[], InputRows]]:
        """Return, for each input relation, a function that reads its rows into `execution`.

        Every evaluation calls this with its final inputs, so it also reports the diagnostics that depend on them.
        """
        if self._checked.input_errors:
            raise CompileError(self._checked.input_errors)
        self._check_dependence()
        for aggregation in self.program.aggregations:
            if aggregation.aggregator.reads_predictions:
                log = execution.service(PredictionLog)
                log.is_enabled = True
                inputs = log.calibrated_inputs.setdefault(aggregation.span, {})
                inputs |= find_calibrated_inputs(self.program, aggregation.source)
        execution.progress.skip_warnings(self._compiler.reported_warnings)
        for warning in self.warnings:
            execution.progress.warn_once(str(warning))
        relations = self.program.relations
        execution.service(DatabaseSnapshots).get_planned_inputs = self._get_planned_file_inputs
        loaders: dict[str, Callable[[], InputRows]] = {
            name: partial(source.read_rows, relations[name], execution) for name, source in self._inputs.items()
        }
        return loaders | {name: partial(self._read_rejected_rows, name, execution) for name in self.error_sources}

    def finish_stats(self, execution: Execution) -> None:
        """Record the total time of `execution`, and print its statistics under `--stats`."""
        execution.stats.seconds = time.perf_counter() - execution.start_time
        if self.settings.stats:
            execution.progress.print_message(str(execution.stats))

    def _check_dependence(self) -> None:
        """Raise `DataError` if rows of earlier results are correlated, and this job would treat them as independent."""
        inputs = {
            name: value for name, source in self._inputs.items() if (value := getattr(source, "dependence", None))
        }
        if not inputs:
            return
        from neurodl.probability.provenances.semirings import SemiringProvenance

        # A semiring ignores dependence in any case.
        if issubclass(get_provenance_class(self.options.provenance), SemiringProvenance):
            return
        names = [f"`{name}`" for name, dependence in inputs.items() if not dependence.is_representable()]
        names += [f"`{a}` and `{b}`" for a, b in combinations(inputs, 2) if inputs[a].shares_variables(inputs[b])]
        if names:
            raise DataError(
                f"the facts passed for {names[0]} are uncertain rows of an earlier result that may depend on one "
                "another, other than as an exclusion group\n  hint: put the rules of both runs in one program, or "
                "pass `neurodl.Facts(relation)` to treat the rows as independent"
            )

    def _get_planned_file_inputs(self) -> dict[FileSource, TypedRelation]:
        names = {spec.input for stratum in self.plan.strata for spec in stratum.relations}
        sources = self.get_file_inputs().items()
        return {source: self.program.relations[name] for name, source in sources if name in names}

    def _read_rejected_rows(self, error_relation: str, execution: Execution) -> InputRows:
        """Return the rows (location, reason) of `error_relation`, which `on_error` collects from files."""
        sources, failures = self.get_file_inputs(), []
        for name in filter(sources.__contains__, self.error_sources[error_relation]):
            failures += sources[name].read_failures(self.program.relations[name], execution)
        columns = [execution.dictionary.intern_objects([failure[index] for failure in failures]) for index in range(2)]
        return InputRows(columns, len(failures), "the rejected rows")

    def _create_source(self, relation: TypedRelation, rows: Any) -> InputSource:
        if isinstance(rows, os.PathLike):
            return self._create_file_source(relation, os.fsdecode(rows))
        from neurodl.api.data.facts import FactSource

        return FactSource(rows, relation)

    def _create_file_source(self, relation: TypedRelation, path: str | None = None) -> InputSource:
        """Return a source for the `@file` of `relation`, or for the caller's `path` with that attribute's options."""
        from neurodl.io.read.source import FileSource
        from neurodl.io.read.table_files import is_table_file

        file, raw_csv = relation.file, self.settings.raw_csv
        if file is None:
            return FileSource(str(path), {}, raw_csv)
        if path is None:
            directory = Path(file.span.source.name).parent
            return FileSource(file.path, file.options, raw_csv, directory, AccessPolicy(self.options))
        options = file.options
        if get_extension(path) not in (get_extension(file.path), ""):
            dropped = (*_FORMAT_SPECIFIC_OPTIONS, "listing") if is_table_file(path) else _FORMAT_SPECIFIC_OPTIONS
            options = {name: value for name, value in options.items() if name not in dropped}
        return FileSource(path, options, raw_csv)

    def _infer_types(self, relations: Mapping[str, TypedRelation], create_execution: ExecutionFactory) -> _TypeHints:
        """Infer from the supplied rows the types of the columns that the program does not determine."""
        if not (names := [name for name in self._inputs if relations[name].untyped_columns]):
            return {}
        execution = create_execution(self.options)
        inferred = {name: self._inputs[name].get_type_hints(relations[name], execution) for name in names}
        # Integers also fit a float column, so first check which columns the other types make floats.
        hints = {name: tuple(None if hint in INTEGERS else hint for hint in inferred[name]) for name in names}
        if any(map(any, hints.values())):
            relations = self._check_with_hints(hints).program.relations
        return {name: tuple(map(_drop_integer_hint, inferred[name], relations[name].types)) for name in names}

    def _check_with_hints(self, hints: _TypeHints) -> CheckedProgram:
        return self._compiler.check_program(self.settings, tuple((name, hints.get(name)) for name in self._supplied))


def _drop_integer_hint(hint: Type | None, column_type: Type) -> Type | None:
    return None if hint in INTEGERS and column_type in FLOATS else hint


def _check_relation_names(origin: str, names: Iterable[str], relations: Collection[str]) -> None:
    for name in names:
        if name not in relations or is_generated(name):
            hint = suggest_name(str(name), filterfalse(is_generated, relations))
            raise UsageError(f"{origin} for `{name}`, which is not a relation of the program; {hint}")


def find_query_name(text: str, names: Collection[str]) -> str | None:
    """Return the query name in `names` that equals `text`, ignoring whitespace: `p(1,_)` matches `p(1, _)`."""
    if text in names:
        return text
    return {"".join(name.split()): name for name in names}.get("".join(str(text).split()))
