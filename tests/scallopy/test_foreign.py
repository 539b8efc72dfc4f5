"""Foreign functions, predicates and attributes in scallopy."""

import pickle
from typing import Optional, Tuple  # noqa: UP035

import pytest

import neurodl
import neurodl.scallopy as scallopy
from neurodl.scallopy import Facts


def run_program(program, *foreign, provenance="unit"):
    ctx = scallopy.Context(provenance)
    for extension in foreign:
        ctx.register_foreign_function(extension)
    ctx.add_program(program)
    ctx.run()
    return ctx.relation("out")


@scallopy.foreign_function
def find_substring(text: str, part: str, start: Optional[int] = None) -> scallopy.usize:  # noqa: UP045
    return text.index(part, start)


def test_an_optional_argument_and_an_exception():
    program = 'rel out(1, $find_substring("anna", "a")) rel out(2, $find_substring("anna", "a", 1))'
    assert run_program(program + ' rel out(3, $find_substring("anna", "z"))', find_substring) == [(1, 0), (2, 3)]
    assert find_substring("ab", "b") == 1


def test_generics_and_any_number_of_arguments():
    T = scallopy.Generic(scallopy.Number)

    @scallopy.foreign_function
    def add_terms(*terms: T) -> T:
        return sum(terms)

    assert run_program("rel out($add_terms(1, 2, 4), $add_terms(0.5, 0.25))", add_terms) == [(7, 0.75)]
    with pytest.raises(neurodl.CompileError):
        run_program('rel out($add_terms("a"))', add_terms)


def test_a_type_family_accepts_any_member():
    @scallopy.foreign_function
    def scale_count(count: int, factor: float) -> "f64":  # noqa: F821
        return count * factor

    assert run_program("type p(u8, f32) rel p(3, 0.5) rel out($scale_count(n, f)) = p(n, f)", scale_count) == [(1.5,)]


def test_invalid_signatures_are_rejected():
    def inexact_result(n: int) -> int: ...
    def unbound_generic(n: int) -> scallopy.Generic(int): ...
    def missing_annotation(n) -> str: ...

    for function, message in (
        (inexact_result, "exact type"),
        (unbound_generic, "exact type"),
        (missing_annotation, "annotation"),
    ):
        with pytest.raises(neurodl.UsageError, match=message):
            scallopy.foreign_function(function)
    with pytest.raises(neurodl.UsageError, match="Facts"):
        scallopy.foreign_predicate(inexact_result)


def test_predicates_without_tags():
    @scallopy.foreign_predicate
    def iter_factors(n: int) -> Facts[None, Tuple[int, int]]:  # noqa: UP006
        assert n < 10
        yield from ((low, n // low) for low in range(2, n) if n % low == 0)

    @scallopy.foreign_predicate
    def iter_letters(word: str) -> Facts[None, scallopy.char]:
        yield from word

    assert run_program("rel n = {6, 12} rel out(a, b) = n(x), iter_factors(x, a, b)", iter_factors) == [(2, 3), (3, 2)]
    assert run_program('rel out(c) = iter_letters("oho", c)', iter_letters) == [("h",), ("o",)]


def test_predicates_with_tags():
    @scallopy.foreign_predicate
    def is_similar(a: str, b: str) -> Facts[float, Tuple]:  # noqa: UP006
        if a[0] == b[0]:
            yield (1.0 if a == b else 0.25, ())

    program = 'rel w = {"sun", "sea", "ice"} rel out(b) = w(b), is_similar("sun", b)'
    assert run_program(program, is_similar, provenance="minmaxprob") == [(0.25, ("sea",)), (1, ("sun",))]
    assert run_program(program, is_similar) == [("sea",), ("sun",)]


def test_keywords_override_annotations():
    types = {"input_arg_types": [scallopy.u8], "output_arg_types": [str], "type_params": [scallopy.u8]}

    @scallopy.foreign_predicate(name="spell", tag_type=float, **types)
    def format_input(*inputs):
        yield 0.5, (str(inputs[0]),)

    assert run_program("rel out(s) = spell<u8>(7, s)", format_input, provenance="topkproofs") == [(0.5, ("7",))]
    with pytest.raises(neurodl.CompileError):
        run_program("rel out(s) = spell<i64>(7, s)", format_input)


@scallopy.foreign_attribute
def lookup_table(item, pairs, *, default=None):
    table = dict(pairs)
    if item.is_function_decl():
        types = {"arg_types": item.function_decl_arg_types(), "ret_type": item.function_decl_ret_type()}
        return scallopy.foreign_function(lambda key: table.get(key, default), name=item.function_decl_name(), **types)
    declaration = item.relation_decl(0)
    key, value = declaration.arg_bindings
    assert key.adornment.is_bound() and key.ty.is_string(), "the key must be a bound String"

    @scallopy.foreign_predicate(name=declaration.name.name, input_arg_types=[key.ty], output_arg_types=[value.ty])
    def look_up_value(key):
        yield (table[key],)

    return [look_up_value]


def test_attributes_replace_declarations_and_survive_pickling():
    ctx = scallopy.Context()
    ctx.register_foreign_attribute(lookup_table)
    ctx.register_foreign_function(find_substring)
    ctx.add_program('type Legs = u8 @lookup_table([("ant", 6)]) type legs(bound animal: String, n: Legs)')
    ctx.add_item('@lookup_table([(6, "six")], default = "?") type $word(n: u8) -> String')
    ctx.add_rule('out($word(n), $word(1), $find_substring("ant", "t")) = legs("ant", n) or legs("eel", n)')
    for context in (ctx, pickle.loads(pickle.dumps(ctx))):
        context.run()
        assert context.relation("out") == [("six", "?", 2)]
    with pytest.raises(neurodl.CompileError, match="must be a bound String"):
        ctx.add_item("@lookup_table([]) type wings(bound i32, i32)")


def test_an_attribute_that_keeps_its_item_sees_it_once():
    seen = []
    ctx = scallopy.Context()
    ctx.register_foreign_attribute(scallopy.foreign_attribute(lambda item: seen.append(str(item)), name="note"))
    ctx.add_program("@note rel a(1)  @hidden @note rel b(x) = a(x)")
    ctx.add_rule("out(x) = b(x)")
    ctx.run()
    assert ctx.relation("out") == [(1,)] and ctx.relations() == ["a", "out"]
    assert seen == ["rel a(1)", "rel b(x) = a(x)"]
