"""Enters the `type`, `const` and `extern` items into the symbol table, before any rule is resolved.

A declaration with a plugin attribute, such as `@gpt`, becomes the foreign functions or predicates that the plugin
returns.
"""

from collections.abc import Iterable, Sequence
from itertools import compress

from msgspec import structs

from neurodl.compiler.checks.resolve import plugins
from neurodl.compiler.checks.resolve.attributes import BUILTIN_ATTRIBUTES, apply_file_attributes, evaluate_arguments
from neurodl.compiler.checks.resolve.symbol_table import ConstantEntry, SymbolTable, VariantEntry
from neurodl.compiler.checks.types.descriptions import SINGLETONS, get_allowed_types
from neurodl.compiler.checks.types.inference import TypeVariable, matches_parameters
from neurodl.compiler.checks.types.literals import convert_literal, create_error_literal
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.errors import Error, Span
from neurodl.foreign.attribute import Column, Declaration, Header, Rejected
from neurodl.foreign.function import Function
from neurodl.foreign.nulls import get_nullable_indices
from neurodl.foreign.predicate import Predicate
from neurodl.ir.names import qualify_name
from neurodl.library import builtins
from neurodl.library.builtins.entities import variants
from neurodl.values.types import NUMBERS, Type


def resolve_declarations(items: Sequence[tree.ItemNode], symbols: SymbolTable) -> None:
    resolver = _DeclarationResolver(symbols)
    statements = [item.statement for item in items]
    symbols.defined_relations.update(name for node in statements for name, _ in tree.get_definitions(node))
    resolver.declare_types([node for node in statements if isinstance(node, tree.Alias | tree.Enum | tree.DataType)])
    for statement in statements:
        if isinstance(statement, tree.DataType):
            resolver.declare_variants(statement)
    declared = [entry.variant for entry in symbols.variants.values()]
    for namespace in {"", *(entry.span.source.namespace for entry in symbols.variants.values())} if declared else ():
        symbols.register_foreign(variants.create_entity_parser(declared, namespace))
    for symbols.item_index, statement in enumerate(statements):
        if isinstance(statement, tree.Enum):
            resolver.declare_enum_members(statement)
        elif isinstance(statement, tree.ConstStatement):
            resolver.declare_constants(statement)
    resolver.declare_relations([item for item in items if isinstance(item.statement, tree.TypeStatement)])
    for header in (header for node in statements if isinstance(node, tree.Extern) for header in node.headers):
        resolver.check_extern(header)


