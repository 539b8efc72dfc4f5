"""The symbol table: the types, constants, variants, relations, functions and predicates of a program, by name.

A `resolve_` method reports a name that is unknown or misused, and then returns None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from neurodl.compiler.checks.resolve import plugins
from neurodl.compiler.checks.resolve.hir import HirOperation
from neurodl.compiler.checks.types.inference import TypeInference, TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.diagnostics.report import format_count
from neurodl.errors import Span
from neurodl.foreign.attribute import Column
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.ir.program import CommandLineArgument, FileSpec, SchedulerSpec
from neurodl.library import builtins
from neurodl.library.builtins.entities.variants import Variant
from neurodl.values.types import Type

# The relations that get rows at run time, each with the types of its input's columns where they are known.
type InputTypes = Mapping[str, Sequence[Type | None] | None]

BUILTIN_TYPES = {type_.value: type_ for type_ in Type} | {"&str": Type.STRING}
# Scallop has no such predicates, so its programs may have relations with these names.
_SHADOWABLE_PREDICATES = frozenset({"chunks"})
_OTHER_LANGUAGE_TYPES = {
    "number": "write `i32`, `i64` or `f64`",
    "int": "write `i32` or `i64`",
    "unsigned": "write `u32` or `usize`",
    "float": "write `f64`",
    "str": "write `String`",
}


class RelationEntry(Struct, eq=False):
    name: str
    # The occurrence that determined its arity.
    span: Span
    # None until its arity is known: `rel r = {}` does not determine it.
    type_vars: list[TypeVariable] | None = None
    declared: tuple[Column, ...] | None = None
    # Column names taken from the variables of heads.
    column_names: dict[int, str] = {}
    # Whether it has facts, rules or an input attribute.
    is_defined: bool = False
    first_use: Span | None = None
    is_hidden: bool = False
    file: FileSpec | None = None
    argument: CommandLineArgument | None = None
    demand: tuple[bool, ...] | None = None
    scheduler: SchedulerSpec | None = None
    collects_failures: bool = False
    untyped_columns: tuple[int, ...] = ()
    nullable_indices: set[int] = set()

    @property
    def columns(self) -> list[TypeVariable]:
        return self.type_vars or []

    def is_nullable(self, index: int) -> bool:
        return index in self.nullable_indices

    def describe_column(self, index: int) -> str:
        name = self.declared[index].name if self.declared else None
        return f"column {f'`{name}`' if name else index + 1} of `{self.name}`"


class VariantEntry(Struct):
    variant: Variant
    constructor: Function
    destructor: Predicate
    span: Span


class ConstantEntry(Struct):
    literal: tree.Literal
    # The index of the item that declares it.
    item_index: int
    span: Span


class SymbolTable:
    def __init__(self, report: DiagnosticReport, inputs: InputTypes, skipped_names: set[str]) -> None:
        self.report = report
        self.inference = TypeInference(report)
        # Their operands are typed last, because a comparison must not make a mean an integer.
        self.comparisons: list[HirOperation] = []
        self.inputs = inputs
        self.skipped_names = skipped_names
        # None for a type whose declaration has an error.
        self.types: dict[str, Type | None] = dict(BUILTIN_TYPES)
        self.enums: dict[str, tuple[tuple[str, int], ...]] = {}
        self.enum_by_member: dict[str, str] = {}
        self.enum_by_type: dict[str, str] = {}
        self.constants: dict[str, ConstantEntry] = {}
        self.variants: dict[str, VariantEntry] = {}
        # For each variant, the rows (id, arguments...) of the entities that constants create, by id.
        self.entities: dict[str, dict[int, tuple[Any, ...]]] = {}
        self.relations: dict[str, RelationEntry] = {}
        # The relations that any item declares or defines, including the items that are not resolved yet.
        self.defined_relations: set[str] = set()
        self.functions: dict[str, Function] = dict(builtins.FUNCTIONS)
        self.predicates: dict[str, Predicate] = {}
        # The functions and predicates whose declaration has an error. Their uses are not checked.
        self.invalid_names: set[str] = set()
        # The declared columns of the predicates that attributes define.
        self.predicate_columns: dict[str, tuple[Column, ...]] = {}
        # Whether any column is nullable. If not, `null` is an ordinary name.
        self.has_nulls = False
        self.goal: str | None = None
        # The index of the current item, in which only the constants of earlier items are visible.
        self.item_index = 0

    def register_foreign(self, foreign: Function | Predicate) -> None:
        if isinstance(foreign, Function):
            self.functions[foreign.name] = foreign
        else:
            self.predicates[foreign.name] = foreign
            self.has_nulls |= bool(foreign.nullable_indices)

    def resolve_type(self, name: tree.Name) -> Type | None:
        if name.text not in self.types:
            hint = _OTHER_LANGUAGE_TYPES.get(name.text.lower())
            candidates = () if hint else self.types
            self.report.add(codes.UNKNOWN_TYPE, name.span, name=name.text, candidates=candidates, hint=hint)
        return self.types.get(name.text)

    def create_type_var(self, name: tree.Name) -> TypeVariable:
        type_ = self.resolve_type(name)
        return TypeVariable(type_, name.span, self.enum_by_type.get(name.text)) if type_ else TypeVariable()

    def create_literal_type_var(self, literal: tree.Literal) -> TypeVariable:
        span = literal.span
        enum = self.enum_by_member.get(span.source.namespace + span.text) if self.enum_by_member else None
        return TypeVariable(literal.allowed_types, literal.span, enum)

    def find_constant(self, name: tree.Name) -> ConstantEntry | None:
        """Look `name` up in the module in which it is written."""
        return self.constants.get(name.span.source.namespace + name.text)

    def get_literal(self, node: tree.SyntaxNode) -> tree.Literal | None:
        """Return `node` if it is a literal, or the value of the visible constant that it names."""
        constant = self.find_constant(node) if isinstance(node, tree.Name) else None
        if constant and constant.item_index <= self.item_index:
            return tree.Literal(node.span, constant.literal.value, constant.literal.allowed_types)
        return node if isinstance(node, tree.Literal) else None

    def is_null(self, node: tree.SyntaxNode) -> bool:
        """Return whether `node` is the literal `null`."""
        return self.has_nulls and isinstance(node, tree.Name) and node.text == "null" and not self.get_literal(node)

    def resolve_variant(self, term: tree.AtomNode) -> VariantEntry | None:
        name, span = term.name, term.span
        if (entry := self.variants.get(name)) is None:
            from neurodl.library.aggregators import AGGREGATORS

            hint = None
            if f"${name}" in self.functions and (len(term.args) > 1 or name not in AGGREGATORS):
                hint = f"a function's name starts with `$`: `${name}`"
            elif name in AGGREGATORS:
                hint = f"an aggregation belongs in the body, as in `rel h(k, n) = n := {name}(x: p(k, x))`"
            self.report.add(codes.UNKNOWN_VARIANT, term.name_span, name=name, candidates=self.variants, hint=hint)
        elif term.type_args:
            self.report.add(codes.TYPE_ARGUMENTS, span, name=name, expected="no type arguments")
        elif self.check_arity(name, len(entry.variant.types), len(term.args), span):
            return entry
        return None

    def resolve_function(self, call: tree.CallNode) -> Function | None:
        name, span = call.name, call.name_span
        if name in self.invalid_names:
            return None
        if name not in self.functions and name not in plugins.get_entry_points(plugins.BUILTINS):
            self.report.add(codes.UNKNOWN_FUNCTION, span, name=name, candidates=self.functions)
        return self.functions.get(name) or plugins.load_plugin(plugins.BUILTINS, name, span, self.report)

    def find_predicate(self, name: str, span: Span, has_type_args: bool = False) -> Predicate | None:
        """Return the foreign predicate that an atom with this name refers to, or None if it refers to a relation."""
        is_relation = name in self.defined_relations or name in self.inputs
        predicate = self.predicates.get(name)
        if predicate is None and not (is_relation and name in _SHADOWABLE_PREDICATES):
            predicate = builtins.PREDICATES.get(name)
        if predicate is None:
            return None if is_relation else plugins.load_plugin(plugins.BUILTINS, name, span, self.report)
        return None if predicate.type_parameters and is_relation and not has_type_args else predicate

    def resolve_relation(self, name: str, arity: int | None, span: Span) -> RelationEntry | None:
        """Return the relation, which its first occurrence creates. Check `arity` unless it is None."""
        relation = self.relations.get(name) or self.relations.setdefault(name, RelationEntry(name, span))
        if arity is None:
            return relation
        if relation.type_vars is None:
            relation.type_vars, relation.span = [TypeVariable() for _ in range(arity)], span
        return relation if self.check_arity(name, len(relation.type_vars), arity, span, relation.span) else None

    def define_relation(self, name: str, arity: int | None, span: Span, has_rows: bool = True) -> RelationEntry | None:
        """Resolve the relation of a fact or a head, or of a declaration if `has_rows` is false."""
        if name not in self.relations and self.find_predicate(name, span):
            self.report.add(codes.FOREIGN_DEFINED, span, name=name)
            return None
        if relation := self.resolve_relation(name, arity, span):
            relation.is_defined |= has_rows
        return relation

    def define_error_relation(self, name: str, inputs: list[TypeVariable], span: Span) -> RelationEntry | None:
        """Define the relation that an `on_error` option names. Its columns are `inputs` and then the reason."""
        self.defined_relations.add(name)
        if not (name.isascii() and name.replace(".", "_").isidentifier()):
            self.report.add(codes.UNKNOWN_RELATION, span, name=name, hint="`on_error` takes a relation's name")
            return None
        if relation := self.define_relation(name, len(inputs) + 1, span):
            relation.column_names[len(inputs)] = "reason"
            for index, type_var in enumerate([*inputs, TypeVariable(Type.STRING, span)]):
                self.unify_column(relation, index, type_var, span)
        return relation

    def unify_column(self, relation: RelationEntry, index: int, actual: TypeVariable, span: Span) -> None:
        self.inference.unify(relation.columns[index], actual, span, relation.describe_column(index))

    def check_arity(self, name: str, expected: int, actual: int, span: Span, origin: Span | None = None) -> bool:
        if expected != actual:
            notes = [f"it has {expected} at {origin}"] if origin else []
            arguments = format_count(expected, "argument")
            self.report.add(codes.WRONG_ARITY, span, name=name, expected=arguments, actual=actual, notes=notes)
        return expected == actual

    def has_relation(self, name: str) -> bool:
        """Return whether the relation is declared, defined, an input, or possibly defined by an unparsed rule."""
        return name in self.defined_relations or name in self.inputs or name in self.skipped_names
