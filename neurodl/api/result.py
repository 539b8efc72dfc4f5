"""`Result`: evaluates a job, converts provenance tags to probabilities, and writes the output files."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from neurodl.api.data import ordering
from neurodl.api.data.dependence import capture_lineage
from neurodl.api.data.relation import Relation
from neurodl.api.jobs import output_files
from neurodl.api.jobs.job import Job, find_query_name
from neurodl.api.jobs.report_context import ReportContext
from neurodl.api.jobs.settings import JobSettings, parse_keywords
from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table, concatenate_tables
from neurodl.errors import UsageError
from neurodl.foreign.function import RejectedRows
from neurodl.foreign.provenance import Provenance, TagReport
from neurodl.io.write import FORMATS, WriteOptions, write_outputs
from neurodl.io.write.output import INTERVAL_TAG_DTYPE, TagSpec
from neurodl.probability import create_provenance
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.suggestions import suggest_name

if TYPE_CHECKING:
    from neurodl.evaluator.incremental.stratum_cache import StratumCache
    from neurodl.explain import Explanation

# A probability that is below `min_probability` only by rounding error counts as reaching it.
_THRESHOLD_TOLERANCE = 1 - 1e-12


class UnknownRelationError(UsageError, KeyError):
    """A `KeyError`, as `Mapping` requires, but without `KeyError`'s quotes around its message."""

    __str__ = UsageError.__str__


class Result(Mapping[str, Relation]):
    """The queried relations, by name. A dry run has none."""

    def __init__(self, job: Job, relations: dict[str, Relation], execution: Execution) -> None:
        self.job = job
        self.stats = execution.stats
        self.warnings = job.warnings
        self._execution = execution
        self._relations = relations
        # Only the settings for writing the rows. The others may hold a model, which must not be pickled.
        self._settings = JobSettings(
            options=Options(dry_run=job.options.dry_run), format=job.settings.format, raw_csv=job.settings.raw_csv
        )

    @staticmethod
    def from_job(
        job: Job,
        execution: Execution | None = None,
        stratum_cache: StratumCache | None = None,
        provenance: Provenance | None = None,
    ) -> Result:
        """Evaluate `job`, and write the files that its options and its queries name."""
        from neurodl.evaluator import evaluate_plan

        execution = execution or Execution(job.options)
        files = output_files.prepare_outputs(job, execution)
        if job.options.cluster:
            from neurodl.cluster import check_cluster

            check_cluster(job.options.cluster)
        try:
            with execution:
                provenance = provenance or create_provenance(execution)
                loaders, on_output = job.create_loaders(execution), _create_assertion_checker(job, provenance)
                tables = evaluate_plan(job.plan, loaders, provenance, execution, stratum_cache, on_output)
                _warn_about_rejected_rows(execution)
                relations = {} if job.options.dry_run else create_relations(job, tables, provenance)
            for file in files if relations else ():
                if not execution.is_cancelled:
                    file.save(relations)
        finally:
            job.finish_stats(execution)
        return Result(job, relations, execution)

    def __getstate__(self) -> dict[str, object]:
        """A pickle contains the rows, but not the program or its inputs."""
        return {name: value for name, value in vars(self).items() if name not in ("job", "_execution")}

    def __getitem__(self, name: str) -> Relation:
        if (query_name := find_query_name(name, self._relations)) is None:
            is_dry_run = self._settings.options.dry_run
            hint = "a dry run has none" if is_dry_run else suggest_name(str(name), self._relations)
            raise UnknownRelationError(f"`{name}` is not among the queried relations; {hint}")
        return self._relations[query_name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._relations))

    def __len__(self) -> int:
        return len(self._relations)

    def why(self, fact: str) -> Explanation:
        """Explain `fact`, such as `route(1, 3)`: its most probable proofs, or where each of its rules fails."""
        from neurodl.api.jobs.explanation import explain_fact

        if not hasattr(self, "job"):
            raise UsageError("a copied or unpickled result has only its rows: run the program to ask `why`")
        return explain_fact(self.job, fact, self._execution.database.model_answers)

    def save(self, path: str | os.PathLike[str], *names: str) -> None:
        """Write the relations `names`, or all of them, to `path` in the format of its extension."""
        ((_, target),) = parse_keywords({"output": {None: path}})["output"]
        file = output_files.create_output_file(
            target, [self[name].name for name in names or self._relations], self._settings
        )
        if hasattr(self, "job"):
            output_files.check_conflicts(self.job, [file.path])
        file.save(self)

    def render(self, format: str | None = None) -> str:
        """Return the text that the command line prints with `--format format`. The default is `text`."""
        name = parse_keywords({"format": format or self._settings.format or "text"})["format"]
        if FORMATS[name].is_binary:
            raise UsageError(f"{name} is a binary format: write it with `save`")
        output_files.check_relation_count(name, list(self), "the output")
        stream = io.BytesIO()
        write_outputs(
            name, list(self._relations.values()), stream, WriteOptions(escape_formulas=not self._settings.raw_csv)
        )
        return stream.getvalue().decode()

    def __str__(self) -> str:
        return self.render("text").rstrip("\n")

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values())) or "<neurodl.Result with no relations>"

    def _repr_html_(self) -> str:
        return "".join(relation._repr_html_() for relation in self.values())


