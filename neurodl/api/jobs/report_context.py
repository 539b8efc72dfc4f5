"""The parts of an HTML report that need the program: its title, notes on the options, and the proofs of the rows."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.api.data.relation import reencode_columns
from neurodl.api.jobs.job import Job
from neurodl.columns.table import Table
from neurodl.errors import Error
from neurodl.io.write.output import OutputRelation
from neurodl.ir.literals import Atom
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution

# The proofs of one report may take this long, plus twice the time of the original execution.
_BASE_TIMEOUT_SECONDS = 10
_EXTRA_MEMORY_BYTES = 2 << 30
# The steps in all proofs of one row, and the characters of HTML in all proofs of one report.
_MAX_STEPS_PER_ROW = 500
_MAX_HTML_LENGTH = 10_000_000


class ReportContext:
    """Implements the `ReportSource` protocol of the HTML writer for the results of `job` in `execution`."""

    def __init__(self, job: Job, execution: Execution) -> None:
        self._job, self._execution = job, execution

    @property
    def title(self) -> str:
        name = self._job.source.name
        return self._job.settings.title or ("Results" if name.startswith("<") else PurePath(name).name)

    def iter_notes(self) -> Iterator[str]:
        """Yield a sentence for each option or piece of evidence that changes how the rows must be read."""
        options, evidence = self._job.options, self._job.program.evidence
        if options.provenance != "exact":
            yield f"Provenance: {options.provenance}."
        if evidence:
            yield f"Given that {' and '.join(item.text for item in evidence)}."
        if options.min_probability:
            yield f"Rows with a probability below {options.min_probability:g} are left out."
        for name, row_count in options.sample.items():
            yield f"A trial run on at most {row_count:,} rows of {name}."

    def find_total_column(self, name: str) -> int | None:
        """Return the index of the column of the query `name` that holds a count or a sum, if exactly one does."""
        program = self._job.program

        def find_totals(relation: str, visited: frozenset[str]) -> set[int]:
            for aggregation in program.aggregations:
                if aggregation.relation == relation:
                    is_total = aggregation.aggregator.is_additive and not aggregation.forced
                    return {aggregation.key_count} if is_total else set()
            rules = [rule for rule in program.rules if rule.relation == relation]
            if len(rules) != 1 or relation in visited or len(visited) > 3:
                return set()
            atoms = [literal for literal in rules[0].body if isinstance(literal, Atom) and not literal.negated]
            terms = [atom.args[index] for atom in atoms for index in find_totals(atom.relation, visited | {relation})]
            return {index for index, term in enumerate(rules[0].head) if term in terms}

        indices = find_totals(self._get_query_relation(name), frozenset())
        return indices.pop() if len(indices) == 1 else None

    def render_proofs(
        self,
        outputs: Sequence[OutputRelation],
        row_indices: Sequence[np.ndarray],
        render_thumbnail: Callable[[Any], str],
    ) -> list[tuple[list[str], str]]:
        """Return, for each output, the HTML of the proofs of its `row_indices` and a note on any that were omitted.

        The rules are evaluated again, under limits on time and memory, but no model is called.
        """
        from neurodl.api.jobs.explanation import replay_approximations
        from neurodl.explain.proofs.prover import prove_rows

        results, remaining_length = [], _MAX_HTML_LENGTH
        with self._create_proof_execution() as execution:
            loaders = {name: cache(loader) for name, loader in self._job.create_loaders(execution).items()}
            replay_once = cache(lambda: replay_approximations(self._job, execution))
            for output, indices in zip(outputs, row_indices, strict=True):
                columns = reencode_columns(output, output.table.take_rows(indices), execution.dictionary)
                table = Table(columns, len(indices))
                relation, reason = self._get_query_relation(output.name), "the page has reached its size limit"
                fragments: list[str] = []
                try:
                    if table.size and remaining_length > 0:
                        replay_once()
                        for proofs in prove_rows(self._job.program, relation, table, loaders, execution):
                            fragments.append(_render_row_proofs(proofs, render_thumbnail))
                            if (remaining_length := remaining_length - len(fragments[-1])) <= 0:
                                break
                except Error as error:
                    reason = str(error).rstrip(".")
                subject = f"Only the first {len(fragments):,} rows have" if fragments else "No row has"
                omission_note = f"{subject} a proof here: {reason}. `neurodl why` explains any row."
                results.append((fragments, omission_note if len(fragments) < table.size else ""))
        return results

    def _create_proof_execution(self) -> Execution:
        import psutil

        original, options = self._execution, self._job.options
        elapsed = original.stats.seconds or time.perf_counter() - original.start_time
        timeout = min(round(_BASE_TIMEOUT_SECONDS + 2 * elapsed), (options.timeout or math.inf) - elapsed)
        max_memory = options.max_memory or psutil.Process().memory_info().rss + _EXTRA_MEMORY_BYTES
        options = structs.replace(options, max_calls=0, quiet=True, timeout=timeout, max_memory=max_memory)
        return Execution(options, Database(model_answers=original.database.model_answers))

    def _get_query_relation(self, name: str) -> str:
        return next(query.relation for query in self._job.program.queries if query.name == name)


def _render_row_proofs(proofs: Sequence[Any], render_thumbnail: Callable[[Any], str]) -> str:
    from neurodl.explain.render.html import render_proofs_html

    if (step_count := sum(len(proof.steps) for proof in proofs)) > _MAX_STEPS_PER_ROW:
        return f"The proof has {step_count:,} steps, too many for this page. <code>neurodl why</code> prints it."
    return render_proofs_html(proofs, render_thumbnail)
