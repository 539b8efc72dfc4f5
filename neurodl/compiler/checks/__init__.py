"""The compiler's front end: checks source text, and returns a typed program of flat rules.

`loader` parses the program and its imports. `resolve` turns the syntax tree into the HIR and collects type constraints,
which `types` solves. `lower` turns the HIR into the IR, and `validate` checks the IR as a whole.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from neurodl.compiler.checks.loader import load_program, read_source, read_text
from neurodl.compiler.checks.lower.program import lower_program
from neurodl.compiler.checks.resolve.attributes import apply_attributes
from neurodl.compiler.checks.resolve.declarations import resolve_declarations
from neurodl.compiler.checks.resolve.final_types import finalize_types
from neurodl.compiler.checks.resolve.hir import HirProgram
from neurodl.compiler.checks.resolve.items import ItemResolver
from neurodl.compiler.checks.resolve.statements.imports import resolve_modules
from neurodl.compiler.checks.resolve.symbol_table import InputTypes, SymbolTable
from neurodl.compiler.checks.validate.lints import run_lints
from neurodl.compiler.checks.validate.stratification import check_evidence, check_stratification
from neurodl.compiler.checks.validate.totals import check_totals
from neurodl.compiler.syntax.tree import ItemNode
from neurodl.diagnostics import Diagnostic, DiagnosticReport
from neurodl.errors import Source
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.ir.dependencies import build_dependencies
from neurodl.ir.program import TypedProgram

__all__ = ["check_source", "read_source"]


def check_source(
    source: Source,
    *,
    extensions: Sequence[Function | Predicate] = (),
    queries: Sequence[str] = (),
    evidence: Sequence[str] = (),
    inputs: InputTypes | None = None,
    output_all: bool = False,
    read_import: Callable[[Path], str] = read_text,
    on_resolved: Callable[[Sequence[ItemNode], SymbolTable, HirProgram], None] | None = None,
) -> tuple[TypedProgram, list[Diagnostic]]:
    """Return the program and its warnings, or raise `CompileError` with all independent errors.

    The errors that a later input may resolve (`codes.INPUT_DEPENDENT`) are returned with the warnings. `queries`
    replace those of the source, and `evidence` adds to its evidence. The types in `inputs` apply only to columns that
    the program leaves untyped. `on_resolved` is called once the types are final, even if there are errors.
    """
    report = DiagnosticReport()
    loaded = load_program(source, queries, evidence, read_import, report)
    symbols = SymbolTable(report, inputs or {}, loaded.skipped_names)
    for extension in extensions:
        symbols.register_foreign(extension)
    resolve_modules(loaded.items, loaded.module_paths, symbols)
    resolve_declarations(loaded.items, symbols)
    hir_program = ItemResolver(symbols).resolve_items(loaded.items)
    apply_attributes(loaded.items, symbols)
    finalize_types(symbols)
    if on_resolved:
        on_resolved(loaded.items, symbols, hir_program)
    program = lower_program(hir_program, symbols, output_all, loaded.source_length)

    graph = build_dependencies(program)
    check_stratification(program, graph, report)
    check_evidence(program, graph, report)
    run_lints(program, graph, symbols, queried_only=bool(queries))
    if not report.has_errors:
        program = check_totals(program, report)
    return program, report.raise_if_errors()
