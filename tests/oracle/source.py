"""Formatting of the oracle's programs as source text."""

from tests.oracle.tree import (
    Aggregate,
    And,
    Atom,
    Call,
    Implies,
    Not,
    Or,
    OracleOnlyBound,
    Range,
    Var,
    get_named_variables,
)


def format_term(tree):
    match tree:
        case Var(name):
            return "_" if tree.is_wildcard else name
        case Call("if", (condition, then, otherwise)):
            return f"(if {format_term(condition)} then {format_term(then)} else {format_term(otherwise)})"
        case Call(op, args) if op.startswith("$"):
            return f"{op}({format_terms(args)})"
        case Call("in" | "not in" as op, (subject, *elements)):
            return f"({format_term(subject)} {op} [{format_terms(elements)}])"
        case Call(op, (operand,)):
            return f"({format_term(operand)} {op})"
        case Call(op, (left, right)):
            return f"({format_term(left)} {op} {format_term(right)})"
        case None:
            return "null"
        case bool():
            return str(tree).lower()
        case str():
            return f'"{tree}"'
    return str(tree)


def format_terms(trees):
    return ", ".join(map(format_term, trees))


def format_query(query):
    return query if isinstance(query, str) else f"{query.relation}({format_terms(query.args)})"


def format_tagged(tag, text):
    return text if tag is None else f"{tag}::{text}"


class SourceWriter:
    """If `rng` is set, it shuffles everything whose order is irrelevant: items, body literals and rows."""

    def __init__(self, rng=None):
        self.rng = rng

    def join_shuffled(self, separator, texts):
        texts = list(texts)
        if self.rng:
            self.rng.shuffle(texts)
        return separator.join(texts)

    def format_formula(self, tree):
        match tree:
            case Atom():
                return format_query(tree)
            case Not(atom):
                return f"not {format_query(atom)}"
            case Call():
                return format_term(tree)[1:-1]
            case Range(var, low, high, as_comparisons=True):
                return f"{format_term(var)} >= {format_term(low)} and {format_term(var)} < {format_term(high)}"
            case Range(var, low, high):
                return f"{format_term(var)} in {format_term(low)}..{format_term(high)}"
            case And(operands):
                written = [operand for operand in operands if not isinstance(operand, OracleOnlyBound)]
                return self.join_shuffled(" and ", map(self.format_formula, written))
            case Or(operands):
                return f"({self.join_shuffled(' or ', map(self.format_formula, operands))})"
            case Implies(premise, conclusion):
                return f"{self.format_formula(premise)} implies {self.format_formula(conclusion)}"
            case Aggregate(results, op, args, variables, body, where):
                left = format_terms(results) if len(results) == 1 else f"({format_terms(results)})"
                brackets = f"[{format_terms(args)}]" if args else ""
                groups = f" where {format_terms(get_named_variables(where))}: {format_query(where)}" if where else ""
                return f"{left} := {op}{brackets}({format_terms(variables)}: {self.format_formula(body)}{groups})"

    def format_rule(self, rule):
        heads = self.join_shuffled("; ", map(format_query, rule.heads))
        head = heads if len(rule.heads) == 1 else f"{{{heads}}}"
        return f"rel {format_tagged(rule.tag, head)} = {self.format_formula(rule.body)}"

    def format_facts(self, facts):
        rows = (format_tagged(tag, f"({format_terms(row)})") for tag, row in facts.rows)
        return f"rel {facts.relation} = {{{self.join_shuffled('; ' if facts.exclusive else ', ', rows)}}}"

    def format_program(self, program):
        names = {int: program.integer, str: "String", float: "f64", bool: "bool"}
        items = []
        for relation in program.relations:
            columns = [
                "bound " * (index < relation.bound) + names[type_] + "?" * (index in relation.nullable_indices)
                for index, type_ in enumerate(relation.types)
            ]
            items.append(f"type {relation.name}({', '.join(columns)})")
        items += map(self.format_facts, program.facts)
        items += (self.format_rule(rule) for stratum in program.strata for rule in stratum)
        items += (f"evidence {self.format_formula(literal)}" for literal in program.evidence)
        items += (f"query {format_query(query)}" for query in program.queries)
        return self.join_shuffled("\n", items)
