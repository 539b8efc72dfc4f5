"""Validates the built-in attributes, such as `@file`, `@demand` and `@hidden`, and applies them to relations."""

import re
from collections.abc import Sequence
from typing import Any

from neurodl.compiler.checks.resolve import plugins
from neurodl.compiler.checks.resolve.symbol_table import RelationEntry, SymbolTable
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.diagnostics.report import format_count, format_list
from neurodl.errors import Span
from neurodl.foreign.attribute import Column, Rejected
from neurodl.ir.program import CommandLineArgument, FileSpec, SchedulerSpec
from neurodl.runtime.options import SCHEDULERS
from neurodl.values.types import Type

# The positional and the named arguments of an attribute.
type AttributeArguments = tuple[tuple[Any, ...], dict[str, Any]]

_TYPE, _FACT, _RULE, _QUERY = "a relation's `type`", "a fact", "a rule", "a query"
# The kinds of item on which each attribute has an effect.
BUILTIN_ATTRIBUTES = {
    "file": (_TYPE, _QUERY),
    "files": (_TYPE,),
    "cmd_arg": (_TYPE,),
    "hidden": (_TYPE, _FACT, _RULE),
    "demand": (_TYPE, _RULE, _FACT),
    "goal": (_TYPE, _RULE, _FACT),
    "scheduler": (_TYPE, _RULE, _FACT),
    "storage": (_TYPE, _RULE, _FACT),
    "tagged": (_RULE,),
    "no_temp_relation": (_RULE,),
}
# Each of these supplies a relation's rows, so a relation can have only one of them.
_INPUT_ATTRIBUTES = ("file", "files", "cmd_arg")


def evaluate_arguments(attribute: tree.AttributeNode, report: DiagnosticReport) -> AttributeArguments | None:
    """Return the arguments as Python values, with a qualified `on_error`, or None after reporting an error."""
    errors: list[tuple[Span, str]] = []

    def evaluate_value(node: tree.SyntaxNode) -> Any:
        if isinstance(node, tree.Collection):
            return node.kind(map(evaluate_value, node.values))
        if isinstance(node, tree.Literal):
            return node.value
        errors.append((node.span, "takes only literals, lists and tuples, not constants"))
        return None

    positional, named = [], {}
    for argument in attribute.arguments:
        if argument.name is None:
            positional.append(evaluate_value(argument.value))
        elif argument.name.text in named:
            errors.append((argument.span, f"is given `{argument.name.text}` twice"))
        else:
            named[argument.name.text] = evaluate_value(argument.value)
    for span, problem in errors:
        report.add(codes.BAD_ATTRIBUTE, span, name=attribute.name, problem=problem)
    if isinstance(named.get("on_error"), str):
        named["on_error"] = attribute.span.source.namespace + named["on_error"]
    return None if errors else (tuple(positional), named)


def resolve_file(item: tree.ItemNode, columns: Sequence[Column] | None, report: DiagnosticReport) -> FileSpec | None:
    """Return the item's `@file` or `@files`: an input with `columns`, or a query's output if `columns` is None."""
    names = ("file",) if columns is None else _INPUT_ATTRIBUTES
    attributes = [attribute for attribute in item.attributes if attribute.name in names]
    if not attributes or (arguments := evaluate_arguments(attributes[0], report)) is None:
        return None
    from neurodl.io.read.options import check_listing_options, check_options

    (paths, options), name, span = arguments, attributes[0].name, attributes[-1].span
    try:
        if len(attributes) > 1:
            problem = "is given twice" if attributes[-1].name == name else f"cannot be combined with `@{name}`"
            raise Rejected(f"`@{attributes[-1].name}` {problem}")
        if name == "cmd_arg":
            return None
        if len(paths) != 1 or not isinstance(paths[0], str) or not paths[0] or "\0" in paths[0]:
            example = '@file("data.csv")' if name == "file" else '@files("scans/*.png")'
            raise Rejected(f"`@{name}` takes one path", f"write `{example}`, with any options after the path")
        if name == "files":
            return FileSpec(paths[0], check_listing_options(options, columns or ()), span)
        return FileSpec(paths[0], check_options(options, columns or (), columns is None), span)
    except Rejected as error:
        report.add(codes.BAD_FILE, span, problem=str(error), hint=error.hint)
        return None


def apply_file_attributes(item: tree.ItemNode, symbols: SymbolTable) -> None:
    """Apply a declaration's `@file` or `@files`. This precedes the rules, which may read its `on_error` relation."""
    for relation in _get_defined_relations(item.statement, symbols):
        relation.file = file = resolve_file(item, relation.declared or (), symbols.report)
        relation.is_defined |= any(attribute.name in _INPUT_ATTRIBUTES for attribute in item.attributes)
        if file and "on_error" in file.options:
            symbols.define_error_relation(file.options["on_error"], [TypeVariable(Type.STRING)], file.span)


def apply_attributes(items: Sequence[tree.ItemNode], symbols: SymbolTable) -> None:
    """Apply all attributes but `@file` and `@files`. This follows the rules, which determine the arities."""
    applier = _AttributeApplier(symbols)
    for item in items:
        for attribute in item.attributes:
            applier.apply_attribute(attribute, item.statement)


