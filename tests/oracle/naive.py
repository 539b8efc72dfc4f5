"""Naive Datalog evaluation: nested loops over sets of tuples, applying every rule until the fixpoint."""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict

from tests.oracle.source import format_query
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
    get_integer_range,
    get_named_variables,
    get_occurrences,
    walk_tree,
)


class UnsupportedProgramError(Exception):
    """The oracle cannot evaluate the program, for example because it exceeds the budget or stores an overflow."""


def divide_truncating(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide_truncating,
    "%": lambda a, b: a - b * divide_truncating(a, b),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda subject, *elements: subject in elements,
    "not in": lambda subject, *elements: subject not in elements,
    "$abs": abs,
    "$min": min,
    "$max": max,
    "$string_length": len,
    "$string_upper": str.upper,
    "as String": str,
}
NEGATED_OPERATORS = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
NEGATED_OPERATORS |= {"in": "not in", "not in": "in"}
FAILED = object()


def is_null_test(term):
    return isinstance(term, Call) and term.op in ("==", "!=") and term.args[1] is None


def evaluate_term(term, binding):
    """Return None for a null. Raise KeyError if a variable is unbound, and ZeroDivisionError if an operation fails."""
    if isinstance(term, Var):
        return binding[term.name]
    if not isinstance(term, Call):
        return term
    if is_null_test(term):
        return (evaluate_term(term.args[0], binding) is None) == (term.op == "==")
    if term.op == "$coalesce":
        return next((value for arg in term.args if (value := evaluate_term(arg, binding)) is not None), None)
    if term.op == "if":
        condition = evaluate_term(term.args[0], binding)
        return None if condition is None else evaluate_term(term.args[1 if condition else 2], binding)
    if term.op in ("&&", "||"):
        dominant = term.op == "||"
        if dominant in [try_evaluate(arg, binding) for arg in term.args]:
            return dominant
        return None if None in [evaluate_term(arg, binding) for arg in term.args] else not dominant
    if term.op == "$try":
        result = try_evaluate(term.args[0], binding)
        if result is FAILED:
            return evaluate_term(term.args[1], binding)
        # Whether it overflows depends on a type that the oracle does not infer.
        if result not in range(256):
            raise UnsupportedProgramError
        return result
    # An operation that is not in `OPERATIONS` is the cast of a small count to the program's integer type.
    operands = [evaluate_term(arg, binding) for arg in term.args]
    return None if None in operands else OPERATIONS.get(term.op, int)(*operands)


def try_evaluate(term, binding):
    try:
        return evaluate_term(term, binding)
    except ZeroDivisionError:
        return FAILED


def is_bound(term, binding):
    if isinstance(term, Call):
        return all(is_bound(arg, binding) for arg in term.args)
    return not isinstance(term, Var) or term.name in binding


def negate_formula(formula):
    match formula:
        case Atom():
            return Not(formula)
        case Not(atom):
            return atom
        case Call(op, args):
            return Call(NEGATED_OPERATORS[op], args)
        case And(operands):
            return Or(tuple(map(negate_formula, operands)))
        case Or(operands):
            return And(tuple(map(negate_formula, operands)))


def get_branches(formula):
    """Return the conjunctions of the disjunctive normal form, each as a list of literals."""
    match formula:
        case And(operands):
            return [list(itertools.chain(*choice)) for choice in itertools.product(*map(get_branches, operands))]
        case Or(operands):
            return [branch for operand in operands for branch in get_branches(operand)]
    return [[formula]]


def get_handled_variables(terms):
    """Return the variables under a null test or a `$coalesce`."""
    calls = [term for term in walk_tree(tuple(terms)) if isinstance(term, Call)]
    return set(get_occurrences(tuple(call for call in calls if is_null_test(call) or call.op == "$coalesce")))


def get_nullable_names(branch, carried, head_terms):
    """Return the names of the variables that may be null: the handled ones, and `carried` ones with no other use."""
    literals = tuple(literal for literal in branch if not isinstance(literal, Aggregate))
    calls = tuple(term for term in walk_tree(literals) if isinstance(term, Call))
    nullable = get_handled_variables([*calls, *head_terms]) | (set(carried) - set(get_occurrences(calls)))
    return {var.name for var in nullable}


