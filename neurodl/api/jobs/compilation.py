"""Memoized compilation: a source is checked once for each set of queries and inputs, and planned once per plan key."""

import threading
from collections.abc import Hashable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from neurodl.api.jobs.settings import JobSettings
from neurodl.compiler.checks import check_source
from neurodl.compiler.checks.loader import read_text
from neurodl.diagnostics import Diagnostic
from neurodl.errors import Source
from neurodl.foreign.provenance import Provenance
from neurodl.ir.dependencies import iter_rule_operations
from neurodl.ir.literals import PredicateCall
from neurodl.ir.program import Query, TypedProgram
from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy
from neurodl.values.types import Type

if TYPE_CHECKING:
    from neurodl.plan import Plan

# The relations that the caller supplies, each with the column types inferred from its rows, or None if not inferred.
type InputTypeHints = tuple[tuple[str, tuple[Type | None, ...] | None], ...]

# The cache is bounded, because a service may put a different constant into each query.
_MAX_CACHED_PROGRAMS = 128


class CheckedProgram:
    """A type-checked program with its diagnostics, and a cache of its plans."""

    def __init__(self, program: TypedProgram, diagnostics: list[Diagnostic], inputs: InputTypeHints) -> None:
        self.program = program
        self.warnings = tuple(item for item in diagnostics if item.severity == "warning")
        # These stop a run with exactly these `inputs`, but another run may supply the missing relations.
        self.input_errors = tuple(item for item in diagnostics if item.severity == "error")
        self.file_relations = [relation for relation in program.relations.values() if relation.file]
        self.argument_relations = [relation for relation in program.relations.values() if relation.argument]
        # For each `on_error` relation of a `@file`: the relations whose rejected rows it collects.
        self.error_sources: dict[str, list[str]] = {}
        for relation in self.file_relations:
            if relation.file and "on_error" in relation.file.options:
                self.error_sources.setdefault(relation.file.options["on_error"], []).append(relation.name)
        declared_inputs = (relation.name for relation in self.file_relations + self.argument_relations)
        self._input_names = frozenset([*dict(inputs), *declared_inputs, *self.error_sources])
        self._plans: dict[Hashable, Plan] = {}

    def get_plan(self, options: Options, provenance_class: type[Provenance]) -> Plan:
        from neurodl.compiler.planner import get_plan_key, plan_program

        if (key := get_plan_key(options, provenance=provenance_class)) not in self._plans:
            relations = (name for assertion in self.program.assertions for name in assertion.relations)
            checks = tuple(Query(name, name, self.program.relations[name].span) for name in relations)
            program = structs.replace(self.program, queries=checks + self.program.queries)
            self._plans[key] = plan_program(program, self._input_names, options, provenance=provenance_class)
        return self._plans[key]

    @cached_property
    def expensive_names(self) -> frozenset[str]:
        """The names of the called predicates and functions that have a cost, and so may use a model."""
        callees: list[Any] = [node.comparator for node in self.program.aggregations if node.comparator]
        for rule in self.program.rules:
            callees += (literal.predicate for literal in rule.body if isinstance(literal, PredicateCall))
            callees += (operation.function for operation in iter_rule_operations(rule))
        return frozenset(callee.name for callee in callees if callee.cost)


class CachingCompiler:
    """Checks one `source` under any settings, with an LRU cache of the results. It is thread-safe."""

    def __init__(self, source: Source, extensions: tuple[Any, ...], imports: dict[str, str]) -> None:
        self.source = source
        self.extensions = extensions
        # The text of each imported file as first read, so that a later edit does not change the program.
        self.imports = imports
        # The text of the warnings that the user has seen, which no run issues again.
        self.reported_warnings: frozenset[str] = frozenset()
        self._definitions = []
        if extensions:
            from neurodl.library.extensions import resolve_extensions

            self._definitions = resolve_extensions(extensions)
        self._lock = threading.Lock()
        self._cached_check = lru_cache(_MAX_CACHED_PROGRAMS)(self._check_uncached)

    def check_program(self, settings: JobSettings, inputs: InputTypeHints) -> CheckedProgram:
        selection = {"queries": settings.query, "evidence": settings.evidence, "output_all": settings.output_all}
        return self._cached_check(inputs, settings.options.no_files, **selection)

    def _check_uncached(self, inputs: InputTypeHints, no_files: bool, **selection: Any) -> CheckedProgram:
        read_import = partial(self._read_import, AccessPolicy(Options(no_files=no_files)))
        with self._lock:
            program, diagnostics = check_source(
                self.source, extensions=self._definitions, inputs=dict(inputs), read_import=read_import, **selection
            )
        return CheckedProgram(program, diagnostics, inputs)

    def _read_import(self, policy: AccessPolicy, path: Path) -> str:
        policy.check_readable(path)
        if str(path) not in self.imports:
            self.imports[str(path)] = read_text(path)
        return self.imports[str(path)]