class _DeclarationResolver:
    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.report = symbols.report
        self._first_spans: dict[tuple[str, str], Span] = {}

    def _check_unique(self, category: str, span: Span) -> bool:
        """Return whether the name at `span` is the first declaration in its `category`, and report it if not."""
        first_span = self._first_spans.setdefault((category, qualify_name(span.source.namespace, span.text)), span)
        if first_span is not span:
            notes = [f"the first is at {first_span}"]
            self.report.add(codes.DUPLICATE_DECLARATION, span, category=category, name=span.text, notes=notes)
        return first_span is span

    def _reject_nullable(self, columns: Iterable[tree.ColumnNode], subject: str) -> None:
        for column in columns:
            if column.nullable:
                self.report.add(codes.CANNOT_BE_NULLABLE, column.span, subject=subject)

    def declare_types(self, statements: list[tree.Alias | tree.Enum | tree.DataType]) -> None:
        types, enums = self.symbols.types, self.symbols.enum_by_type
        aliases = {}
        for statement in statements:
            if self._check_unique("type", statement.name.span):
                name = statement.name.text
                types[name] = {tree.Enum: Type.USIZE, tree.DataType: Type.ENTITY}.get(type(statement))
                if isinstance(statement, tree.Alias):
                    aliases[name] = statement.type
                elif isinstance(statement, tree.Enum):
                    enums[name] = name
        for name in list(aliases):
            chain: dict[str, tree.Name] = {}
            while name in aliases:
                chain[name] = target = aliases.pop(name)
                name = target.text
            if name in chain:
                self.report.add(codes.TYPE_CYCLE, target.span, name=name)
            elif chain:
                types.update(dict.fromkeys(chain, self.symbols.resolve_type(target)))
                if name in enums:
                    enums.update(dict.fromkeys(chain, enums[name]))

    def declare_variants(self, statement: tree.DataType) -> None:
        for header in statement.variants:
            self._reject_nullable(header.columns, "the argument of a variant")
            types = tuple(self.symbols.resolve_type(column.type) or Type.ENTITY for column in header.columns)
            if self._check_unique("variant", header.name_span):
                variant = variants.Variant(header.name, types)
                constructor, destructor = variants.create_constructor(variant), variants.create_destructor(variant)
                self.symbols.variants[header.name] = VariantEntry(variant, constructor, destructor, header.span)

    def declare_enum_members(self, statement: tree.Enum) -> None:
        members, value = [], 0
        for member in statement.members:
            explicit = member.value
            if isinstance(explicit, tree.Literal) and explicit.allowed_types == NUMBERS and explicit.value >= value:
                value = explicit.value
            elif explicit:
                self.report.add(codes.BAD_ENUM_VALUE, explicit.span, name=member.name.text, minimum=value)
            literal = tree.Literal(member.span, value, SINGLETONS[Type.USIZE])
            convert_literal(literal, Type.USIZE, self.report)
            self._add_constant(member.name, literal)
            self.symbols.enum_by_member[member.name.text] = statement.name.text
            members.append((member.name.span.text, value))
            value += 1
        self.symbols.enums.setdefault(statement.name.text, tuple(members))

    def declare_constants(self, statement: tree.ConstStatement) -> None:
        for definition in statement.definitions:
            type_ = self.symbols.resolve_type(definition.type) if definition.type else None
            literal = self._evaluate_constant(definition.value, type_, f"`{definition.name.text}`")
            self._add_constant(definition.name, literal)

    def _add_constant(self, name: tree.Name, literal: tree.Literal) -> None:
        if self._check_unique("constant", name.span):
            self.symbols.constants[name.text] = ConstantEntry(literal, self.symbols.item_index, name.span)

    def _evaluate_constant(self, node: tree.SyntaxNode, type_: Type | None, context: str) -> tree.Literal:
        """Evaluate a literal, an earlier constant or an entity term, and convert it to `type_` unless that is None."""
        literal = self._create_entity(node) if isinstance(node, tree.AtomNode) else self.symbols.get_literal(node)
        if literal is None:
            self.report.add(codes.NOT_CONSTANT, node.span)
            return create_error_literal(node.span)
        if type_ is None:
            return literal
        self.symbols.inference.unify(type_, TypeVariable(literal.allowed_types), node.span, context)
        if type_ not in literal.allowed_types:
            return create_error_literal(node.span)
        return tree.Literal(node.span, convert_literal(literal, type_, self.report), SINGLETONS[type_])

    def _create_entity(self, term: tree.AtomNode) -> tree.Literal:
        if (entry := self.symbols.resolve_variant(term)) is None:
            return create_error_literal(term.span)
        values = tuple(
            self._evaluate_constant(arg, type_, f"argument {number} of `{term.name}`").value
            for number, (arg, type_) in enumerate(zip(term.args, entry.variant.types, strict=True), 1)
        )
        entity_id = 0 if self.report.has_errors else variants.compute_entity_id(entry.variant, values)
        self.symbols.entities.setdefault(term.name, {})[entity_id] = entity_id, *values
        return tree.Literal(term.span, entity_id, SINGLETONS[Type.ENTITY])

    def declare_relations(self, items: list[tree.ItemNode]) -> None:
        """Declare the relations, predicates and functions of the `type` statements in `items`."""
        symbols = self.symbols
        definitions: list[tuple[Function | Predicate, Span]] = []
        relation_headers = []
        for item in items:
            assert isinstance(item.statement, tree.TypeStatement)
            headers = [
                header
                for header in item.statement.headers
                if self._check_unique("function" if header.result else "relation", header.name_span)
            ]
            if attributes := [attribute for attribute in item.attributes if attribute.name not in BUILTIN_ATTRIBUTES]:
                expanded = self._expand_attribute(attributes, headers, item.span)
                definitions += [(definition, attributes[0].span) for definition in expanded]
            else:
                relation_headers += headers
        for definition, _ in definitions:
            symbols.register_foreign(definition)
        for header in relation_headers:
            self._declare_relation(header)
        symbols.defined_relations.update(filter(None, (foreign.on_error for foreign in symbols.predicates.values())))
        for definition, span in definitions:
            link_foreign(definition, span, symbols)
        for item in items:
            apply_file_attributes(item, symbols)

    def _resolve_header(self, header: tree.HeaderNode) -> Header:
        columns = tuple(
            Column(
                column.name.text if column.name else None,
                self.symbols.resolve_type(column.type) or Type.STRING,
                None if column.mode is None else column.mode == "bound",
                self.symbols.enums.get(self.symbols.enum_by_type.get(column.type.text, ""), ()),
                column.nullable,
            )
            for column in header.columns
        )
        return Header(header.name, columns, self.symbols.resolve_type(header.result) if header.result else None)

    def _declare_relation(self, header: tree.HeaderNode) -> None:
        columns = self._resolve_header(header).columns
        if header.result:
            if header.name not in self.symbols.functions:
                self.report.add(codes.FUNCTION_WITHOUT_BODY, header.span, name=header.name)
        elif relation := self.symbols.define_relation(header.name, len(columns), header.name_span, has_rows=False):
            relation.declared = columns
            relation.nullable_indices = set(get_nullable_indices(columns))
            self.symbols.has_nulls |= bool(relation.nullable_indices)
            relation.type_vars = [self.symbols.create_type_var(column.type) for column in header.columns]
            if any(column.bound is not None for column in columns):
                relation.demand = tuple(bool(column.bound) for column in columns)

    def _expand_attribute(
        self, attributes: list[tree.AttributeNode], headers: list[tree.HeaderNode], span: Span
    ) -> list[Function | Predicate]:
        """Return what the first installed plugin among `attributes` defines for `headers`, or [] after an error."""
        resolved = tuple(map(self._resolve_header, headers))
        type_names = [column.type for header in headers for column in header.columns]
        type_names += [header.result for header in headers if header.result]
        installed = [node for node in attributes if node.name in plugins.get_entry_points(plugins.ATTRIBUTES)]
        for extra in installed[1:]:
            problem = f"cannot be combined with `@{installed[0].name}`"
            self.report.add(codes.BAD_ATTRIBUTE, extra.span, name=extra.name, problem=problem)
        is_valid = installed and headers and all(self.symbols.types.get(name.text) for name in type_names)
        if not is_valid or (definitions := self._call_plugin(installed[0], resolved, span)) is None:
            self.symbols.invalid_names.update(header.name for header in headers)
            return []
        predicates = [foreign for foreign in definitions if isinstance(foreign, Predicate)]
        without_input = {predicate.name for predicate in predicates if predicate.cost and not any(predicate.bound)}
        nullable_indices = {predicate.name: predicate.nullable_indices for predicate in predicates}
        self.symbols.predicate_columns |= {header.name: header.columns for header in resolved}
        for header in headers:
            supported = nullable_indices.get(header.name, ())
            unsupported = (column for index, column in enumerate(header.columns) if index not in supported)
            self._reject_nullable(unsupported, f"this column of `@{installed[0].name}`")
            has_modes = any(column.mode for column in header.columns)
            if header.name in without_input and len(header.columns) > 1 and not has_modes:
                self.report.add(codes.NO_INPUT, header.name_span, name=header.name)
        return definitions

    def _call_plugin(
        self, attribute: tree.AttributeNode, headers: tuple[Header, ...], span: Span
    ) -> list[Function | Predicate] | None:
        plugin = plugins.load_plugin(plugins.ATTRIBUTES, attribute.name, attribute.span, self.report)
        if plugin is None or (arguments := evaluate_arguments(attribute, self.report)) is None:
            return None
        try:
            definitions = plugin(Declaration(attribute.name, *arguments, headers, span))
            return [_qualify_relations(definition, span.source.namespace) for definition in definitions]
        except Error as error:
            hint = error.hint if isinstance(error, Rejected) else None
            self.report.add(codes.REJECTED_DECLARATION, attribute.span, problem=str(error), hint=hint)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            self.report.add(codes.PLUGIN_FAILED, attribute.span, name=f"@{attribute.name}", reason=reason)
        return None

    def check_extern(self, header: tree.HeaderNode) -> None:
        type_vars = [self.symbols.create_type_var(column.type) for column in header.columns]
        if (predicate := self.symbols.find_predicate(header.name, header.span, has_type_args=True)) is None:
            candidates = [*self.symbols.predicates, *builtins.PREDICATES]
            self.report.add(codes.EXTERN_MISMATCH, header.span, name=header.name, candidates=candidates)
            return
        modes = zip(header.columns, predicate.bound, strict=False)
        if (
            len(type_vars) != len(predicate.columns)
            or not matches_parameters(predicate.columns, type_vars)
            or any(column.mode == ("free" if is_bound else "bound") for column, is_bound in modes)
        ):
            columns = ", ".join(
                f"{'bound ' * is_bound}{type_ if isinstance(type_, Type) else type_.name or '_'}"
                for type_, is_bound in zip(predicate.columns, predicate.bound, strict=True)
            )
            notes = [f"its columns are ({columns})"]
            self.report.add(codes.EXTERN_MISMATCH, header.span, name=header.name, notes=notes)


