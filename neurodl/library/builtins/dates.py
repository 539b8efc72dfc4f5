"""Vectorised calendar arithmetic on DateTimes and Durations, which are represented as integer nanoseconds."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from neurodl.foreign.function import ArgumentCheck, Function, KernelResult
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.library.builtins.kernels import arithmetic
from neurodl.library.builtins.kernels.arithmetic import add_integers, get_min_max, multiply_integers, narrow_to_int64
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.times import MAX_FIXED_TIME, split_duration
from neurodl.values.types import DAY, MEAN_MONTH, MONTH, SECOND, Type

# The calendar repeats every 400 years. Subtracting whole cycles keeps any date in the range of `datetime64`.
_CYCLE_DAYS, _CYCLE_MONTHS = 146_097, 4800
# The length of each unit as a Duration constant.
_UNITS = {
    "microsecond": SECOND // 10**6,
    "millisecond": SECOND // 10**3,
    "second": SECOND,
    "minute": 60 * SECOND,
    "hour": 3600 * SECOND,
    "day": DAY,
    "week": 7 * DAY,
    "month": MONTH,
    "quarter": 3 * MONTH,
    "year": 12 * MONTH,
    "decade": 120 * MONTH,
    "century": 1200 * MONTH,
    "millennium": 12_000 * MONTH,
}
# The months from the year 0 to 1970, and the days from a Monday to 1 January 1970.
_EPOCH_MONTHS, _EPOCH_WEEKDAY = 1970 * 12, 3


def _split_durations(durations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the calendar months and the exact nanoseconds of `durations`."""
    if durations.dtype != object:
        return np.zeros(1, dtype=np.int64), durations
    months, times = split_duration(durations)
    return narrow_to_int64(months), narrow_to_int64(times)


def _build_durations(months: np.ndarray, times: np.ndarray) -> np.ndarray:
    return months.astype(object) * MONTH + times.astype(object) if months.any() else times


def _check_times(times: np.ndarray) -> np.ndarray | None:
    """Return a mask of the exact times that a Duration can hold, or None if it can hold all of them."""
    low, high = get_min_max(times)
    return None if max(-low, high) <= MAX_FIXED_TIME else abs(times) <= MAX_FIXED_TIME


def check_durations(durations: np.ndarray) -> KernelResult:
    """Return `durations`, and a mask of the rows whose exact time does not exceed `MAX_FIXED_TIME`."""
    return durations, _check_times(_split_durations(durations)[1]) if durations.dtype == object else None


def multiply_durations(durations: np.ndarray, factors: np.ndarray) -> KernelResult:
    months, times = (multiply_integers(component, factors) for component in _split_durations(durations))
    return _build_durations(months, times), _check_times(times)


def divide_durations(durations: np.ndarray, divisors: np.ndarray) -> KernelResult:
    """Divide months and exact time separately. A remainder of months is converted to exact time."""
    months, times = _split_durations(durations)
    remainders = multiply_integers(arithmetic.compute_remainders(months, divisors)[0], np.array([MEAN_MONTH]))
    times, valid_mask = arithmetic.divide_integers(add_integers(times, remainders), divisors)
    return _build_durations(arithmetic.divide_integers(months, divisors)[0], times), valid_mask