def apply_aggregator(op, inputs, arg_count):
    """Return the result rows of `op`. `inputs` is a sorted list of (args..., vars...) with `arg_count` args."""
    last = [row[-1] for row in inputs]
    match op:
        case "count":
            return [(len(inputs),)]
        case "exists":
            return [(bool(inputs),)]
        case "forall":
            return [(not inputs,)]
        case "sum":
            return [(sum(last),)]
        case "prod":
            return [(math.prod(last),)]
        case "avg":
            return [(divide_truncating(sum(last), len(last)),)] if last else []
        case "string_join":
            return [("".join(last),)]
        case "enumerate":
            return [(index, *row) for index, row in enumerate(inputs)]
        case "sort":
            ranked = sorted(inputs, key=lambda row: row[arg_count:], reverse=True)
            return [(index, *row) for index, row in enumerate(ranked)]
    best = (min if op.endswith("min") else max)((row[arg_count:] for row in inputs), default=None)
    return [row[:arg_count] if op.startswith("arg") else row for row in inputs if row[arg_count:] == best]


@functools.lru_cache
def get_shared_variables(literal, rule):
    outside = Counter(get_occurrences(rule)) - Counter(get_occurrences(literal))
    return [var for var in get_named_variables(literal.body) if var in outside]


def choose_all(event, probabilities):
    return range(len(probabilities))