def _qualify_relations(foreign: Function | Predicate, namespace: str) -> Function | Predicate:
    """Qualify the names that a plugin took from its options: the relations that it reads, and a further predicate."""
    if not namespace or isinstance(foreign, Function):
        return foreign
    name = namespace + foreign.name.removeprefix(namespace)
    return structs.replace(foreign, name=name, reads=tuple(namespace + relation for relation in foreign.reads))


def link_foreign(foreign: Function | Predicate, span: Span, symbols: SymbolTable) -> None:
    """Resolve the relations that a predicate reads, and define the `on_error` relation of a predicate or function."""
    for name in foreign.reads if isinstance(foreign, Predicate) else ():
        if not symbols.has_relation(name):
            symbols.report.add(codes.UNKNOWN_RELATION, span, name=name, candidates=symbols.defined_relations)
        elif symbols.find_predicate(name, span) or name in symbols.invalid_names:
            symbols.report.add(codes.FOREIGN_QUERIED, span, name=name)
        elif relation := symbols.resolve_relation(name, None, span):
            relation.first_use = relation.first_use or span
    if foreign.on_error:
        if isinstance(foreign, Function):
            inputs = foreign.signatures[0].parameters
        else:
            inputs = tuple(compress(foreign.columns, foreign.bound))
        type_vars = [TypeVariable(get_allowed_types(parameter), span) for parameter in inputs]
        if relation := symbols.define_error_relation(foreign.on_error, type_vars, span):
            relation.collects_failures = True
