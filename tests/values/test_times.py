"""Parsing and formatting DateTimes and Durations."""

from datetime import UTC, datetime

import pytest

from neurodl.values.date_parsing import parse_datetime_text
from neurodl.values.times import format_datetime, parse_datetime_literal, parse_duration
from neurodl.values.types import DAY, MONTH, SECOND

HOUR = 3600 * SECOND


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("2027-03-04", "2027-03-04 00:00:00"),
        ("2027-03-04T00:30:00+01:00", "2027-03-03 23:30:00"),
        ("2027-03-04T05:06:07.123456789Z", "2027-03-04 05:06:07.123456789"),
        ("2027/03/04 9:15", "2027-03-04 09:15:00"),
        ("3/4/2027", "2027-03-04 00:00:00"),
        ("March 4, 2027", "2027-03-04 00:00:00"),
        ("4 Mar 2027 5:30 pm PST", "2027-03-05 01:30:00"),
        ("Thu, 04 Mar 2027 12:00:00 GMT", "2027-03-04 12:00:00"),
        ("2027-03-04 12:00 UTC+2", "2027-03-04 10:00:00"),
        ("2027-03-04+08:00", "2027-03-03 16:00:00"),
        ("2027/03/04 PST", "2027-03-04 08:00:00"),
        ("2027-03-04Z", "2027-03-04 00:00:00"),
        ("3/4/69", "1969-03-04 00:00:00"),
        ("3/4/68", "2068-03-04 00:00:00"),
        ("2027年03月04日", "2027-03-04 00:00:00"),
        ("2027年3月4日11时25分18秒", "2027-03-04 11:25:18"),
        ("86401", "1970-01-02 00:00:01"),
        ("0001-01-01", "0001-01-01 00:00:00"),
        ("9999-12-31 23:59:59", "9999-12-31 23:59:59"),
    ],
)
def test_datetime_literal_formats(text, printed):
    assert format_datetime(parse_datetime_literal(text)) == f"{printed} UTC"


@pytest.mark.parametrize("parse", [parse_datetime_literal, parse_datetime_text])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20290403", "2029-04-03 00:00:00"),
        ("20290403101500", "2029-04-03 10:15:00"),
        ("20290403T101500+0200", "2029-04-03 08:15:00"),
        ("20290403 1015", "2029-04-03 10:15:00"),
        ("2029-W14-2", "2029-04-03 00:00:00"),
        ("2029-04-03T10", "2029-04-03 10:00:00"),
        ("2029-04-03T24:00", "2029-04-04 00:00:00"),
        ("2029-04-03 10:15:00,25", "2029-04-03 10:15:00.250"),
        ("2029-04-03 10:15:00-05", "2029-04-03 15:15:00"),
        ("2029-04-03-05:00", "2029-04-03 05:00:00"),
        ("2029-04-03 -05:00", "2029-04-03 05:00:00"),
        ("2029. 4. 3.", "2029-04-03 00:00:00"),
        ("06.05.2031", "2031-05-06 00:00:00"),
        ("06.05.2031 - 14:00", "2031-05-06 14:00:00"),
        ("06.05.2031 14:00:00.000000001", "2031-05-06 14:00:00.000000001"),
        ("2031-05-06T14:00:00+09:00", "2031-05-06 05:00:00"),
        ("2031-05-06T14:00:00+09:00[Asia/Tokyo]", "2031-05-06 05:00:00"),
        ("2031-05-06 03:30 PM", "2031-05-06 15:30:00"),
        ("2031-05-06 12:30\u202fAM", "2031-05-06 00:30:00"),
        ("2031-05-06 12 pm", "2031-05-06 12:00:00"),
        ("May 6, 2031 at 3:30 p.m. UTC+2", "2031-05-06 13:30:00"),
        ("Tuesday, the 6th of May 2031, 3.30pm", "2031-05-06 15:30:00"),
        ("3 PM on May 6, 2031", "2031-05-06 15:00:00"),
        ("Sept. 6, 2031", "2031-09-06 00:00:00"),
        ("06MAY2031", "2031-05-06 00:00:00"),
        ("6-May-31", "2031-05-06 00:00:00"),
        ("06/May/2031:14:00:00 -0700", "2031-05-06 21:00:00"),
        ("Tue May  6 14:00:00 EDT 2031", "2031-05-06 18:00:00"),
        ("Tue May 06 14:00:00 +0000 2031", "2031-05-06 14:00:00"),
        ("Tue May 06 2031 14:00:00 GMT+0200 (Central European Summer Time)", "2031-05-06 12:00:00"),
        ("2031-03-11 14:00:00 EST-0500", "2031-03-11 19:00:00"),
        ("2031-03-11 14:00:00 -0500 EST", "2031-03-11 19:00:00"),
        ("2031-03-11 14:00:00 +0800 CST", "2031-03-11 06:00:00"),
        ("2031-03-11 14:00:00 UTC +2", "2031-03-11 12:00:00"),
        ("2031-03-11 14:00:00 GMT - 3", "2031-03-11 17:00:00"),
        ("2031-03-11 14:00 (UTC+05:30)", "2031-03-11 08:30:00"),
        ("2031-03-11 14:00 UTC−4", "2031-03-11 18:00:00"),
        ("2031-03-11 14:00 CET", "2031-03-11 13:00:00"),
        ("1900000000.5", "2030-03-17 17:46:40.500"),
        ("+86400", "1970-01-02 00:00:00"),
        ("-86400", "1969-12-31 00:00:00"),
    ],
)
def test_literals_and_data_share_datetime_formats(parse, text, expected):
    assert format_datetime(parse(text)) == f"{expected} UTC"


