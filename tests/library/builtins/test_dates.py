"""Calendar arithmetic."""

import random
from datetime import datetime, timedelta

import pytest
from dateutil.relativedelta import relativedelta

from neurodl.library.builtins import BINARY, FUNCTIONS, UNARY
from neurodl.values.times import format_datetime, to_epoch_nanoseconds
from neurodl.values.types import DAY, MEAN_MONTH, MONTH, RANGES, SECOND, Type
from tests.library.builtins.kernels import call_function, call_predicate

DATETIME, DURATION = Type.DATETIME, Type.DURATION
HOUR = 3600 * SECOND


@pytest.mark.parametrize("years", [(1960, 2100), (100, 9900)])
def test_calendar_arithmetic(years):
    generator = random.Random(years[0])
    datetimes = [
        datetime(generator.randint(*years), generator.randint(1, 12), 1)
        + timedelta(generator.choice([-1, -2, 0, 14]), generator.randrange(86_400))
        for _ in range(400)
    ]
    offsets = [(generator.randint(-50, 50), generator.randint(-(10**7), 10**7)) for _ in datetimes]
    timestamps = list(map(to_epoch_nanoseconds, datetimes))
    durations = [months * MONTH + seconds * SECOND for months, seconds in offsets]

    def shift_datetimes(sign):
        return [
            to_epoch_nanoseconds(instant + relativedelta(months=sign * months) + timedelta(seconds=sign * seconds))
            for instant, (months, seconds) in zip(datetimes, offsets, strict=True)
        ]

    assert call_function(BINARY["+"], (DATETIME, DURATION, DATETIME), timestamps, durations) == shift_datetimes(1)
    assert call_function(BINARY["+"], (DURATION, DATETIME, DATETIME), durations, timestamps) == shift_datetimes(1)
    assert call_function(BINARY["-"], (DATETIME, DURATION, DATETIME), timestamps, durations) == shift_datetimes(-1)
    assert call_function(BINARY["-"], (DATETIME, DATETIME, DURATION), timestamps, timestamps[:1]) == [
        s - timestamps[0] for s in timestamps
    ]
    dates = [(instant.year, instant.month, instant.day) for instant in datetimes]
    assert call_predicate("datetime_ymd", (DATETIME, Type.I32, Type.U32, Type.U32), timestamps) == [[d] for d in dates]
    components = [
        call_function(FUNCTIONS[f"$datetime_{component}"], (DATETIME, Type.U32), timestamps)
        for component in ("year", "month0", "day")
    ]
    assert [(year, month + 1, day) for year, month, day in zip(*components, strict=True)] == dates


def test_datetime_past_the_last_year_is_exact():
    (instant,) = call_function(BINARY["+"], (DATETIME, DURATION, DATETIME), [RANGES[DATETIME][1]], [2 * MONTH])
    assert format_datetime(instant) == "10000-02-29 23:59:59.999999999 UTC"


def test_duration_arithmetic():
    durations = [7 * MONTH - 7, -DAY]
    assert call_function(BINARY["*"], (Type.I32, DURATION, DURATION), [-3], durations) == [-21 * MONTH + 21, 3 * DAY]
    assert call_function(BINARY["/"], (DURATION, Type.I32, DURATION), durations, [2, 0]) == [
        3 * MONTH + (MEAN_MONTH - 7) // 2,
        None,
    ]
    assert call_function(BINARY["/"], (DURATION, Type.I32, DURATION), [DAY, HOUR], [0]) == [None, None]
    assert call_function(UNARY["-"], (DURATION, DURATION), durations) == [-7 * MONTH + 7, DAY]
    assert call_function(BINARY[">"], (DURATION, DURATION, Type.BOOL), [MONTH], [30 * DAY, 31 * DAY]) == [True, False]
    assert call_function(BINARY["*"], (DURATION, Type.I32, DURATION), [1000 * DAY], [2**31 - 1, 1]) == [
        None,
        1000 * DAY,
    ]
