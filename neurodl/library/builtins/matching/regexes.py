"""The regular-expression functions. Each runs once per distinct text, in one batch for each distinct pattern."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from neurodl.foreign.function import ArgumentCheck, Function
from neurodl.foreign.signatures import CallSite, Generic, ParameterType, Signature
from neurodl.library.builtins.kernels.distinct import apply_batched
from neurodl.values.types import INTEGERS, Type

if TYPE_CHECKING:
    from neurodl.library.builtins.matching.re2 import Regex

# Maps texts and the function's other arguments to one result per text. It raises `ValueError` for an invalid argument.
type BatchFunction = Callable[..., list[Any]]


def _compile_regex(pattern: str, options: str, allows_global: bool = False) -> Regex:
    from neurodl.library.builtins.matching.re2 import compile_regex

    if "g" in options and not allows_global:
        raise ValueError("the option 'g' applies only to `$regex_replace`")
    return compile_regex(pattern, options)


def _match_texts(is_anchored: bool, texts: list[str], pattern: str, options: str = "") -> list[bool]:
    return _compile_regex(pattern, options).match_texts(texts, is_anchored)


def _extract_group(texts: list[str], pattern: str, group: int = 0, options: str = "") -> list[str | None]:
    return _compile_regex(pattern, options).extract_group(texts, group)


def _replace_matches(texts: list[str], pattern: str, replacement: str, options: str = "") -> list[str | None]:
    return _compile_regex(pattern, options, allows_global=True).replace_matches(texts, replacement)


def _apply_by_pattern(compute: BatchFunction, call_site: CallSite, texts: list[str], *columns: list[Any]) -> list[Any]:
    """Call `compute` once for each distinct row of `columns`. The rows with an invalid argument get None."""

    def compute_batch(batch: list[str], arguments: tuple[Any, ...]) -> list[Any]:
        call_site.run.check_limits("matching a regular expression")
        if compute is _replace_matches and "g" in "".join(arguments[2:]):
            # The replacement may be inserted at every position, so it can square the length of a text.
            call_site.run.check_allocation(max(map(len, batch)) * len(arguments[1]))
        try:
            return compute(batch, *arguments)
        except ValueError:
            return [None] * len(batch)

    if all(column.count(column[0]) == len(column) for column in columns):
        return compute_batch(texts, tuple(column[0] for column in columns))
    rows_by_arguments: dict[tuple[Any, ...], list[int]] = {}
    for row, arguments in enumerate(zip(*columns, strict=True)):
        rows_by_arguments.setdefault(arguments, []).append(row)
    results = [None] * len(texts)
    for arguments, rows in rows_by_arguments.items():
        for row, result in zip(rows, compute_batch([texts[row] for row in rows], arguments), strict=True):
            results[row] = result
    return results


@lru_cache(maxsize=4096)
def _get_argument_error(compute: BatchFunction, *arguments: Any) -> str | None:
    try:
        compute([], *arguments)
    except ValueError as error:
        return str(error)
    return None


def _define_regex(
    name: str, compute: BatchFunction, parameters: tuple[ParameterType, ...], result: Type, optional: int, doc: str
) -> Function:
    """Define a function of a text, a pattern, `parameters` and options."""
    signature = Signature((Type.STRING, Type.STRING, *parameters, Type.STRING), result, optional)
    check = ArgumentCheck(slice(1, None), partial(_get_argument_error, compute))
    kernel = partial(apply_batched, partial(_apply_by_pattern, compute))
    return Function(name, (signature,), kernel, doc, argument_check=check)


FUNCTIONS = (
    _define_regex(
        "$regex_match", partial(_match_texts, False), (), Type.BOOL, 1, "Whether a pattern matches anywhere in the text"
    ),
    _define_regex(
        "$regex_full_match", partial(_match_texts, True), (), Type.BOOL, 1, "Whether a pattern matches the whole text"
    ),
    _define_regex(
        "$regex_extract",
        _extract_group,
        (Generic("", INTEGERS),),
        Type.STRING,
        2,
        "The first match of a pattern, or the given group of that match. Fails without a match",
    ),
    _define_regex(
        "$regex_replace",
        _replace_matches,
        (Type.STRING,),
        Type.STRING,
        1,
        'The text with the first match of a pattern replaced, or every match with the option `"g"`',
    ),
)
