"""Numbers and dates in model replies."""

import pytest

import neurodl
from neurodl.models.prompts.language_task import OutputField
from neurodl.models.prompts.reply_parsing import parse_field_value
from neurodl.values.text import parse_constant
from neurodl.values.types import Type


@pytest.mark.parametrize(
    ("reply", "type_", "expected"),
    [
        ("3,75", Type.F64, 3.75),
        ("0,125", Type.F64, 0.125),
        ("3.142", Type.F64, 3.142),
        ("1.234,5", Type.F64, 1234.5),
        ("−.5", Type.F32, -0.5),
        ("2.5M", Type.F64, 2_500_000),
        ("1,1 Million", Type.F64, 1_100_000),
        ("½", Type.F64, 0.5),
        ("-2 ¾", Type.F64, -2.75),
        ("12k", Type.I32, 12_000),
        ("1.234bn", Type.I64, 1_234_000_000),
        ("2 hundred thousand", Type.I32, 200_000),
        ("8 848", Type.I32, 8848),
        ("8\u202f848", Type.I32, 8848),
        ("8,848", Type.I32, 8848),
        ("1.234.567", Type.I32, 1_234_567),
        ("1,23,456", Type.I32, 123_456),
        ("+1e3", Type.I32, 1000),
        ("0.99", Type.I32, 1),
        (0.99, Type.I32, 1),
        ("2,5", Type.I32, 3),
        (-2.5, Type.I32, -3),
        (str(2**127 - 1), Type.I128, 2**127 - 1),
        (2**127 - 1, Type.I128, 2**127 - 1),
    ],
)
def test_numbers(reply, type_, expected):
    value = parse_field_value(reply, OutputField("value", type_))
    assert value == expected and isinstance(value, float) == (type_ in (Type.F32, Type.F64))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("2031-05-06T14:00:00+09:00", "2031-05-06 05:00"),
        ("2031-05-06 03:30 PM", "2031-05-06 15:30"),
        ("06.05.2031", "2031-05-06"),
        ("20310506", "2031-05-06"),
        ("25/12/2031", "2031-12-25"),
        ("14th March, 1879", "1879-03-14"),
    ],
)
def test_datetimes(reply, expected):
    assert parse_field_value(reply, OutputField("value", Type.DATETIME)) == parse_constant(expected, Type.DATETIME)


@pytest.mark.parametrize(
    ("type_", "replies"),
    [
        (Type.I32, ["8848m", "2.5 M", "12%", "1/2", "3-4", "5:30", "8.848", "1,2,3", "3B", "1_0", "", True]),
        (Type.I8, ["127.5", 127.5]),
        (Type.F32, ["1e39", 1e39, "inf", "nan", float("nan"), 10**400]),
        (Type.DATETIME, ["06/05/2031", "2031", "May 2031", "6 May 31", "10:30", "1900000000", 20310506]),
        (Type.DURATION, ["90", 90, "1,5 hours"]),
    ],
)
def test_invalid_and_ambiguous_replies_are_rejected(type_, replies):
    for reply in replies:
        with pytest.raises(ValueError, match=r"is not a valid|is ambiguous"):
            parse_field_value(reply, OutputField("value", type_))


def test_exact_disables_rounding():
    with pytest.raises(ValueError, match="is not a valid i32"):
        parse_field_value(1.5, OutputField("value", Type.I32), exact=True)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("type_", "reply", "expected"),
    [
        ("f64", "0,125", "0.125"),
        ("i32", "8 848", "8848"),
        ("i32", "0.99", "1"),
        ("DateTime", "06.05.2031", "2031-05-06 00:00:00+00:00"),
        ("DateTime", "2031-05-06 03:30 PM", "2031-05-06 15:30:00+00:00"),
    ],
)
def test_server_replies(server, type_, reply, expected, as_json):
    server.set_replies(server.build_completion({"y": reply} if as_json else reply))
    source = f'@gpt("{{{{x}}}} is {{{{y}}}}") type f(bound x: String, y: {type_}) rel out(y) = f("It", y) query out'
    [(value,)] = neurodl.compile(source, model="openai:m").run()["out"]
    assert str(value) == expected
