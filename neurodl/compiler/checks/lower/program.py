"""Assembles the `TypedProgram` from the HIR and the symbol table: its relations, facts, rules and queries."""

from msgspec.structs import replace

from neurodl.compiler.checks.lower.rules import RuleLowerer
from neurodl.compiler.checks.resolve.hir import HirFacts, HirProgram
from neurodl.compiler.checks.resolve.symbol_table import RelationEntry, SymbolTable
from neurodl.compiler.checks.types.literals import convert_literal
from neurodl.diagnostics import codes, limits
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_fill_value
from neurodl.ir.program import FactSet, Query, TypedProgram, TypedRelation


def lower_program(hir_program: HirProgram, symbols: SymbolTable, output_all: bool, source_length: int) -> TypedProgram:
    relations = {name: _lower_relation(relation, symbols) for name, relation in symbols.relations.items()}
    for name, (source_name, span) in hir_program.generated_relations.items():
        relations[name] = TypedRelation(name, relations[source_name].columns if source_name else (), span)
    lowerer = RuleLowerer(symbols, relations, limits.MAX_DNF_LITERALS + source_length)
    for rule in hir_program.rules:
        lowerer.lower_rule(rule)
    return TypedProgram(
        relations,
        tuple(_lower_facts(facts, relations[facts.relation], symbols) for facts in hir_program.facts),
        tuple(lowerer.rules),
        tuple(lowerer.aggregations),
        _collect_queries(hir_program.queries, symbols, output_all),
        tuple(hir_program.evidence),
        symbols.goal,
        entities={name: list(rows.values()) for name, rows in symbols.entities.items()},
        variants={name: entry.variant.types for name, entry in symbols.variants.items()},
        assertions=tuple(hir_program.assertions),
        predicates=symbols.predicates,
    )


def _lower_relation(entry: RelationEntry, symbols: SymbolTable) -> TypedRelation:
    columns = []
    declared_names = {column.name for column in entry.declared or ()}
    for index, type_var in enumerate(entry.columns):
        declared = entry.declared[index] if entry.declared else Column(None, type_var.type)
        head_name = None if entry.column_names.get(index) in declared_names else entry.column_names.get(index)
        members = declared.members or symbols.enums.get(type_var.find_root().enum or "", ())
        columns.append(
            Column(declared.name or head_name, type_var.type, declared.bound, members, entry.is_nullable(index))
        )
        if declared.nullable and (entry.collects_failures or (entry.demand and entry.demand[index])):
            subject = f"the {'`on_error`' if entry.collects_failures else 'bound'} {entry.describe_column(index)}"
            symbols.report.add(codes.CANNOT_BE_NULLABLE, entry.span, subject=subject)
    flag_demand = (False,) * len(entry.nullable_indices)
    return TypedRelation(
        entry.name,
        tuple(columns),
        entry.span,
        is_declared=entry.declared is not None,
        file=entry.file,
        argument=entry.argument,
        demand=entry.demand + flag_demand if entry.demand and any(entry.demand) else None,
        scheduler=entry.scheduler,
        collects_failures=entry.collects_failures,
        untyped_columns=entry.untyped_columns,
    )


def _lower_facts(facts: HirFacts, relation: TypedRelation, symbols: SymbolTable) -> FactSet:
    columns = tuple(
        [convert_literal(literal, type_, symbols.report) for literal in literals]
        for literals, type_ in zip(facts.columns, relation.types, strict=False)
    )
    for index in relation.nullable_indices:
        columns += ([value is None for value in columns[index]],)
        fill_value = get_fill_value(relation.columns[index].type)
        columns[index][:] = [fill_value if value is None else value for value in columns[index]]
    is_tagged = facts.exclusive or any(weight is not None for weight in facts.weights)
    weights = facts.weights if is_tagged else None
    return FactSet(facts.relation, columns, len(facts.weights), facts.span, weights, facts.exclusive, facts.spans)


def _collect_queries(explicit_queries: list[Query], symbols: SymbolTable, output_all: bool) -> tuple[Query, ...]:
    """Return the distinct queries by name. A program without queries outputs every relation that is not hidden."""
    queries = list(explicit_queries)
    if output_all or not explicit_queries:
        explicit_by_name = {query.name: replace(query, file=None) for query in explicit_queries}
        for name, entry in sorted(symbols.relations.items()):
            if not entry.is_hidden:
                queries.append(explicit_by_name.get(name) or Query(name, name, entry.span, position=len(queries)))
    distinct: dict[tuple[str, str], Query] = {}
    for query in queries:
        distinct.setdefault((query.name, query.file.path if query.file else ""), query)
    return tuple(distinct[key] for key in sorted(distinct))
