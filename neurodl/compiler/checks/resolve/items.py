"""Resolves facts, rules, queries, evidence and assertions to a `HirProgram`.

An atom query and an evidence statement each become a rule for a generated relation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from msgspec.structs import replace

from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.attributes import resolve_file
from neurodl.compiler.checks.resolve.formulas import FormulaResolver
from neurodl.compiler.checks.resolve.hir import Expression, Formula, HirFacts, HirHead, HirProgram, HirRule
from neurodl.compiler.checks.resolve.named_arguments import order_arguments
from neurodl.compiler.checks.resolve.statements.assertions import resolve_assertion
from neurodl.compiler.checks.resolve.statements.ordering import disambiguate_names, resolve_limit, resolve_order
from neurodl.compiler.checks.resolve.symbol_table import RelationEntry, SymbolTable
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.checks.types.literals import convert_literal, create_error_literal
from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.printing import format_node
from neurodl.diagnostics import codes
from neurodl.errors import Span
from neurodl.ir.names import is_generated
from neurodl.ir.program import Assertion, Evidence, Query
from neurodl.library.builtins.nulls import NULL
from neurodl.values.types import ANY, NUMBERS, Type

_TAG_TYPES = NUMBERS | {Type.BOOL}


class ItemResolver:
    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.report = symbols.report
        self.program = HirProgram()
        # The facts that are written one per item are collected in one set for each relation.
        self._facts_by_relation: dict[str, HirFacts] = {}
        self._relation_by_query: dict[str, str] = {}
        self._queries: list[tuple[Query, tree.QueryStatement]] = []
        # The relations that occur outside queries and evidence.
        self._known_names: set[str] = set()

    def resolve_items(self, items: Sequence[tree.ItemNode]) -> HirProgram:
        """Resolve the facts first, so that a type mismatch is reported at the rule that misuses them."""
        symbols = self.symbols
        deferred = []
        for symbols.item_index, item in enumerate(items):
            if isinstance(item.statement, tree.SetStatement):
                self._resolve_set(item.statement)
            elif not (isinstance(item.statement, tree.RuleStatement) and self._try_add_fact(item.statement)):
                deferred.append((symbols.item_index, item))
        for symbols.item_index, item in deferred:
            if isinstance(item.statement, tree.RuleStatement):
                self._resolve_rule(item.statement)
            elif isinstance(item.statement, tree.AggregateRule):
                self._resolve_aggregate_rule(item.statement)
        self._known_names.update(symbols.relations)
        for symbols.item_index, item in deferred:
            if isinstance(item.statement, tree.QueryStatement):
                self._resolve_query(item, item.statement)
            elif isinstance(item.statement, tree.EvidenceStatement):
                self._resolve_evidence(item.statement)
            elif isinstance(item.statement, tree.AssertStatement):
                self._resolve_assertion(item.statement.formula)
        self.program.queries = disambiguate_names(self._queries)
        return self.program

    def _resolve_set(self, node: tree.SetStatement) -> None:
        name, rows = node.name.text, node.rows
        relation = self.symbols.define_relation(name, None, node.name.span)
        if relation and rows and self.symbols.resolve_relation(name, len(rows[0].values), rows[0].span):
            self.program.facts.append(facts := HirFacts(name, [[] for _ in rows[0].values], node.span, node.exclusive))
            for row in rows:
                if self.symbols.check_arity(name, len(facts.columns), len(row.values), row.span, relation.span):
                    self._add_row(facts, relation, row)

    def _try_add_fact(self, node: tree.RuleStatement) -> bool:
        """If `node` is one fact whose arguments and tag are literals, add it and return True."""
        if node.body or len(node.heads) > 1 or node.heads[0].tag or (atom := node.heads[0].atom).type_args:
            return False
        are_literals = all(self.symbols.get_literal(arg) or self.symbols.is_null(arg) for arg in atom.args)
        if not are_literals or (node.tag and not self.symbols.get_literal(node.tag)):
            return False
        if relation := self.symbols.define_relation(atom.name, len(atom.args), atom.span):
            if atom.name not in self._facts_by_relation:
                self._facts_by_relation[atom.name] = HirFacts(atom.name, [[] for _ in atom.args], node.span)
                self.program.facts.append(self._facts_by_relation[atom.name])
            self._add_row(self._facts_by_relation[atom.name], relation, tree.RowNode(node.span, node.tag, atom.args))
        return True

    def _add_row(self, facts: HirFacts, relation: RelationEntry, row: tree.RowNode) -> None:
        for index, column in enumerate(facts.columns):
            node = row.values[index]
            is_null = relation.is_nullable(index) and self.symbols.is_null(node)
            literal = tree.Literal(node.span, None, ANY) if is_null else self._require_literal(node)
            # A literal with the same allowed types as the previous row's adds no constraint.
            if not column or literal.allowed_types is not column[-1].allowed_types:
                self.symbols.unify_column(relation, index, self.symbols.create_literal_type_var(literal), literal.span)
            column.append(literal)
        facts.weights.append(None if row.tag is None else self._evaluate_tag(self._require_literal(row.tag)))
        facts.spans.append(row.span)

    def _require_literal(self, node: tree.SyntaxNode) -> tree.Literal:
        return self.symbols.get_literal(node) or self._report_variable_in_fact(node.span)

    def _report_variable_in_fact(self, span: Span) -> tree.Literal:
        is_declared_later = span.source.namespace + span.text in self.symbols.constants
        hint = "a constant must be declared before it is used" if is_declared_later else None
        candidates = () if is_declared_later else self.symbols.constants
        if span.text == "null" and not is_declared_later:
            self.report.add(codes.MISPLACED_NULL, span)
        else:
            self.report.add(codes.VARIABLE_IN_FACT, span, name=span.text, hint=hint, candidates=candidates)
        return create_error_literal(span)

    def _evaluate_tag(self, tag: tree.Literal) -> float | None:
        if not tag.allowed_types & _TAG_TYPES:
            self.symbols.inference.unify(_TAG_TYPES, TypeVariable(tag.allowed_types), tag.span, "a tag")
            return None
        if tag.value is None or isinstance(tag.value, bool):
            return float(bool(tag.value))
        return convert_literal(tree.Literal(tag.span, tag.value, NUMBERS), Type.F64, self.report)

    def _resolve_rule(self, node: tree.RuleStatement) -> None:
        resolver = FormulaResolver(self.symbols)
        # The heads precede the body in the text, so they determine the arities.
        atoms = [atom for head in node.heads if (atom := order_arguments(head.atom, self.symbols, is_head=True))]
        if len(atoms) < len(node.heads):
            return
        node = replace(node, heads=[replace(head, atom=atom) for head, atom in zip(node.heads, atoms, strict=True)])
        relations = [self.symbols.define_relation(atom.name, len(atom.args), atom.span) for atom in atoms]
        body = resolver.resolve_formula(node.body) if node.body else hir.join_formulas([], node.span)
        heads = [self._resolve_head(head, relations[index], resolver) for index, head in enumerate(node.heads)]
        rule = HirRule(heads, body, node.span, self._resolve_tag(node.tag, resolver), node.exclusive)
        if node.body is None and not resolver.has_errors and not any(head.patterns for head in heads):
            for variable in resolver.named_variables:
                self._report_variable_in_fact(variable.spans[0])
                resolver.has_errors = True
        # In a tagged rule, even a singleton variable distinguishes events.
        is_tagged = node.tag or node.exclusive or any(head.tag for head in heads)
        self._add_rule(rule, resolver, warn_of_singletons=not is_tagged)

    def _resolve_head(self, node: tree.HeadNode, relation: RelationEntry | None, resolver: FormulaResolver) -> HirHead:
        atom = node.atom
        head = HirHead(atom.name, [], self._resolve_tag(node.tag, resolver))
        if atom.type_args:
            self.report.add(codes.TYPE_ARGUMENTS, atom.span, name=atom.name, expected="no type arguments in a head")
        if relation is None:
            resolver.skip_invalid(atom.args, atom.span)
            return head
        for index, arg in enumerate(atom.args):
            if isinstance(arg, tree.Wildcard):
                resolver.report_invalid(codes.MISPLACED_WILDCARD, arg.span, position="in a head")
            elif isinstance(arg, tree.Name) and not (self.symbols.get_literal(arg) or self.symbols.is_null(arg)):
                _set_column_name(relation, index, arg.text)
            context, is_nullable = relation.describe_column(index), relation.is_nullable(index)
            head.args.append(resolver.resolve_column(arg, relation.columns[index], context, head.patterns, is_nullable))
        return head

    def _resolve_tag(self, node: tree.SyntaxNode | None, resolver: FormulaResolver) -> Expression | None:
        if node is None:
            return None
        tag = resolver.resolve_expression(node)
        self.symbols.inference.unify(_TAG_TYPES, tag.type_var, node.span, "a tag")
        return tag

    def _resolve_aggregate_rule(self, node: tree.AggregateRule) -> None:
        resolver = FormulaResolver(self.symbols)
        aggregate = resolver.resolve_aggregate(node.aggregate)
        arity = len(aggregate.result_types) if aggregate else None
        relation = self.symbols.define_relation(node.name.text, arity, node.name.span)
        if aggregate is None or relation is None:
            return
        aggregate.results = [resolver.create_anonymous(type_var, node.span) for type_var in aggregate.result_types]
        aggregate.variables |= hir.collect_variables(aggregate.results)
        for index, name in enumerate(aggregate.result_names):
            self.symbols.unify_column(relation, index, aggregate.result_types[index], node.aggregate.operator.span)
            _set_column_name(relation, index, name)
        rule = HirRule([HirHead(relation.name, aggregate.results)], aggregate, node.span)
        self._add_rule(rule, resolver, warn_of_singletons=True)

    def _resolve_query(self, item: tree.ItemNode, node: tree.QueryStatement) -> None:
        subject = node.subject
        span = subject.span if isinstance(subject, tree.Name) else subject.name_span
        name, file = span.text, resolve_file(item, None, self.report)
        if name in self.symbols.invalid_names:
            return
        if name not in self._known_names and self.symbols.find_predicate(name, span):
            self.report.add(codes.FOREIGN_QUERIED, span, name=name)
        elif name not in self._known_names and not (isinstance(subject, tree.AtomNode) and name in self.symbols.inputs):
            self._report_unknown_relation(name, span)
        else:
            title = format_node(subject)
            if isinstance(subject, tree.AtomNode) and title not in self._relation_by_query:
                self._relation_by_query[title] = f"#query{len(self._relation_by_query) + 1}"
                self._add_selection_rule(self._relation_by_query[title], subject)
            relation = self.symbols.relations.get(name)
            order = tuple(resolve_order(node, relation, self.symbols)) if relation and node.order else ()
            limit, position = resolve_limit(node, self.symbols), len(self._queries)
            query = Query(title, self._relation_by_query.get(title, name), node.span, file, order, limit, position)
            self._queries.append((query, node))

    def _add_selection_rule(self, name: str, atom: tree.AtomNode) -> None:
        """Define the relation `name` as the rows that match `atom`, with all their columns."""
        resolver = FormulaResolver(self.symbols)
        literals: list[Formula] = [body := resolver.resolve_formula(atom)]
        self.program.generated_relations[name] = atom.name, atom.span
        if resolver.has_errors:
            return
        selected = body.operands[0] if isinstance(body, hir.HirJunction) else body
        assert isinstance(selected, hir.HirAtom)
        if selected.target != atom.name:
            self.report.add(codes.FOREIGN_QUERIED, atom.span, name=atom.name)
            return
        for index, arg in enumerate(selected.args):
            if isinstance(arg, hir.HirVariable):
                arg.is_wildcard = False
            elif isinstance(arg, hir.HirOperation) and arg.function is not NULL:
                selected.args[index] = resolver.create_anonymous(arg.type_var, arg.span)
                literals.append(resolver.create_equality(selected.args[index], arg, arg.span))
        rule = HirRule([HirHead(name, selected.args)], hir.join_formulas(literals, atom.span), atom.span)
        self._add_rule(rule, resolver)

    def _resolve_evidence(self, node: tree.EvidenceStatement) -> None:
        resolver = FormulaResolver(self.symbols)
        with self._require_known_relations():
            body = resolver.resolve_formula(node.formula)
        name = f"#evidence{len(self.program.evidence) + 1}"
        self.program.generated_relations[name] = None, node.span
        self.program.evidence.append(Evidence(name, " ".join(node.formula.span.text.splitlines()), node.span))
        self._add_rule(HirRule([HirHead(name, [])], body, node.span), resolver)

    def _resolve_assertion(self, formula: tree.SyntaxNode) -> None:
        resolver = FormulaResolver(self.symbols)
        with self._require_known_relations():
            rules = resolve_assertion(formula, resolver, f"#assert{len(self.program.assertions) + 1}")
        self.program.assertions.append(Assertion(tuple(rule.heads[0].relation for rule in rules), formula.span))
        for rule in rules:
            self._add_rule(rule, resolver)

    @contextmanager
    def _require_known_relations(self) -> Iterator[None]:
        """Report each relation whose first occurrence in the program is resolved in this block."""
        relations = self.symbols.relations
        previous_count = len(relations)
        yield
        for relation in islice(reversed(relations.values()), len(relations) - previous_count):
            if not (self.symbols.has_relation(relation.name) or is_generated(relation.name)):
                self._report_unknown_relation(relation.name, relation.first_use or relation.span)
                relation.first_use = None

    def _report_unknown_relation(self, name: str, span: Span) -> None:
        if name not in self.symbols.skipped_names:
            hint = "declare it with `type`, or give it a fact or a rule"
            self.report.add(codes.UNKNOWN_RELATION, span, name=name, candidates=self._known_names, hint=hint)

    def _add_rule(self, rule: HirRule, resolver: FormulaResolver, warn_of_singletons: bool = False) -> None:
        if warn_of_singletons:
            rule.singletons = [variable for variable in resolver.named_variables if len(variable.spans) == 1]
        if not resolver.has_errors:
            self.program.rules.append(rule)


def _set_column_name(relation: RelationEntry, index: int, name: str) -> None:
    if index not in relation.column_names and name not in relation.column_names.values():
        relation.column_names[index] = name