def _warn_about_rejected_rows(execution: Execution) -> None:
    for name, tables in execution.service(RejectedRows).items():
        rows = concatenate_tables(tables)
        row_count = len(group_rows(rows.columns, rows.size)[1])
        execution.progress.warn_once(f"rows that got no answer from a model, recorded in `{name}`: {row_count:,}")


def _create_assertion_checker(job: Job, provenance: Provenance) -> Callable[[str, Table], None] | None:
    """Return a callback that checks the assertions once it has all their relations, before the queries call models."""
    names = {name for assertion in job.program.assertions for name in assertion.relations}
    if names and job.options.sample:
        provenance.execution.progress.print_note("the assertions are not checked, as --sample omits rows")
    if not names or job.options.sample or job.options.dry_run:
        return None
    from neurodl.api.jobs.assertions import check_assertions

    relations: dict[str, Relation] = {}

    def add_output(name: str, table: Table) -> None:
        if name in names:
            schema, [table] = job.program.relations[name].columns, _resolve_tags([table], provenance, None)
            relations[name] = Relation(
                name, schema, table, provenance.execution.dictionary, _create_tag_spec(provenance)
            )
            if len(relations) == len(names):
                check_assertions(job.program.assertions, relations)

    return add_output


def create_relations(job: Job, tables: Mapping[str, Table], provenance: Provenance) -> dict[str, Relation]:
    """Return the relations in the order in which their queries are written."""
    queries, execution, relations = sorted(job.program.queries, key=attrgetter("position")), provenance.execution, {}
    tag_spec, context, execution_id = _create_tag_spec(provenance), ReportContext(job, execution), os.urandom(16)
    resolve_tags = partial(_resolve_tags, provenance=provenance, threshold=job.options.min_probability)
    unlimited_tables = iter(resolve_tags([tables[query.relation] for query in queries if query.limit is None]))
    for query in queries:
        schema = job.program.relations[query.relation].columns
        if query.limit is None:
            table = ordering.apply_order(query, next(unlimited_tables), schema, provenance)
        else:
            table = ordering.apply_limit(query, tables[query.relation], schema, provenance, resolve_tags)
        relation = Relation(query.name, schema, table, execution.dictionary, tag_spec, context, bool(query.order))
        relation.lineage = capture_lineage(tables[query.relation], provenance, execution_id)
        relations[query.name] = relation
    return relations


def _create_tag_spec(provenance: Provenance) -> TagSpec:
    if provenance.report_kind in (None, "probability"):
        return TagSpec(provenance.report_kind)
    return TagSpec(provenance.report_kind, provenance.report_tags(provenance.create_true_tags(1)).values.tolist()[0])


def _resolve_tags(tables: list[Table], provenance: Provenance, threshold: float | None) -> list[Table]:
    """Replace the tags of `tables` by their reported values, and drop impossible rows and those below the threshold."""
    tags = [table.tags for table in tables if table.tags is not None]
    if not tags or provenance.report_kind is None:
        return [structs.replace(table, tags=None) for table in tables]
    # One call for all tables, so that the solver shares common subproblems.
    report = provenance.report_tags(np.concatenate(tags))
    values, keep_mask = _pack_bounds(report), report.present
    if provenance.report_kind == "probability" and threshold:
        upper_bounds = np.where(np.isnan(values["value"]), values["upper"], values["value"])
        keep_mask = keep_mask & (upper_bounds >= threshold * _THRESHOLD_TOLERANCE)
    result_tables, start = [], 0
    for table in tables:
        if table.tags is not None:
            rows = slice(start, start := start + table.size)
            table = Table(table.columns, table.size, values[rows])
            if not keep_mask[rows].all():
                table = table.take_rows(np.flatnonzero(keep_mask[rows]))
        result_tables.append(table)
    return result_tables


def _pack_bounds(report: TagReport) -> np.ndarray:
    """Return probabilities as a structured array of (value, lower, upper), and other kinds of tag unchanged."""
    if report.values.dtype.kind != "f":
        return report.values
    values = np.empty(len(report.values), dtype=INTERVAL_TAG_DTYPE)
    values["value"] = report.values
    for field, bound in (("lower", report.lower), ("upper", report.upper)):
        values[field] = report.values if bound is None else np.where(np.isnan(bound), report.values, bound)
    return values
