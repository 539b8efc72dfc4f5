"""Incremental checking: a new fragment is checked against a summary of the program, not the whole program text."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from neurodl.api.program import Program
from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.diagnostics import CompileError, DiagnosticReport
from neurodl.errors import Source
from neurodl.ir import program as ir
from neurodl.ir.dependencies import build_dependencies, find_reachable
from neurodl.ir.names import is_generated
from neurodl.library.extensions import Extension
from neurodl.scallopy.program.codegen import format_declaration

_DEFINITION_NODES = (tree.Alias, tree.Enum, tree.DataType, tree.ConstStatement)
_INCREMENTAL_NODES = (tree.RuleStatement, tree.AggregateRule, tree.SetStatement, tree.TypeStatement)


class ProgramSummary(Struct, frozen=True):
    """The declarations and the dependency graph of a valid program."""

    # The source text of its type and constant definitions.
    definitions: str
    # The names that a simple declaration cannot represent, such as foreign predicates and on-demand relations.
    special_names: frozenset[str]
    relations: dict[str, ir.TypedRelation] = {}
    # The relations that each relation reads.
    graph: dict[str, set[str]] = {}
    # The relations that read another through negation or aggregation.
    strict_names: frozenset[str] = frozenset()

    @staticmethod
    def from_program(program: ir.TypedProgram, items: Sequence[tree.ItemNode]) -> ProgramSummary:
        statements = [item.statement for item in items]
        declarations = (node for node in statements if isinstance(node, tree.TypeStatement | tree.Extern))
        declared = {header.name for node in declarations for header in node.headers}
        definitions = "\n".join(node.span.text for node in statements if isinstance(node, _DEFINITION_NODES))
        special_names = declared - program.relations.keys()
        special_names |= {name for name, node in program.relations.items() if node.demand or node.collects_failures}
        return ProgramSummary(definitions, frozenset(special_names))._merge_program(program)

    def try_add_fragment(self, fragment: Source, extensions: Iterable[Extension]) -> ProgramSummary | None:
        """Return the summary with `fragment`, or None if the caller must check the whole program.

        An error here is never final, because the whole program may infer other types.
        """
        items, names = parse_source(fragment, DiagnosticReport()).items, set(re.findall(r"\w+", fragment.text))
        is_supported = all(isinstance(item.statement, _INCREMENTAL_NODES) and not item.attributes for item in items)
        if not is_supported or names & self.special_names or names & {"new", "parse_entity"}:
            return None
        known_names = names & self.relations.keys()
        declarations = [format_declaration(name, self.relations[name].columns) for name in known_names]
        try:
            text = "\n".join([self.definitions, *declarations, fragment.text])
            program = Program(Source(fragment.name, text), extensions, {}).create_job().program
        except CompileError:
            return None
        if any(relation.demand for name, relation in program.relations.items() if not is_generated(name)):
            return None
        updated = self._merge_program(program)
        heads = {rule.relation for rule in program.rules}
        reachable = find_reachable(updated.graph, set().union(*(updated.graph.get(head, ()) for head in heads)))
        # The fragment may have closed a cycle through a negation or an aggregate.
        return None if heads & reachable and reachable & updated.strict_names else updated

    def _merge_program(self, program: ir.TypedProgram) -> ProgramSummary:
        """Add the relations of `program`. A generated relation counts as part of each relation that reads it."""
        graph = build_dependencies(program)
        generated = {name: [edge.relation for edge in graph[name]] for name in graph if is_generated(name)}
        merged_graph, strict_names = dict(self.graph), set(self.strict_names)
        for name in graph.keys() - generated.keys():
            reads = find_reachable(generated, [edge.relation for edge in graph[name]])
            merged_graph[name] = merged_graph.get(name, set()) | (reads - generated.keys())
            if any(edge.is_strict for member in (name, *(reads & generated.keys())) for edge in graph[member]):
                strict_names.add(name)
        relations = {name: program.relations[name] for name in graph.keys() - generated.keys()} | self.relations
        return ProgramSummary(self.definitions, self.special_names, relations, merged_graph, frozenset(strict_names))
