"""Greedy test-case minimisation: remove elements of a failing program for as long as it still fails."""

from dataclasses import replace

from tests.oracle.tree import And, Atom, Not, Or, walk_tree


def remove_each(items, min_count=0):
    return [items[:index] + items[index + 1 :] for index in range(len(items))] if len(items) > min_count else []


def change_each(items, changes):
    return [(*items[:index], new, *items[index + 1 :]) for index, item in enumerate(items) for new in changes(item)]


def remove_each_row(facts):
    return [replace(facts, rows=rows) for rows in remove_each(facts.rows, min_count=1 + facts.exclusive)]


def remove_each_test(rule):
    """Comparisons are never removed, because they may keep a recursion finite."""
    literals = rule.body.operands
    return [
        replace(rule, body=And(literals[:index] + literals[index + 1 :]))
        for index, node in enumerate(literals)
        if isinstance(node, Not | Or) and all(not isinstance(item, Atom) for item in getattr(node, "operands", ()))
    ]


def iter_smaller_programs(program):
    for field in ["queries", "evidence", "strata", "facts"]:
        for items in remove_each(getattr(program, field), min_count=field == "queries"):
            yield replace(program, **{field: items})
    for strata in change_each(program.strata, remove_each):
        yield replace(program, strata=strata)
    for strata in change_each(program.strata, lambda rules: change_each(rules, remove_each_test)):
        yield replace(program, strata=strata)
    for facts in change_each(program.facts, remove_each_row):
        yield replace(program, facts=facts)


def shrink_program(program, fails):
    while candidate := next(filter(fails, iter_smaller_programs(program)), None):
        program = candidate
    used = {node for node in walk_tree(replace(program, relations=())) if isinstance(node, str)}
    return replace(program, relations=tuple(item for item in program.relations if item.name in used))