class _AttributeApplier:
    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.report = symbols.report
        # The (attribute, relation) pairs of the attributes that may not be repeated.
        self._applied: set[tuple[str, str]] = set()

    def apply_attribute(self, attribute: tree.AttributeNode, statement: tree.SyntaxNode) -> None:
        name, span = attribute.name, attribute.span
        if name not in BUILTIN_ATTRIBUTES:
            if name not in (installed := plugins.get_entry_points(plugins.ATTRIBUTES)):
                self.report.add(codes.UNKNOWN_ATTRIBUTE, span, name=name, candidates=[*BUILTIN_ATTRIBUTES, *installed])
            elif not isinstance(statement, tree.TypeStatement):
                problem = "must precede the `type` of a relation or a function"
                self.report.add(codes.BAD_ATTRIBUTE, span, name=name, problem=problem)
        elif _get_statement_kind(statement) not in BUILTIN_ATTRIBUTES[name]:
            hint = f"put it before {format_list(BUILTIN_ATTRIBUTES[name], 'or')}"
            self.report.add(codes.IGNORED_ATTRIBUTE, span, name=name, position="on this item", hint=hint)
        elif name not in ("file", "files") and (arguments := evaluate_arguments(attribute, self.report)):
            for relation in _get_defined_relations(statement, self.symbols):
                try:
                    if name == "demand":
                        self._set_demand(relation, statement, arguments, span)
                    else:
                        self._apply_to_relation(relation, name, arguments, span)
                except Rejected as error:
                    self.report.add(codes.BAD_ATTRIBUTE, span, name=name, problem=str(error))

    def _apply_to_relation(self, relation: RelationEntry, name: str, arguments: AttributeArguments, span: Span) -> None:
        values, options = arguments
        match name:
            case "scheduler":
                beam_size = options.get("beam_size", SchedulerSpec("beam").beam_size)
                if options.keys() - {"beam_size"} or type(beam_size) is not int or beam_size < 1:
                    raise Rejected("has one option, `beam_size`, which is a positive integer")
                self._check_choice(name, relation, values, SCHEDULERS)
                relation.scheduler = SchedulerSpec(values[0], beam_size)
            case "cmd_arg":
                relation.argument = _parse_cmd_arg(arguments, relation.declared or ())
            case "storage":
                self._check_choice(name, relation, (*values, *options), ("sorted", "indexed_vec"))
            case _ if values or options:
                raise Rejected("takes no arguments")
            case "hidden":
                relation.is_hidden = True
            case "goal" if relation.columns or self.symbols.goal not in (None, relation.name):
                problem = "it has columns" if relation.columns else f"`{self.symbols.goal}` already is"
                self.report.add(codes.BAD_GOAL, span, name=relation.name, problem=problem)
            case "goal":
                self.symbols.goal = relation.name
            case "tagged":
                position, hint = "here, so the rule is certain", "write the tag in the rule: `rel 0.9::p(x) = ...`"
                self.report.add(codes.IGNORED_ATTRIBUTE, span, name=name, position=position, hint=hint)

    def _check_choice(self, name: str, relation: RelationEntry, values: Sequence[Any], choices: Sequence[str]) -> None:
        if len(values) != 1 or values[0] not in choices:
            raise Rejected("takes " + format_list([f'"{choice}"' for choice in choices], "or"))
        if (name, relation.name) in self._applied:
            raise Rejected(f"is given twice for `{relation.name}`")
        self._applied.add((name, relation.name))

    def _set_demand(
        self, relation: RelationEntry, statement: tree.SyntaxNode, arguments: AttributeArguments, span: Span
    ) -> None:
        values, options = arguments
        previous = "".join("b" if is_bound else "f" for is_bound in relation.demand or ())
        if options or len(values) != 1 or not isinstance(pattern := values[0], str) or pattern.strip("bf"):
            problem = "it must be one String of the letters `b` and `f`"
        elif isinstance(statement, tree.RuleStatement) and statement.exclusive:
            problem = "a rule with a disjunctive head cannot have one"
        elif len(pattern) != len(relation.columns):
            expected = format_count(len(relation.columns), "letter")
            problem = f"expected {expected} for `{relation.name}`, got {len(pattern)}"
        elif previous and previous != pattern:
            problem = f'`{relation.name}` already has "{previous}"'
        else:
            relation.demand = tuple(letter == "b" for letter in pattern)
            return
        self.report.add(codes.BAD_DEMAND, span, problem=problem)


def _parse_cmd_arg(arguments: AttributeArguments, columns: Sequence[Column]) -> CommandLineArgument:
    from neurodl.io.read.tabular.cell_parsing import parse_cell

    values, options = arguments
    flags = (*values, *([options["long"]] if "long" in options else []))
    are_flags = all(isinstance(flag, str) and re.fullmatch(r"--?\w[\w-]*", flag) for flag in flags)
    if not flags or not are_flags or len(values) > 1 or options.keys() - {"long", "default"}:
        raise Rejected('takes a flag such as "-n", and the options `long` and `default`')
    if len(columns) != 1 or columns[0].type in (Type.TENSOR, Type.ENTITY):
        raise Rejected("needs a relation of one column, which is not a `Tensor` or an entity")
    if columns[0].nullable:
        raise Rejected("cannot supply a null: without the argument and a `default`, the relation is empty")
    try:
        return CommandLineArgument(flags, parse_cell(options["default"], columns[0]) if "default" in options else None)
    except ValueError as error:
        raise Rejected(f"has a `default` that does not fit: {error}") from None


def _get_statement_kind(statement: tree.SyntaxNode) -> str | None:
    match statement:
        case tree.TypeStatement(headers=[tree.HeaderNode(result=None), *_]):
            return _TYPE
        case tree.SetStatement() | tree.RuleStatement(body=None):
            return _FACT
        case tree.RuleStatement() | tree.AggregateRule():
            return _RULE
        case tree.QueryStatement():
            return _QUERY
    return None


def _get_defined_relations(statement: tree.SyntaxNode, symbols: SymbolTable) -> list[RelationEntry]:
    names = dict.fromkeys(name for name, _ in tree.get_definitions(statement))
    return [symbols.relations[name] for name in names if name in symbols.relations]
