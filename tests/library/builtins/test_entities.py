"""Creating, matching and reading entities."""

from neurodl.library.builtins.entities.variants import (
    Variant,
    compute_entity_id,
    create_constructor,
    create_destructor,
    create_entity_parser,
)
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.values.types import DAY, Type
from tests.library.builtins.kernels import call_function, call_predicate

ENTITY = Type.ENTITY
END, LINK = Variant("End", ()), Variant("Link", (Type.I8, ENTITY))
NOTE = Variant("Note", (Type.STRING, Type.F32, Type.BOOL, Type.CHAR, Type.SYMBOL, Type.DURATION))


def test_constructor_and_parser_give_the_same_entity():
    execution, end = Execution(Options()), compute_entity_id(END, ())
    inner = compute_entity_id(LINK, (-4, end))
    constructed = call_function(
        create_constructor(LINK), (*LINK.types, ENTITY), [-4, 5, -4], [end], execution=execution
    )
    assert constructed[0] == constructed[2] == inner != constructed[1]
    note = compute_entity_id(NOTE, ('a"), ', 2.0, True, "'", "x", DAY))
    texts = ["Link(1, Link(-4, End(),))", r""" Note ("a\"), ", 2, true, '\'', s"x", d"1d") """]
    parsed = call_function(create_entity_parser([END, LINK, NOTE]), (Type.STRING, ENTITY), texts, execution=execution)
    assert parsed == [compute_entity_id(LINK, (1, inner)), note]

    store = execution.database.entities
    assert store.get_rows_since("Link", 0).size == 3 and store.get_rows_since("Link", 3) is None
    assert store.get_rows_since("Link", 2).columns[1].tolist() == [1]
    assert call_predicate(create_destructor(LINK), (ENTITY, *LINK.types), [end, inner], execution=execution) == [
        [],
        [(-4, end)],
    ]
    assert call_predicate(create_destructor(LINK), (ENTITY, *LINK.types), [inner]) == [[]]


def test_bad_entity_texts_fail_and_create_nothing():
    texts = ["", "End", "7", "End())", "End() End()", "End(),", "End(1)", "End(,)", "Loop()", "Link(1)"]
    texts += ["Link(1, End()", "Link(300, End())", "Link(1.5, End())", "Link(1 End())", "Link(End(), 1)"]
    execution = Execution(Options())
    assert call_function(create_entity_parser([END, LINK]), (Type.STRING, ENTITY), texts, execution=execution) == [
        None
    ] * len(texts)
    assert execution.database.entities.get_rows_since("End", 0) is None


def test_deep_entity_is_parsed_without_recursion():
    expected = compute_entity_id(END, ())
    for _ in range(1500):
        expected = compute_entity_id(LINK, (1, expected))
    text = "Link(1, " * 1500 + "End()" + ")" * 1500
    assert call_function(create_entity_parser([END, LINK]), (Type.STRING, ENTITY), [text]) == [expected]


def test_constructor_rejects_overflowing_argument():
    entities = call_function(create_constructor(LINK), (*LINK.types, ENTITY), [128, 127], [0])
    assert entities == [None, compute_entity_id(LINK, [127, 0])]