def add_durations(datetimes: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Add the months first, clamping the day to the length of the resulting month, and then the exact time."""
    months, times = _split_durations(durations)
    if months.any():
        days = narrow_to_int64(datetimes // DAY)
        month, day = _get_month_and_day(days)
        month = add_integers(month, months)
        target_days = np.minimum(_get_first_days(month) + day, _get_first_days(month + 1) - 1)
        datetimes = add_integers(datetimes, multiply_integers(target_days - days, np.array([DAY])))
    return add_integers(datetimes, times)


def _get_month_and_day(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert days since 1970 to months since 1970 and zero-based days of the month."""
    cycles = days // _CYCLE_DAYS
    cycle_offsets = (days - cycles * _CYCLE_DAYS).astype(np.int64, copy=False)
    month = _get_month_by_day().take(cycle_offsets)
    return cycles * _CYCLE_MONTHS + month, cycle_offsets - _get_month_starts().take(month)


def _get_first_days(months: np.ndarray) -> np.ndarray:
    low, high = get_min_max(months)
    if max(-low, high) >= 2**56:
        months = months.astype(object)
    cycles = months // _CYCLE_MONTHS
    cycle_offsets = (months - cycles * _CYCLE_MONTHS).astype(np.int64, copy=False)
    return cycles * _CYCLE_DAYS + _get_month_starts()[cycle_offsets]


@cache
def _get_month_starts() -> np.ndarray:
    return np.arange(_CYCLE_MONTHS).view("M8[M]").astype("M8[D]").view(np.int64)


@cache
def _get_month_by_day() -> np.ndarray:
    return np.arange(_CYCLE_MONTHS, dtype=np.int16).repeat(np.diff(_get_month_starts(), append=_CYCLE_DAYS))


def _get_year_month_day(datetimes: np.ndarray) -> list[np.ndarray]:
    months, day = _get_month_and_day(narrow_to_int64(datetimes // DAY))
    years = months // 12
    return [years + 1970, months - years * 12 + 1, day + 1]


def _decompose_dates(call_site: CallSite, datetimes: np.ndarray) -> Answers:
    return Answers(np.arange(len(datetimes)), _get_year_month_day(datetimes))


def _get_component(index: int, origin: int, call_site: CallSite, datetimes: np.ndarray) -> KernelResult:
    return _get_year_month_day(datetimes)[index] - origin, None


def _get_weekdays(call_site: CallSite, datetimes: np.ndarray) -> KernelResult:
    return (_count_units(DAY, datetimes) + _EPOCH_WEEKDAY) % 7 + 1, None


def _get_hours(call_site: CallSite, datetimes: np.ndarray) -> KernelResult:
    return _count_units(_UNITS["hour"], datetimes) % 24, None


def _count_units(unit: int, datetimes: np.ndarray) -> np.ndarray:
    """Return the number of whole units since 1970, or since the year 0 for a unit that consists of months."""
    if unit < MONTH:
        return narrow_to_int64(datetimes // unit)
    return (_get_month_and_day(_count_units(DAY, datetimes))[0] + _EPOCH_MONTHS) // (unit // MONTH)


def _truncate_datetimes(unit: int, datetimes: np.ndarray) -> np.ndarray:
    if unit >= MONTH:
        days = _get_first_days(_count_units(unit, datetimes) * (unit // MONTH) - _EPOCH_MONTHS)
    elif unit == _UNITS["week"]:
        days = (_count_units(DAY, datetimes) + _EPOCH_WEEKDAY) // 7 * 7 - _EPOCH_WEEKDAY
    else:
        return multiply_integers(_count_units(unit, datetimes), np.array([unit]))
    return multiply_integers(days, np.array([DAY]))


def _count_boundaries(unit: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    if unit == _UNITS["week"]:  # DuckDB counts whole weeks, not Mondays.
        return arithmetic.divide_integers(_count_boundaries(DAY, starts, ends), np.array([7]))[0]
    return _count_units(unit, ends) - _count_units(unit, starts)


def _find_unit(name: str) -> int | None:
    name = name.lower()
    return _UNITS.get({"centuries": "century", "millennia": "millennium"}.get(name, name.removesuffix("s")))


def _get_unit_error(name: str) -> str | None:
    if _find_unit(name):
        return None
    return f"{name!r} is not a unit of time; {suggest_name(name, _UNITS)}"


def _apply_by_unit(
    compute: Callable[..., np.ndarray], call_site: CallSite, names: np.ndarray, *columns: np.ndarray
) -> KernelResult:
    """Call `compute(unit, *columns)` for each distinct unit in `names`. The rows with an unknown unit fail."""
    codes, inverse = np.unique(names, return_inverse=True)
    units = list(map(_find_unit, call_site.run.dictionary.get_objects(codes)))
    if len(names) == 1 and units[0]:
        return compute(units[0], *columns), None
    inverse, *broadcast_columns = np.broadcast_arrays(inverse, *columns)
    results, row_units = np.zeros(len(inverse), dtype=object), np.array(units, dtype=object)[inverse]
    for unit in set(filter(None, units)):
        results[row_units == unit] = compute(unit, *(column[row_units == unit] for column in broadcast_columns))
    return narrow_to_int64(results), row_units.astype(bool)


def _define_by_unit(name: str, types: tuple[Type, ...], compute: Callable[..., np.ndarray], doc: str) -> Function:
    signature, check = Signature((Type.STRING, *types[:-1]), types[-1]), ArgumentCheck(slice(1), _get_unit_error)
    return Function(name, (signature,), partial(_apply_by_unit, compute), doc, argument_check=check)


_COMPONENT_FUNCTIONS = tuple(
    Function(name, (Signature((Type.DATETIME,), type_),), partial(_get_component, index, origin), doc)
    for name, type_, index, origin, doc in [
        ("$datetime_year", Type.I32, 0, 0, "The year, in UTC"),
        ("$datetime_month", Type.U32, 1, 0, "The month, from 1 to 12"),
        ("$datetime_month0", Type.U32, 1, 1, "The month, from 0 to 11"),
        ("$datetime_day", Type.U32, 2, 0, "The day of the month, from 1"),
    ]
)
_TO_U32 = (Signature((Type.DATETIME,), Type.U32),)
FUNCTIONS = (
    *_COMPONENT_FUNCTIONS,
    Function("$datetime_weekday", _TO_U32, _get_weekdays, "The day of the week, from 1 for Monday to 7 for Sunday"),
    Function("$datetime_hour", _TO_U32, _get_hours, "The hour, from 0 to 23"),
    _define_by_unit(
        "$date_trunc",
        (Type.DATETIME, Type.DATETIME),
        _truncate_datetimes,
        'The start of the unit, such as `"month"`, that contains the time',
    ),
    _define_by_unit(
        "$date_diff",
        (Type.DATETIME, Type.DATETIME, Type.I64),
        _count_boundaries,
        "The number of boundaries of the unit from the first time to the second",
    ),
)


PREDICATES = (
    Predicate(
        "datetime_ymd",
        (Type.DATETIME, Type.I32, Type.U32, Type.U32),
        (True, False, False, False),
        _decompose_dates,
        "The year, month and day, in UTC",
    ),
)
