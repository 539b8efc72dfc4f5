"""The oracle's syntax tree. A term is a `Var`, a `Call` or a plain Python value. None is `null`."""

from dataclasses import dataclass, fields, is_dataclass

node = dataclass(frozen=True)


@node
class Var:
    """Names are unique within a rule. One that starts with `_` occurs once, and is written `_`."""

    name: str

    @property
    def is_wildcard(self):
        return self.name.startswith("_")


@node
class Call:
    """An operator, a `$function`, `if`, `in`, `not in` or `as TYPE`. A comparison is also a formula."""

    op: str
    args: tuple


@node
class Atom:
    relation: str
    args: tuple


@node
class Not:
    atom: Atom


@node
class Range:
    """`var in low..high`. The rule of an on-demand relation can write two comparisons instead."""

    var: Var
    low: object
    high: object
    as_comparisons: bool = False


@node
class OracleOnlyBound:
    """A bound that keeps the oracle finite without changing any result. It is omitted from the source text."""

    comparison: Call


@node
class And:
    operands: tuple


@node
class Or:
    operands: tuple


@node
class Implies:
    premise: object
    conclusion: object


@node
class Aggregate:
    results: tuple
    op: str
    args: tuple
    vars: tuple
    body: object
    where: Atom | None = None


@node
class Rule:
    """Several heads are disjunctive."""

    heads: tuple
    body: And
    tag: float | None = None


@node
class Facts:
    """`rows` holds (tag or None, tuple)."""

    relation: str
    rows: tuple
    exclusive: bool = False


@node
class Relation:
    """`types` are `int`, `str`, `float` or `bool`. The first `bound` columns are declared `bound`."""

    name: str
    types: tuple
    bound: int = 0
    nullable_indices: frozenset = frozenset()


@node
class Program:
    """Each stratum is a tuple of rules. A query is an atom, or a relation's name. Evidence is ground."""

    integer: str
    relations: tuple
    facts: tuple
    strata: tuple
    queries: tuple
    evidence: tuple = ()


def walk_tree(tree):
    """Yield `tree` and all its descendants."""
    yield tree
    if is_dataclass(tree):
        for field in fields(tree):
            yield from walk_tree(getattr(tree, field.name))
    elif isinstance(tree, tuple):
        for child in tree:
            yield from walk_tree(child)


def get_occurrences(tree):
    return [child for child in walk_tree(tree) if isinstance(child, Var)]


def get_named_variables(tree):
    return list(dict.fromkeys(var for var in get_occurrences(tree) if not var.is_wildcard))


def sort_rows(rows):
    """Return `rows` in ascending order, with nulls last."""
    return sorted(rows, key=lambda row: [(value is None, value) for value in row])


def get_integer_range(name):
    bits = 64 if name.endswith("size") else int(name[1:])
    return range(2**bits) if name[0] == "u" else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