@pytest.mark.parametrize("parse", [parse_datetime_literal, parse_datetime_text])
@pytest.mark.parametrize("text", ["2031", "203104", "310423", "23042031", "2031-03-11 14:00 EST+5"])
def test_ambiguous_datetimes_are_rejected(parse, text):
    with pytest.raises(ValueError, match="ambiguous"):
        parse(text)


@pytest.mark.parametrize(
    "text", ["10:30", "6 pm EST", "5", "3.4", "47519", "2031091", "3/4/2027", "3/4/27", "1900000000000"]
)
def test_literal_conventions_do_not_apply_to_data(text):
    with pytest.raises(ValueError, match="ambiguous"):
        parse_datetime_text(text)


def test_literal_without_a_date_is_today():
    days = {datetime.now(UTC).date()}
    formatted = format_datetime(parse_datetime_literal("6:45 pm"))
    days.add(datetime.now(UTC).date())
    assert formatted in {f"{day} 18:45:00 UTC" for day in days}


def test_date_order_applies_to_a_date_without_separators():
    assert format_datetime(parse_datetime_text("03042031", "dmy")) == "2031-04-03 00:00:00 UTC"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "soon",
        "Monday",
        "March",
        "March 2027",
        "13/4/2027",
        "2027-02-30",
        "2027-03-04 10:00 XYZ",
        "2027-03-04 10:00 IST",
        "2027-03-04 10:00 Europe/Paris",
        "2027-03-04 10:00-11:00 AM",
        "2027-03-04 13:00 AM",
        "2027-03-04 25:00",
        "2027-03-04 10:61",
        "2027-03-04 10:00 +25:00",
        "2027-03-04 2027-03-05",
        "2027-13-04",
        "20270230",
        "March 4",
        "March 4 10:30",
        "March 4-5, 2027",
        "9" * 30,
    ],
)
def test_invalid_datetimes(text):
    with pytest.raises(ValueError, match=r"DateTime|years"):
        parse_datetime_literal(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90", 90 * SECOND),
        ("-7", -7 * SECOND),
        ("1 Week, 2d", 9 * DAY),
        ("-2.5h", -5 * HOUR // 2),
        ("1d -1hr", 23 * HOUR),
        ("1:30:00", 3 * HOUR // 2),
        ("-0:00:01.5", -3 * SECOND // 2),
        ("2 hours and 30 minutes", 5 * HOUR // 2),
        ("1h30m", 3 * HOUR // 2),
        ("1mi 1MINS", 120 * SECOND),
        ("1mic 1u 1mil 1ms 1n 1ns", 2_002_002),
        ("2M 1mo 1y", 15 * MONTH),
        ("-1 yrs 3s", -12 * MONTH + 3 * SECOND),
        ("0.5 years", 15_778_476 * SECOND),
        ("1.5M", 3_944_619 * SECOND),
        ("P1Y2M1WT1H1M", 14 * MONTH + 7 * DAY + HOUR + 60 * SECOND),
    ],
)
def test_duration_formats(text, expected):
    assert parse_duration(text) == expected


@pytest.mark.parametrize("text", ["", "h", "1.5", "3 parsecs", "1h 30", "P", "PT", "9" * 40 + "d", "9" * 12 + "y"])
def test_invalid_durations(text):
    with pytest.raises(ValueError):
        parse_duration(text)