class Evaluation:
    """`choose(event, probabilities)` returns the indices of the members of `event` that hold.

    A body is evaluated from left to right. The generator guarantees that this order binds every input.
    """

    def __init__(self, program, choose=choose_all, budget=60_000):
        self.integers = get_integer_range(program.integer)
        self.nullable_indices = {relation.name: relation.nullable_indices for relation in program.relations}
        self.choose = choose
        self.budget = budget
        self.rows = defaultdict(set)
        self.aggregated = {}
        self.has_failure = False
        for facts in program.facts:
            self.add_facts(facts)
        for stratum in program.strata:
            for rule in stratum:
                self.evaluate_aggregates(rule.body, rule)
            while sum(self.apply_rule(rule) for rule in stratum):
                pass
        # Such a failure may stop the run, which tests/differential/test_random_failures.py checks.
        if self.has_failure and any(isinstance(operand, Not | Aggregate) for operand in walk_tree(program.strata)):
            raise UnsupportedProgramError

    def add_facts(self, facts):
        if facts.exclusive:
            tags = [tag for tag, _ in facts.rows]
            untagged_probability = (1 - sum(filter(None, tags))) / max(tags.count(None), 1)
            chosen = self.choose(id(facts), [untagged_probability if tag is None else tag for tag in tags])
        else:
            chosen = [
                index
                for index, (tag, _) in enumerate(facts.rows)
                if tag is None or self.choose((id(facts), index), [tag])
            ]
        self.rows[facts.relation].update(facts.rows[index][1] for index in chosen)

    def apply_rule(self, rule):
        """Apply `rule` once, and return the number of new tuples."""
        added_count = 0
        terms = {True: (), False: ()}
        for head in rule.heads:
            for index, arg in enumerate(head.args):
                terms[index in self.nullable_indices[head.relation]] += (arg,)
        carried = set(get_occurrences(terms[True])) - set(get_occurrences(terms[False]))
        for binding in list(self.solve_body(rule.body, {}, carried, rule)):
            if None in (try_evaluate(term, binding) for term in terms[False]):
                continue
            heads = rule.heads
            if rule.tag is not None or len(heads) > 1:
                event = (id(rule), frozenset(item for item in binding.items() if item[0][0] != "_"))
                heads = [heads[index] for index in self.choose(event, [rule.tag or 1 / len(heads)] * len(heads))]
            for head in heads:
                try:
                    row = tuple(self.check_range(evaluate_term(arg, binding)) for arg in head.args)
                except ZeroDivisionError:
                    self.has_failure = True
                    continue
                added_count += row not in self.rows[head.relation]
                self.rows[head.relation].add(row)
        return added_count

    def check_range(self, result):
        if isinstance(result, int) and result not in self.integers:
            raise UnsupportedProgramError
        return result

    def unify_term(self, term, target, binding):
        """Bind any unbound variable of `term` so that `term` equals `target`. Return whether that succeeded."""
        if term is None or (target is None and (isinstance(term, Call) or is_bound(term, binding))):
            return term is target
        if is_bound(term, binding):
            return evaluate_term(term, binding) == target
        if isinstance(term, Var):
            binding[term.name] = target
            return not isinstance(target, int) or target in self.integers
        left, right = term.args
        if evaluate_term(left if is_bound(left, binding) else right, binding) is None:
            return False
        if is_bound(left, binding):
            bound_value = evaluate_term(left, binding)
            return self.unify_term(right, target - bound_value if term.op == "+" else bound_value - target, binding)
        bound_value = evaluate_term(right, binding)
        return self.unify_term(left, target - bound_value if term.op == "+" else target + bound_value, binding)

    def match_rows(self, terms, rows, binding):
        self.budget -= len(rows) + 1
        if self.budget < 0:
            raise UnsupportedProgramError
        for row in rows:
            extended = dict(binding)
            if all(self.unify_term(term, cell, extended) for term, cell in zip(terms, row, strict=True)):
                yield extended

    def solve_body(self, body, start, carried, rule):
        """Yield the solutions in which only wildcards and the variables of `get_nullable_names` are null."""
        if not any(self.nullable_indices.values()):
            yield from self.solve_formula(body, start)
            return
        for branch in get_branches(body):
            nullable_names = get_nullable_names(branch, carried, rule.heads)
            for binding in self.solve_formula(And(branch), start):
                if all(name[0] == "_" or name in nullable_names for name, value in binding.items() if value is None):
                    yield binding

    def solve_formula(self, formula, binding):
        match formula:
            case And(()):
                yield binding
            case And((first, *rest)):
                for extended in self.solve_formula(first, binding):
                    yield from self.solve_formula(And(rest), extended)
            case Or(operands):
                for operand in operands:
                    yield from self.solve_formula(operand, binding)
            case _:
                try:
                    yield from list(self.solve_literal(formula, binding))
                except ZeroDivisionError:
                    self.has_failure = True

    def solve_literal(self, literal, binding):
        match literal:
            case Atom(relation, args):
                return self.match_rows(args, self.rows[relation], binding)
            case Not(atom):
                operands = [arg for arg in atom.args if arg is not None and is_bound(arg, binding)]
                has_null = None in (try_evaluate(operand, binding) for operand in operands)
                return [] if has_null or list(self.solve_literal(atom, binding)) else [binding]
            case OracleOnlyBound(comparison):
                return self.solve_literal(comparison, binding)
            case Range(_, low, _) if evaluate_term(low, binding) is None:
                return []
            case Range(var, low, high):
                numbers = range(evaluate_term(low, binding), self.check_range(evaluate_term(high, binding)))
                return self.match_rows([var], [(number,) for number in numbers], binding)
            case Call("==", (Var(name), right)) if name not in binding:
                value = self.check_range(evaluate_term(right, binding))
                return [] if value is None else [{**binding, name: value}]
            case Call():
                return [binding] if evaluate_term(literal, binding) else []
            case Aggregate():
                return self.match_rows(*self.aggregated[id(literal)], binding)

    def evaluate_aggregates(self, body, rule):
        """Evaluate each aggregation in `body` once, innermost first. An aggregation is independent of its rule."""
        for literal in body.operands:
            if isinstance(literal, Aggregate):
                inner = literal.body.premise if isinstance(literal.body, Implies) else literal.body
                self.evaluate_aggregates(inner, rule)
                self.aggregated[id(literal)] = self.evaluate_aggregate(literal, rule)

    def evaluate_aggregate(self, literal, rule):
        """Return the group keys and result variables of `literal`, and their rows."""
        body, local = literal.body, literal.args + literal.vars
        if isinstance(body, Implies):
            body = And((body.premise, negate_formula(body.conclusion)))
        if literal.where:
            keys = get_named_variables(literal.where)
            solutions = self.solve_body(literal.where, {}, keys, rule)
            starts = [{key.name: solution[key.name] for key in keys} for solution in solutions]
            # A key that also occurs in the body joins the two.
            joined_keys = set(keys) & set(get_occurrences(body))
            starts = [start for start in starts if all(start[key.name] is not None for key in joined_keys)]
        else:
            keys = get_shared_variables(literal, rule)
            starts = [{}]
        groups = {tuple(start.values()): {} for start in starts if literal.where or not keys}
        is_per_binding = literal.op in ("sum", "prod", "avg") and not literal.args
        for binding in itertools.chain.from_iterable(self.solve_body(body, start, keys, rule) for start in starts):
            if None in (row := tuple(binding[var.name] for var in local)):
                continue
            inputs = groups.setdefault(tuple(binding[key.name] for key in keys), {})
            inputs[frozenset(binding.items()) if is_per_binding else row] = row
        rows = [
            (*key, *map(self.check_range, result))
            for key, inputs in groups.items()
            for result in apply_aggregator(literal.op, sorted(inputs.values()), len(literal.args))
        ]
        return (*keys, *literal.results), rows

    def is_true(self, literal):
        return bool(list(self.solve_formula(literal, {})))

    def get_answers(self, queries):
        return {
            format_query(query): self.rows[query]
            if isinstance(query, str)
            else {row for row in self.rows[query.relation] if list(self.match_rows(query.args, [row], {}))}
            for query in queries
        }
